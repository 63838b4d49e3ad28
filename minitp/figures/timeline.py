"""Lanes of bars: a trace, a sketch of a schedule, and a checker's finding are all drawn with this."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .style import COLOURS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Bar(NamedTuple):
    start: float
    end: float
    activity: str
    text: str = ""
    is_marked: bool = False
    is_pale: bool = False


def draw_lanes(panel: "Axes", lanes: Mapping[str, Sequence[Bar]], text_size: float = 8) -> None:
    """The first lane is on top."""
    everything = [bar for bars in lanes.values() for bar in bars]
    extent = max((bar.end for bar in everything), default=0) - min((bar.start for bar in everything), default=0)
    for row, bars in enumerate(lanes.values()):
        panel.broken_barh(
            [(bar.start, bar.end - bar.start) for bar in bars],
            (row - 0.4, 0.8),
            facecolors=[(COLOURS[bar.activity], 0.3 if bar.is_pale else 1) for bar in bars],
            edgecolors="white",
            # A line between long bars shows the pieces. On short ones it would hide the bar.
            linewidths=[0.6 * (bar.end - bar.start > extent / 150) for bar in bars] or 0.0,
        )
        for bar in bars:
            if bar.is_marked:
                panel.barh(row, bar.end - bar.start, 0.8, bar.start, fill=False, linewidth=3, zorder=3)
            if bar.text:
                ink = "white" if bar.activity == "compute" and not bar.is_pale else "black"
                middle = (bar.start + bar.end) / 2
                panel.text(middle, row, bar.text, ha="center", va="center", fontsize=text_size, color=ink, zorder=4)
    panel.set_yticks(range(len(lanes)), list(lanes), fontsize=8)
    panel.set_ylim(len(lanes) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right", "left"]].set_visible(False)
