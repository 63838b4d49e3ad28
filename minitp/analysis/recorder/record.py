"""Record a function on every rank. The ranks are threads that take turns, since they may have to agree on something."""

import gc
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...p2p.chunks import Costs
from ...ranks import RankError
from ...ranks.monitor import Traffic
from ...ranks.tracebacks import shown_briefly
from .log import MOST_STEPS, Tape
from .operators import NO_VALUES, OnTape, _tensors, on_meta
from .steps import MAIN, Buffer, Record, Source, Step, calling_line
from .transport import RecordingGroup

MOST_RANKS = 32


@dataclass
class Recording:
    steps: Record
    traffic: list[Traffic]
    peak_bytes: list[int]
    workspace_bytes: list[int]


@dataclass
class Call:
    fn: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    costs: Callable[[torch.dtype], Costs | None]  # what `chunks=None` goes by


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A record is many small objects that all stay alive. Searching them for garbage would double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@without_garbage_collection()
def record(call: Call, size: int, runs: int = 1, alike: bool = False) -> Recording:
    """`alike` promises that each rank does what rank 0 does, to the peers as far round the ring. That records one."""
    if not callable(call.fn):
        raise TypeError(
            f"expected a function of the group, and then the number of ranks; not a {type(call.fn).__name__}."
        )
    if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= MOST_RANKS:
        raise ValueError(f"the number of ranks must be from 1 to {MOST_RANKS}, not {size!r}.")
    workspaces = [Buffer(rank, f"the symmetric memory of rank {rank}", True, True) for rank in range(size)]
    tapes = [Tape(rank, workspaces, MOST_STEPS // size // runs) for rank in range(1 if alike else size)]
    groups = [RecordingGroup(tape, size, call.costs) for tape in tapes]
    traffic = [Traffic() for _ in tapes]

    code = getattr(call.fn, "__code__", None)
    definition = Source(code.co_filename, code.co_firstlineno) if code else calling_line()

    def play(group: RecordingGroup) -> None:
        tape, (args, kwargs) = group._tape, on_meta((call.args, call.kwargs))
        group._ledger.counters.append(traffic[group.rank])
        allowance = tape.most_steps
        for run in range(runs):
            tape.most_steps = allowance * (run + 1)
            tape.start_run(definition)
            with OnTape(tape):
                result = call.fn(group, *args, **kwargs)
            reads = tape.accesses(
                _tensors([getattr(leaf, "__dict__", None) or leaf for leaf in tree_leaves(result)] + [result])
            )
            tape.add(MAIN, "result", "the function's result", reads=reads, source=tape.steps[-1].source)

    try:
        if alike:
            groups[0]._agree = lambda call, vote=0: [vote] * size  # type: ignore[method-assign]
            play(groups[0])
        else:
            Turns(groups).run(play)
    except Exception as error:
        shown_briefly(error)
        raise
    steps, copies = [tape.steps for tape in tapes], size // len(tapes)
    for rank in range(len(steps), size):
        steps.append([_turned(step, rank, size) for step in steps[0]])
    peaks, workspace = [tape.peak_bytes for tape in tapes], [group._ledger.symmetric_bytes for group in groups]
    return Recording(steps, traffic * copies, peaks * copies, workspace * copies)


def _turned(step: Step, by: int, size: int) -> Step:
    """For the simulator, which does not look at what is read and written."""
    peer = (step.peer + by) % size if step.peer >= 0 else -1
    where = by, step.lane, step.kind, step.name, step.source, step.position, step.schedule
    return Step(*where, (), (), peer, step.other, step.nbytes, step.shape)


class _Stopped(BaseException):
    """Another rank has failed."""


class Turns:
    """One rank runs at a time, until its next roll call. When its turn comes again, all the others have answered."""

    def __init__(self, groups: list[RecordingGroup]) -> None:
        self._groups = groups
        self._go = [threading.Semaphore(0) for _ in groups]
        self.said: list[list[str]] = [[] for _ in groups]
        self._running = set(range(len(groups)))
        self._failure: BaseException | None = None

    def run(self, play: Callable[[RecordingGroup], None]) -> None:
        threads = [threading.Thread(target=self._rank, args=(play, group), daemon=True) for group in self._groups]
        for thread in threads:
            thread.start()
        self._go[0].release()
        try:
            for thread in threads:
                thread.join()
        except BaseException as interrupt:
            self._failure = interrupt
            for group in self._groups:
                group._tape.most_steps = 0  # so that the rank whose turn it is stops at its next step
        if self._failure is not None:
            raise self._failure

    def wait_for_turn(self, rank: int) -> None:
        self._go[rank].acquire()
        if self._failure is not None:
            raise _Stopped

    def pass_turn(self, rank: int) -> None:
        if self._running:
            self._go[min(self._running, key=lambda other: (other - rank - 1) % len(self._go))].release()

    def _rank(self, play: Callable[[RecordingGroup], None], group: RecordingGroup) -> None:
        group._roll_call._post = _Post(self, group.rank)  # type: ignore[assignment]
        try:
            self.wait_for_turn(group.rank)
            play(group)
            group._roll_call.sign_off()
        except BaseException as error:
            if self._failure is None:
                if not isinstance(error, RankError):
                    hint = f" {NO_VALUES}" * bool(
                        re.search("meta|unallocated|data-(in)?dependent", str(error), re.IGNORECASE)
                    )
                    error.add_note(f"(while recording rank {group.rank}.{hint})")
                self._failure = error
        finally:
            self._running.remove(group.rank)
            self.pass_turn(group.rank)


@dataclass
class _Post:
    turns: Turns
    rank: int

    def post(self, message: str, what: str) -> None:
        self.turns.said[self.rank].append(message)

    def collect(self, what: str) -> dict[int, str]:
        self.turns.pass_turn(self.rank)
        self.turns.wait_for_turn(self.rank)
        number = len(self.turns.said[self.rank]) - 1
        return {rank: said[min(number, len(said) - 1)] for rank, said in enumerate(self.turns.said)}
