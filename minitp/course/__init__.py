"""What the lessons share: their set-up, their measurements and their figures."""

from ..profiling._tables import noisy
from ._charts import bars, lines
from ._diagrams import draw_grid, draw_schedule, draw_split
from ._explore import explore, gather_timeline
from ._measure import check_stage, label, profile, scoreboard, seconds
from ._setup import Size, show_source, start, values

__all__ = [
    "Size",
    "bars",
    "check_stage",
    "draw_grid",
    "draw_schedule",
    "draw_split",
    "explore",
    "gather_timeline",
    "label",
    "lines",
    "noisy",
    "profile",
    "scoreboard",
    "seconds",
    "show_source",
    "start",
    "values",
]
