"""Work through a program's streams on two threads, as a GPU does on its SMs and its copy engine.

One thread serves `main` and both compute streams, always taking the earliest-enqueued step that can start. The other
serves the copier. No step blocks its thread, so a stream that waits never holds up another.

A paced link costs no thread any time. The bytes are copied as soon as they may be, and the stream's clock is set to
when the link would have delivered them. That time travels on with every `after` and signal, and no computation starts
before its stream's clock.
"""

import ctypes
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...ranks.errors import timed_out
from ...ranks.link import sleep_until
from ...ranks.monitor import Monitor
from ...ranks.sockets import Signals
from ...torch_internals import InferenceMode
from .. import steps
from ..executor import bind
from ..program import Operand, Program
from ..streams import COPIER, STREAM_NAMES, lane_name
from .workspace import Arena

COMPUTE, COPY, TRANSFER, SEND, RECEIVE, FOLLOW = range(6)
SMALL = 2**16  # bytes, which `run_in_line` copies sooner than torch has made views of them
CLOSING = len(STREAM_NAMES)  # the flag of the barrier that ends a lease


class Task(NamedTuple):
    kind: int
    position: int  # in the order of enqueueing
    what: Any  # the op; or a signal's flag and number; or the stream to follow
    on: Any  # the operands; or the peers to send to, or the one to hear from; or how many of its tasks must be done


class Plan(NamedTuple):
    tasks: list[list[Task]]  # by stream
    awaited: set[tuple[int, int]]  # (stream, so many of its tasks) that the other thread follows


def plan(program: Program, peers: list[int], closes: bool) -> Plan:
    """`main` ends after the other streams. With `closes` it then meets the peers, who are done with our memory."""
    tasks: list[list[Task]] = [[] for _ in STREAM_NAMES]
    awaited, numbers = set(), Counter[object]()

    def nth(flag: int, *whose: object) -> int:
        numbers[flag, whose] += 1
        return flag << 32 | numbers[flag, whose]

    def follow(stream: int, other: int) -> list[Task]:
        if (stream == COPIER) != (other == COPIER):
            awaited.add((other, len(tasks[other])))
        return [Task(FOLLOW, 0, other, len(tasks[other]))] if tasks[other] else []

    def barrier(stream: int) -> list[Task]:
        number = nth(2 * stream + 1)
        return [Task(SEND, 0, number, peers), *(Task(RECEIVE, 0, number, peer) for peer in peers)]

    for position, (stream, op, operands, _) in enumerate(program.steps):
        match op:
            case steps.Copy() if all(each.is_dense and each.nbytes < SMALL for each in operands):
                tasks[stream].append(Task(COPY, position, op, operands))
            case steps.Matmul() | steps.Copy() | steps.Reduce() | steps.Call():
                tasks[stream].append(Task(COMPUTE, position, op, operands))
            case steps.Pull() | steps.Push():
                tasks[stream].append(Task(TRANSFER, position, op, operands))
            case steps.Signal(peer):
                tasks[stream].append(Task(SEND, position, nth(2 * stream, "to", peer), [peer]))
            case steps.Wait(peer, sender):
                tasks[stream].append(Task(RECEIVE, position, nth(2 * sender, "from", peer), peer))
            case steps.Barrier():
                tasks[stream] += barrier(stream)
            case steps.After(other):
                tasks[stream] += follow(stream, other)
            case _:
                steps.unknown(op, "the CPU executor")
    for other in range(1, len(STREAM_NAMES)):
        tasks[0] += follow(0, other)
    tasks[0] += barrier(CLOSING) * closes
    return Plan(tasks, awaited)


def compute(op: steps.Computation, operands: Sequence[Operand], tensors: list[Tensor]) -> None:
    with InferenceMode(True):  # what torch.inference_mode wraps, without its Python
        op.compute(*bind(operands, tensors))


def move(op: Any, operands: Sequence[Operand], tensors: list[Tensor], arenas: list[Arena]) -> None:
    """Copy bytes, without the GIL. For a pull or a push, one of the `arenas` has the remote operand."""
    out, source = operands
    addresses = [tensors[out.slot].data_ptr() + out.offset, tensors[source.slot].data_ptr() + source.offset]
    for arena in arenas:
        if 0 <= (offset := addresses[op.remote] - arena.start) < arena.nbytes:
            addresses[op.remote] = arena.addresses[op.peer] + offset
            break
    ctypes.memmove(addresses[0], addresses[1], out.nbytes)


class Engine:
    """One run of one program. The first error of either thread ends both."""

    def __init__(
        self, name: str, plan: Plan, tensors: list[Tensor], arenas: list[Arena], signals: Signals, monitor: Monitor
    ) -> None:
        self._name, self._plan, self._tensors, self._arenas = name, plan, tensors, arenas
        self._signals, self._monitor = signals, monitor
        self._failure: BaseException | None = None
        self._left = [len(tasks) for tasks in plan.tasks]
        self._done = [0] * len(plan.tasks)
        self._clocks = [[0.0] * (count + 1) for count in self._left]  # by stream: its clock after so many tasks

    def run(self, on_copier_thread: Callable[..., object]) -> None:
        for arena in self._arenas:
            if not arena.addresses:
                arena.share(self._signals)
        began = time.monotonic()
        for clock in self._clocks:
            clock[0] = began
        self._arrived = self._signals.begin_program()
        if self._left[COPIER]:
            on_copier_thread(self._serve, 1, [COPIER])
        self._serve(0, [0, 1, 2])  # `main` is the last to end
        if self._failure is not None:
            raise self._failure
        if (end := self._clocks[0][-1]) > time.monotonic():
            sleep_until(end)

    def _serve(self, thread: int, streams: list[int]) -> None:
        try:
            while self._failure is None and self._left[streams[0]]:
                self._advance(thread, streams)
        except BaseException as error:
            self._failure = self._failure or error
            self._signals.wake(1 - thread)

    def _advance(self, thread: int, streams: list[int]) -> None:
        """Do all that can be done without computing. Failing that, one computation. Failing that, sleep."""
        tasks, awaited = self._plan
        done, left, arrived, signals = self._done, self._left, self._arrived, self._signals
        moved, missing, computations = False, [], []
        for stream in streams:
            clock = self._clocks[stream]
            while left[stream]:
                kind, position, what, on = tasks[stream][done[stream]]
                ended = ready = clock[done[stream]]
                if kind in (COMPUTE, COPY):
                    computations += [(position, stream, ready)]
                    break
                if kind == TRANSFER:
                    ended = self._transfer(thread, stream, what, on, ready)
                elif kind == SEND:
                    signals.send(thread, on, what, ready, self._name)
                elif kind == FOLLOW:
                    if done[what] < on:
                        break
                    ended = self._clocks[what][on]
                elif (on, what) in arrived:
                    ended = arrived[on, what]
                    if self._monitor.spans is not None and ended > ready:
                        self._note(stream, "wait", f"wait for rank {on}", ready, ended)
                else:
                    missing += [(on, what, ready)]
                    break
                clock[done[stream] + 1], moved = ended if ended > ready else ready, True
                done[stream] += 1
                left[stream] -= 1
                if (stream, done[stream]) in awaited:
                    signals.wake(1 - thread)
        if moved or (missing and computations and signals.read(thread, 0)):
            return

        now, wake_at = time.monotonic(), math.inf
        for _, stream, ready in sorted(computations):
            if ready <= now:
                return self._compute(thread, stream, now)
            wake_at = min(wake_at, ready)
        for peer, number, ready in missing:
            if peer in signals.lost or now > ready + signals.timeout:
                self._give_up(thread, peer, number)
            wake_at = min(wake_at, ready + signals.timeout)
        signals.sleep(thread, min(wake_at - now, signals.timeout), listening=bool(missing))

    def _compute(self, thread: int, stream: int, start: float) -> None:
        done = self._done[stream]
        _, _, op, operands = self._plan.tasks[stream][done]
        compute(op, operands, self._tensors)
        self._clocks[stream][done + 1] = ended = time.monotonic()
        if self._monitor.spans is not None:
            self._note(stream, "compute", type(op).__name__.lower(), start, ended)
        self._done[stream] += 1
        self._left[stream] -= 1
        if (stream, done + 1) in self._plan.awaited:
            self._signals.wake(1 - thread)

    def _transfer(
        self, thread: int, stream: int, op: steps.Transfer, operands: Sequence[Operand], ready: float
    ) -> float:
        """Returns when the bytes may be used."""
        link, start, nbytes = self._monitor.link, time.monotonic(), operands[0].nbytes
        move(op, operands, self._tensors, self._arenas)
        if link.bandwidth is None:
            due = time.monotonic()
        elif op.remote:
            start, due = link.reserve(nbytes, ready)
        else:  # a link is the wire into a rank, so the peer queues these bytes on its own
            start, due = ready, ready + link.seconds_for(nbytes)
            self._signals.send(thread, [op.peer], 0, ready, self._name, pushed=nbytes)
        if self._monitor.spans is not None:
            self._note(stream, "transfer", op.label.format(op.peer), start, due, nbytes)
        return due

    def _note(self, stream: int, *span: Any) -> None:
        self._monitor.note(lane_name(stream, self._signals.lease), *span)

    def _give_up(self, thread: int, peer: int, number: int) -> None:
        self._signals.read(thread, 0)
        if (peer, number) not in self._arrived:
            what = f"a {'barrier' if number >> 32 & 1 else 'signal'} in {self._name}"
            lost = peer in self._signals.lost
            raise self._signals.peer_lost(peer, what) if lost else timed_out([peer], what, self._signals.timeout)
