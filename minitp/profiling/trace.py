"""A trace: what every stream of every rank did, and the figures that follow from that."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from ..p2p.streams import STREAM_NAMES
from ..ranks.monitor import Span

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LANES = (*STREAM_NAMES, "link")


def kind_of_number(link_bandwidth: float | None) -> str:
    return "measured" if link_bandwidth is None else "measured on a paced link"


def label_of(kind: str, link_bandwidth: float | None, hardware: str) -> str:
    pace = "" if link_bandwidth is None else f" (~{link_bandwidth / 1e6:.1f} MB/s)"
    return f"{kind}{pace}; hardware: {hardware}"


@dataclass(frozen=True)
class RankSummary:
    """What spans cannot show of one rank. Memory is in bytes."""

    end: float  # seconds from the start of the trace until this rank's function returned
    calls: dict[str, int]
    bytes: int  # received
    peak_memory: int  # the most that the call's own tensors held at once
    workspace: int  # the symmetric memory that its ops needed: the largest in each lease


@dataclass(frozen=True)
class Trace:
    """What `minitp.profile` returns. Times are in seconds."""

    spans: list[Span] = field(repr=False)
    ranks: list[RankSummary] = field(repr=False)
    kind: str  # "measured", "measured on a paced link" or "modelled"
    hardware: str
    link_bandwidth: float | None

    @property
    def time(self) -> float:
        """Until the last rank is done."""
        return max(rank.end for rank in self.ranks)

    @cached_property
    def compute_time(self) -> float:
        """How long a rank computed, on any stream; the mean over ranks."""
        return fmean(_covered(self._spans_of(rank, "compute")) for rank in range(len(self.ranks)))

    @cached_property
    def exposed_communication(self) -> float:
        """How long a rank was receiving or waiting, and not computing; the mean over ranks."""
        busy = fmean(_covered(self._spans_of(rank, "compute", "transfer", "wait")) for rank in range(len(self.ranks)))
        return max(0.0, busy - self.compute_time)

    @property
    def bytes(self) -> int:
        """The most that any rank received."""
        return max(rank.bytes for rank in self.ranks)

    @property
    def peak_memory(self) -> int:
        """The most bytes that the call's tensors held at once on any rank, plus its symmetric workspace."""
        return max(rank.peak_memory + rank.workspace for rank in self.ranks)

    def plot(self, title: str = "") -> "Figure":
        """The timeline, with a lane for each stream of each rank."""
        from .timelines import plot_timelines

        return plot_timelines({title: self})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all the ranks as one Chrome trace, for ui.perfetto.dev or `Trace.load`."""
        from .chrome import write_trace

        write_trace(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Trace":
        from .chrome import read_trace

        return read_trace(path)

    def _lanes(self) -> list[tuple[int, str]]:
        used = {(span.rank, span.lane) for span in self.spans} | {(rank, "main") for rank in range(len(self.ranks))}
        order = [*LANES, *sorted({lane for _, lane in used})]
        return sorted(used, key=lambda pair: (pair[0], order.index(pair[1])))

    def label(self) -> str:
        return label_of(self.kind, self.link_bandwidth, self.hardware)

    def _spans_of(self, rank: int, *activities: str) -> Iterable[Span]:
        return (span for span in self.spans if span.rank == rank and span.activity in activities)


def _covered(spans: Iterable[Span]) -> float:
    """The length of time during which at least one of the spans is running."""
    total, reached = 0.0, float("-inf")
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total
