"""A plan: its rows, as a table, a sentence and a figure."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...figures.style import COLOURS, new_figure, with_legend
from ...profiling.tables import WIDTH, format_table
from ..simulator.job import Job
from ..simulator.stage_model import USABLE_MEMORY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]

_BAR = 36
_FASTEST = 5  # rows that the short table shows, besides the best of each TP degree
_TOO_CLOSE = 0.05
# Each part of a step: its name, its mark in a bar of text, and its look in the figure.
_PARTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "compute": ("compute", "#", {"facecolor": COLOURS["compute"]}),
    "recompute": ("recomputation", "R", {"facecolor": "#56B4E9"}),
    "tp": ("exposed TP communication", "T", {"facecolor": COLOURS["transfer"]}),
    "fsdp": ("exposed FSDP communication", "F", {"facecolor": COLOURS["transfer"], "hatch": "///"}),
    "idle": ("idle GPUs", ".", {"facecolor": "white"}),
}
_LEFT_OUT = (
    "Left out: pipeline and context parallelism, replicas that shard over only some nodes (HSDP), 8-bit matmuls, "
    "stragglers, failures, checkpoints and data loading. minitp's own stages have never run on a GPU."
)


@dataclass(frozen=True, repr=False)
class Plan:
    """`rows` is what `minitp plan --json` prints: the layouts that fit, fastest first, and then the others."""

    rows: list[Row]
    _job: Job = field(compare=False)
    _sequences: int = field(compare=False)

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self, every_row: bool = False) -> str:
        rows = self.rows if every_row else self._shown()
        fit = sum(row["fits"] for row in self.rows)
        count = f"{fit} of {len(self.rows)} layouts fit in {USABLE_MEMORY:.0%} of {self._job.machine.memory_gb:g} GiB."
        key = "`batch` is sequences in a pass x passes in a step" + "; async/2 is 2 microbatches." * _has_parts(rows)
        paragraphs = [self._why(), *self._cautions(), _LEFT_OUT]
        return "\n".join(
            [
                textwrap.fill(self._title(), WIDTH),
                _table(rows),
                textwrap.fill(f"{count} {key.rstrip('.')}.", WIDTH),
                *(["", _costs(rows)] if self.rows[0]["days"] or self.rows[0]["dollars_per_day"] else []),
                "",
                _bars(self._best_by_degree()),
                "",
                *(textwrap.fill(text, WIDTH) for text in paragraphs),
            ]
        )

    def plot(self) -> "Figure":
        """Where a step's time goes, for the fastest layouts and the best of each TP degree."""
        rows = self._shown()
        figure = new_figure(10, 0.36 * len(rows) + 1.7)
        panel, left = figure.subplots(), [0.0] * len(rows)
        for part, (_, _, style) in _PARTS.items():
            seconds = [row["time_ms"][part] / 1e3 for row in rows]
            bars = panel.barh(range(len(rows)), seconds, 0.7, left, edgecolor="black", linewidth=0.4, **style)
            left = [before + more for before, more in zip(left, seconds, strict=True)]
        notes = [f"MFU {row['mfu']:.0%}" + ", does not fit" * (not row["fits"]) for row in rows]
        panel.bar_label(bars, notes, padding=3, fontsize=9)
        panel.set_yticks(range(len(rows)), [_name(row) for row in rows])
        panel.set(xlim=(0, 1.3 * max(left)), ylim=(len(rows) - 0.5, -0.5))
        panel.set_xlabel(f"one training step (s)\n{textwrap.fill(self._title(), 90)}", parse_math=False)
        panel.spines[["top", "right"]].set_visible(False)
        return with_legend(figure, {name: style for name, _, style in _PARTS.values()})

    def _title(self) -> str:
        job = self._job
        step = f"{self._sequences:,} sequences of {job.seq:,} tokens in a step"
        return f"{job.model.name}, {step}: modelled, on {job.gpus:,} x {job.machine.name}"

    def _best_by_degree(self) -> list[Row]:
        """Where none of a degree's layouts fits, the one that comes nearest."""
        best = []
        for tp in sorted({row["tp"] for row in self.rows}):
            rows = [row for row in self.rows if row["tp"] == tp]
            best.append(rows[0] if rows[0]["fits"] else min(rows, key=lambda row: row["memory_bytes"]))
        return best

    def _shown(self) -> list[Row]:
        """The fastest, the best of each TP degree, and the best of each stage."""
        fitting = [row for row in self.rows if row["fits"]]
        shown = [*fitting[:_FASTEST], *self._best_by_degree(), *{row["stage"]: row for row in fitting[::-1]}.values()]
        return [row for row in self.rows if row in shown]

    def _why(self) -> str:
        best, fitting = self.rows[0], [row for row in self.rows if row["fits"]]
        if not fitting:
            least = min(row["memory_bytes"] for row in self.rows) / 2**30
            return f"No layout fits: the least needs {least:,.0f} GiB on a GPU. Use more GPUs, or shorter sequences."
        if len(fitting) == 1:
            return f"The winner is {_name(best)}, because no other layout fits."
        rival = next((row for row in fitting if row["tp"] != best["tp"]), fitting[1])
        part = max(_PARTS, key=lambda part: rival["time_ms"][part] - best["time_ms"][part])
        ours, theirs = (row["time_ms"][part] for row in (best, rival))
        lead = rival["step_ms"] / best["step_ms"] - 1
        who = "the best layout of another TP degree" if rival["tp"] != best["tp"] else "the next layout"
        cause = " (smaller matmuls are less efficient, and transfers slow them)" * (
            part == "compute" and rival["tp"] > best["tp"]
        )
        return (
            f"The winner is {_name(best)}: it is {lead:.1%} faster than {who} ({_name(rival)}), mostly because "
            f"a step spends {ours:,.0f} ms on {_PARTS[part][0]}, and not {theirs:,.0f} ms{cause}."
            + " A lead so small is within the model's error."
            * (lead < _TOO_CLOSE)
        )

    def _cautions(self) -> list[str]:
        best, cautions = self.rows[0], []
        if best["fits"] and best["fsdp"] > self._sequences:
            cautions.append(
                f"Only {self._sequences:,} of its {best['fsdp']:,} replicas get a sequence. "
                "So many GPUs need more tokens in a step, or pipeline parallelism."
            )
        if best["fits"] and best["microbatches"] > 1 and best["fsdp"] > 1:
            cautions.append("Under FSDP, minitp's microbatches meet after every block, which these rows leave out.")
        return cautions


def _has_parts(rows: list[Row]) -> bool:
    return any(row["microbatches"] > 1 for row in rows)


def _stage(row: Row) -> str:
    return row["stage"] + f"/{row['microbatches']}" * (row["microbatches"] > 1)


def _name(row: Row) -> str:
    parts = [f"TP {row['tp']}", row["stage"] if row["tp"] > 1 else "FSDP alone"][: 1 + (row["tp"] * row["fsdp"] > 1)]
    parts += [f"{row['microbatches']} microbatches"] * (row["microbatches"] > 1)
    return ", ".join(parts + [f"{row['recompute']} recomputation"] * (row["recompute"] != "none"))


def _table(rows: list[Row]) -> str:
    header = ["TP x FSDP", "stage", "recompute", "batch", "GiB", "fits", "step s", "tokens/s", "MFU"]
    cells = [
        [
            f"{row['tp']} x {row['fsdp']}",
            _stage(row),
            row["recompute"],
            f"{row['batch']} x {row['accumulation']}",
            f"{row['memory_bytes'] / 2**30:,.0f}",
            "yes" if row["fits"] else "no",
            f"{row['step_ms'] / 1e3:,.{2 if row['step_ms'] > 100 else 4}f}",
            f"{row['tokens_per_second']:,.0f}",
            f"{row['mfu']:.0%}",
        ]
        for row in rows
    ]
    return format_table(header, cells)


def _costs(rows: list[Row]) -> str:
    decimals = max(1, 1 - math.floor(math.log10(rows[0]["days"] or 1)))  # two digits or more of the winner's days
    forms = {
        "days": ("days", f"{{:,.{decimals}f}}"),
        "dollars_per_day": ("$ a day", "{:,.0f}"),
        "dollars": ("$ in all", "{:,.0f}"),
    }
    known = {key: form for key, form in forms.items() if rows[0][key] is not None}
    cells = [[_name(row), *(form.format(row[key]) for key, (_, form) in known.items())] for row in rows if row["fits"]]
    return (
        format_table(["", *(title for title, _ in known.values())], cells)
        if cells
        else "No layout fits, so none is priced."
    )


def _bars(rows: list[Row]) -> str:
    """In text, so that a terminal shows it too."""
    longest, lines = max(row["step_ms"] for row in rows), []
    for row in rows:
        bar, reached = "", 0.0
        for part, (_, mark, _) in _PARTS.items():
            reached += row["time_ms"][part]
            bar = bar.ljust(round(_BAR * reached / longest), mark)
        lines.append(f"TP {row['tp']:<2} {bar:{_BAR}}  {_stage(row)}{', does not fit' * (not row['fits'])}")
    key = ", ".join(f"{mark} {name}" for name, mark, _ in _PARTS.values())
    return "\n".join(["Where a step's time goes, in each TP degree's best layout:", *lines, textwrap.fill(key, WIDTH)])
