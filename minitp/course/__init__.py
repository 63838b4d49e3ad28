"""What the lessons share: their set-up, their measurements, their figures and their exercises."""

from ..profiling._tables import noisy
from ._charts import bars, lines
from ._checks import ALL as _ALL
from ._diagrams import draw_grid, draw_schedule, draw_split
from ._exercises import assert_solved, grade, hint
from ._explore import explore, gather_timeline
from ._measure import check_stage, label, profile, scoreboard, seconds
from ._mysteries import mystery_traces
from ._setup import Size, cpu_ranks, on_one_gpu, show_source, start, values

EXERCISES = tuple(exercise.name for exercise in _ALL)

__all__ = [
    "EXERCISES",
    "Size",
    "assert_solved",
    "bars",
    "check_stage",
    "cpu_ranks",
    "draw_grid",
    "draw_schedule",
    "draw_split",
    "explore",
    "gather_timeline",
    "grade",
    "hint",
    "label",
    "lines",
    "mystery_traces",
    "noisy",
    "on_one_gpu",
    "profile",
    "scoreboard",
    "seconds",
    "show_source",
    "start",
    "values",
]
