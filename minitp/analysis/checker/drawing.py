"""Draw a finding. The axis is order and not time: each step is one unit long."""

from typing import TYPE_CHECKING

from ...profiling.timelines import COLOURS, new_figure
from ..recorder.order import Order
from ..recorder.steps import LANES, Step

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACTIVITY = {
    "matmul": "compute",
    "memory": "compute",
    "pull": "transfer",
    "shift": "transfer",
    "collective": "transfer",
}
_ACTIVITY |= dict.fromkeys(("signal", "wait", "barrier"), "wait")
_MARK = "black"
_MARGIN, _MOST_LABELS = 6, 30


def draw(kind: str, marked: list[Step], order: Order) -> "Figure":
    from matplotlib.patches import Patch

    possible = order.sorted()
    starts, stuck = _earliest_starts(order, possible, marked, {}), order.needs.keys() - set(possible)
    if kind in ("race", "in flight"):  # nothing orders the two, so the earlier may be as late as the other
        starts = _earliest_starts(order, possible, marked, dict.fromkeys(marked, max(starts[s] for s in marked)))
    ranks = sorted({step.rank for step in marked} | {step.peer for step in marked if len(marked) == 1} - {-1})
    left = max(0, min(starts[step] for step in marked) - _MARGIN)
    right = max(starts[step] for step in marked) + 1 + _MARGIN
    shown = [s for s, at in starts.items() if s.rank in ranks and left <= at < right and _is_drawn(s, marked)]
    rows = {lane: row for row, lane in enumerate(sorted({(step.rank, step.lane) for step in shown}))}

    figure = new_figure(10, 0.4 * len(rows) + 1.9)
    panel = figure.subplots()
    for step in shown:
        row, colour = rows[step.rank, step.lane], COLOURS[_ACTIVITY.get(step.kind, "wait")]
        edge = {"edgecolor": _MARK, "linewidth": 3, "zorder": 3} if step in marked else {"edgecolor": "white"}
        panel.barh(row, 1, 0.7, starts[step], color=colour, alpha=0.3 if step in stuck - set(marked) else 1, **edge)
        if right - left <= _MOST_LABELS or step in marked:
            word = step.kind if step.kind in ("allocate", "return", "result") else step.name.split()[0]
            label = f"{'AB'[marked.index(step)]}: {word}" if step in marked else word
            ink = "white" if colour == COLOURS["compute"] and step not in stuck else "black"
            panel.text(starts[step] + 0.5, row, label[:10], ha="center", va="center", fontsize=7, color=ink, zorder=4)
    panel.set_yticks(list(rows.values()), [f"rank {rank}  {LANES[lane]}" for rank, lane in rows], fontsize=8)
    panel.set(xlim=(left, max(starts[step] for step in shown) + 1.1), ylim=(len(rows) - 0.4, -0.6))
    panel.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    panel.set_xlabel(
        "steps, in one order that the schedule allows (no time scale)" + "; pale ones never run" * bool(stuck)
    )
    panel.spines[["top", "right", "left"]].set_visible(False)
    names = "".join(f"\n{letter}: {step}"[:125].replace("$", r"\$") for letter, step in zip("AB", marked, strict=False))
    panel.set_title(f"{kind.capitalize()}{names}", loc="left", fontsize=9)
    labels = {"compute": "compute", "transfer": "transfer", "wait": "signal, wait or barrier"}
    patches = [Patch(color=COLOURS[activity], label=label) for activity, label in labels.items()]
    patches.append(Patch(facecolor="white", edgecolor=_MARK, linewidth=2, label="the finding"))
    figure.legend(handles=patches, loc="outside lower right", ncols=4, frameon=False)
    return figure


def _is_drawn(step: Step, marked: list[Step]) -> bool:
    return step.kind in _ACTIVITY or step in marked


def _earliest_starts(order: Order, possible: list[Step], marked: list[Step], held: dict[Step, int]) -> dict[Step, int]:
    """A step that a deadlock holds up is placed after those of its needs that have a place."""
    starts: dict[Step, int] = {}
    for step in [*possible, *order.needs]:
        if step not in starts:
            placed = (need for need in order.needs[step] if need in starts)
            starts[step] = max([held.get(step, 0), *(starts[need] + _is_drawn(need, marked) for need in placed)])
    return starts
