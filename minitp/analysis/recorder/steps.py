"""A record: for each rank, the steps that it enqueued, in that order."""

import linecache
import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch

from ...p2p import runtime, streams
from ...profiling.trace import LANES
from ...ranks.tracebacks import name_cells
from .views import View

MAIN, LINK = LANES.index("main"), LANES.index("link")

PICKING = ("index", "index_select", "gather", "embedding")  # operators that read only what their indices pick

Kind = Literal[
    "allocate",  # on a GPU the memory may still be in use by earlier work on main, so this counts as a write
    "begin",  # of a schedule
    "return",  # from a schedule
    "result",  # what the recorded function returned is read
    "matmul",
    "memory",  # any work that is bound by memory bandwidth: a copy, a reduction, one of torch's operators
    "pull",
    "after",
    "signal",
    "wait",
    "arrive",  # at the barrier, collective or shift that follows it
    "barrier",
    "collective",
    "shift",
]


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        cell = name_cells(f'File "{self.file}"')
        place = f"{os.path.basename(self.file)}:{self.line}" if cell.startswith("File") else f"{cell}, line {self.line}"
        code = linecache.getline(self.file, self.line).partition("  #")[0].strip()
        return f"{place}: {code}" if code else place


@dataclass(eq=False, slots=True)
class Buffer:
    rank: int
    name: str
    starts_empty: bool
    is_symmetric: bool = False


class Access(NamedTuple):
    buffer: Buffer
    view: View


@dataclass(eq=False, slots=True)
class Step:
    rank: int
    lane: int
    kind: Kind
    name: str
    source: Source
    position: int  # in the rank's order of enqueueing
    schedule: int  # how many schedules had begun on this rank
    reads: tuple[Access, ...] = ()
    writes: tuple[Access, ...] = ()
    peer: int = -1
    other: int = -1  # a wait's sending lane; the position of the step that an `after` follows; a schedule's length
    nbytes: int = 0
    shape: tuple[int, int, int, int] = (0, 0, 0, 0)  # a matmul's m, k, n and bytes per element

    def __str__(self) -> str:
        return f"rank {self.rank}, `{LANES[self.lane]}`: {self.name}, at {self.source}"


Record = list[list[Step]]

_PLUMBING = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(__file__), ""),
    streams.__file__,
    runtime.__file__,
)


def calling_line() -> Source:
    """The innermost line that is neither torch's nor the recorder's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


@cache
def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING)
