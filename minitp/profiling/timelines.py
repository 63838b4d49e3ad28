"""Timelines."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

from ..figures.style import activity_keys, new_figure, with_legend
from ..figures.timeline import Bar, draw_lanes
from .tables import decimals_for
from .trace import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_timelines(traces: Mapping[str, Trace]) -> "Figure":
    """One panel for each trace, on a common time axis, with a lane for each stream of each rank."""
    if not traces:
        raise ValueError("there are no traces to plot.")
    heights = [0.19 * len(trace._lanes()) + 0.1 for trace in traces.values()]
    figure = new_figure(10, sum(heights) + 0.35 * len(traces) + 0.9)
    panels = figure.subplots(len(traces), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, trace) in zip(panels, traces.items(), strict=True):
        _draw(panel, trace)
        time, exposed = (
            f"{1e3 * each:.{decimals_for(trace)}f} ms" for each in (trace.time, trace.exposed_communication)
        )
        figures = f"{time}, of which {exposed} exposed communication"
        panel.set_title(f"{name}: {figures}" if name else figures, loc="left", fontsize=10)
    panels[-1].set_xlim(0, 1010 * max(trace.time for trace in traces.values()))
    panels[-1].set_xlabel("\n".join(["time (ms)", *dict.fromkeys(trace.label() for trace in traces.values())]))
    return with_legend(figure, activity_keys())


def _draw(panel: "Axes", trace: Trace) -> None:
    lanes: dict[tuple[int, str], list[Bar]] = {lane: [] for lane in trace._lanes()}
    for span in trace.spans:
        lanes[span.rank, span.lane].append(Bar(1e3 * span.start, 1e3 * span.end, span.activity))
    draw_lanes(panel, {f"rank {rank}  {name}": bars for (rank, name), bars in lanes.items()})
    for row, ((above, _), (below, _)) in enumerate(pairwise(lanes)):
        if above != below:
            panel.axhline(row + 0.5, color="black", linewidth=0.4)
