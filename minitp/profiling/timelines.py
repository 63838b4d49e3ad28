"""Timelines."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from .tables import decimals_for
from .trace import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# From Okabe and Ito's palette for colour-blind readers.
COLOURS = {"compute": "#0072B2", "transfer": "#E69F00", "wait": "#C4C4C4"}
_LEGEND = {"compute": "compute", "transfer": "transfer", "wait": "waiting"}


def new_figure(width: float, height: float) -> "Figure":
    """A figure that a notebook shows once, when it is a cell's value, and that `savefig` writes anywhere."""
    from ..figures.notebook import NotebookFigure  # matplotlib is slow to import, and no rank needs it

    return NotebookFigure(figsize=(width, height), layout="constrained")


def plot_timelines(traces: Mapping[str, Trace]) -> "Figure":
    """One panel for each trace, on a common time axis, with a lane for each stream of each rank."""
    from matplotlib.patches import Patch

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
    patches = [Patch(color=COLOURS[activity], label=label) for activity, label in _LEGEND.items()]
    figure.legend(handles=patches, loc="outside upper right", ncols=3, frameon=False)
    return figure


def _draw(panel: "Axes", trace: Trace) -> None:
    lanes = trace._lanes()
    for row, lane in enumerate(lanes):
        spans = [span for span in trace.spans if (span.rank, span.lane) == lane]
        # A hairline between long bars shows the pieces. On short ones it would hide the bar.
        edges = [0.4 if span.end - span.start > trace.time / 150 else 0.0 for span in spans]
        panel.broken_barh(
            [(span.start * 1e3, (span.end - span.start) * 1e3) for span in spans],
            (row - 0.4, 0.8),
            facecolors=[COLOURS[span.activity] for span in spans],
            edgecolors="white",
            linewidths=edges or 0.0,
        )
        if row and lanes[row - 1][0] != lane[0]:
            panel.axhline(row - 0.5, color="black", linewidth=0.4)
    panel.set_yticks(range(len(lanes)), [f"rank {rank}  {name}" for rank, name in lanes], fontsize=8)
    panel.set_ylim(len(lanes) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right", "left"]].set_visible(False)
