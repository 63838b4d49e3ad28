"""Work through a schedule's streams on two threads, as a GPU does on its SMs and its copy engine.

The calling thread serves `main` and both compute streams, always taking the earliest-enqueued step that can start.
A second thread serves the copier. No step blocks its thread, so a stream that waits never holds up another; a thread
with nothing to start sleeps.
"""

import ctypes
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from select import POLLIN, poll

import torch
from torch import Tensor

from ...ranks.errors import timed_out
from ...ranks.link import Link, sleep_until
from ...ranks.monitor import Monitor
from ..steps import Computation
from .signals import Signals


def compute(step: Computation, lane: str, monitor: Monitor) -> float:
    """Returns when it ended."""
    start = time.monotonic()
    step.compute()
    ended = time.monotonic()
    monitor.note(lane, "compute", type(step).__name__.lower(), start, ended)
    return ended


@dataclass(slots=True)
class Transfer:
    out: Tensor
    arena: Tensor  # the peer's
    offset: int
    peer: int

    def start(self, lane: str, ready: float, link: Link, monitor: Monitor) -> tuple[float, float]:
        """Copy the bytes. Returns when the link starts on them, and when they may be used."""
        now, nbytes = time.monotonic(), self.out.nbytes
        start, due = link.reserve(nbytes, ready)
        if nbytes:
            ctypes.memmove(self.out.data_ptr(), self.arena.data_ptr() + self.offset, nbytes)  # without the GIL
        if link.bandwidth is None:
            start, due = now, time.monotonic()
        monitor.note(lane, "transfer", f"pull from rank {self.peer}", start, due, nbytes)
        return start, due


@dataclass(slots=True)
class Landing:
    """Follows a Transfer, and holds its stream until the paced link would have delivered the bytes."""


@dataclass(slots=True)
class Send:
    peer: int
    channel: int


@dataclass(slots=True)
class Receive:
    peer: int
    channel: int
    number: int


@dataclass(slots=True)
class Follow:
    queue: "Queue"
    steps: int  # how many of its steps must be done

    def is_met(self) -> bool:
        return len(self.queue.ended) >= self.steps


Step = Computation | Transfer | Landing | Send | Receive | Follow


@dataclass
class Queue:
    """One stream's steps, each with its place in the order of enqueueing."""

    name: str
    steps: list[tuple[int, Step]] = field(default_factory=list)
    # When each finished step ended. A wait ends when its cause did, and not when this thread next got a core: a copy
    # engine does not need waking, so the link must not stand idle for that.
    ended: list[float] = field(default_factory=list)
    due: float = 0.0  # of the transfer in flight

    @property
    def head(self) -> Step:
        return self.steps[len(self.ended)][1]


class Wakeup:
    """Wakes a thread that sleeps in `poll`."""

    def __init__(self) -> None:
        self.descriptor, self._writer = os.pipe()
        os.set_blocking(self._writer, False)

    def wake(self) -> None:
        with suppress(BlockingIOError):  # the pipe is full, so it is awake already
            os.write(self._writer, b"!")

    def __del__(self) -> None:
        os.close(self.descriptor)
        os.close(self._writer)


class Engines:
    """One run of one schedule."""

    def __init__(self, signals: Signals, link: Link, monitor: Monitor, timeout: float) -> None:
        self._signals, self._link, self._monitor, self._timeout = signals, link, monitor, timeout
        self._began = time.monotonic()
        self._sleepers: dict[Wakeup, list[Step]] = {}  # and the steps that each is held up at
        self.failure: BaseException | None = None

    def serve(self, queues: Sequence[Queue], wakeup: Wakeup) -> None:
        """Do all the steps of these queues on this thread. The first error of either thread ends both."""
        try:
            with torch.inference_mode():
                while self.failure is None and (pending := [q for q in queues if len(q.ended) < len(q.steps)]):
                    pending.sort(key=lambda queue: queue.steps[len(queue.ended)][0])
                    if not self._advance_one(pending):
                        self._sleep(pending, wakeup)
        except BaseException as error:
            self.failure = self.failure or error
            self._wake_others()

    def _advance_one(self, pending: Sequence[Queue]) -> bool:
        for queue in pending:
            ready = self._ready_since(queue)
            ended = self._try(queue, queue.head, ready)
            if ended is not None:
                queue.ended.append(max(ready, ended))
                self._wake_others()
                return True
        return False

    def _try(self, queue: Queue, step: Step, ready: float) -> float | None:
        """Do the step and return when it ended, or return None if it cannot start yet."""
        if isinstance(step, Computation):
            return compute(step, queue.name, self._monitor)
        now = time.monotonic()
        match step:
            case Follow(other, steps):
                return other.ended[steps - 1] if step.is_met() else None
            case Receive(peer, channel, number):
                sent = self._signals.sent_at(peer, channel, number)
                if sent is None:
                    self._wake_others()  # we may have read an earlier signal, which the other thread sleeps on
                if sent is None and now > ready + self._timeout:
                    raise timed_out([peer], self._signals.describe(channel), self._timeout)
                if sent is not None and sent > ready:
                    self._monitor.note(queue.name, "wait", f"wait for rank {peer}", ready, sent)
                return sent
            case Landing():
                return queue.due if now >= queue.due else None
            case Send(peer, channel):
                self._signals.send(peer, channel)
                return now
            case Transfer():
                start, queue.due = step.start(queue.name, ready, self._link, self._monitor)
                return start

    def _sleep(self, pending: Sequence[Queue], wakeup: Wakeup) -> None:
        """Until a signal comes, a transfer is due, a wait runs out, or the other thread gets further."""
        self._sleepers[wakeup] = [queue.head for queue in pending]
        try:
            # The other thread may have moved on just before it could see us asleep, so look once more.
            if self.failure is not None or self._advance_one(pending):
                return
            poller, wake_at = poll(), time.monotonic() + self._timeout
            poller.register(wakeup.descriptor, POLLIN)
            for queue in pending:
                step = queue.head
                if isinstance(step, Receive):
                    poller.register(self._signals.descriptor(step.peer, step.channel), POLLIN)
                    wake_at = min(wake_at, self._ready_since(queue) + self._timeout)
                elif isinstance(step, Landing):
                    wake_at = min(wake_at, queue.due)
            milliseconds = math.floor((wake_at - time.monotonic()) * 1000)
            if milliseconds < 1:  # finer than poll can time
                sleep_until(wake_at)
            elif (wakeup.descriptor, POLLIN) in poller.poll(milliseconds):
                os.read(wakeup.descriptor, 4096)
        finally:
            del self._sleepers[wakeup]

    def _wake_others(self) -> None:
        for wakeup, steps in list(self._sleepers.items()):
            if self.failure is not None or any(map(self._can_end, steps)):
                wakeup.wake()

    def _can_end(self, step: Step) -> bool:
        if isinstance(step, Receive):
            return self._signals.has_read(step.peer, step.channel, step.number)
        return isinstance(step, Follow) and step.is_met()

    def _ready_since(self, queue: Queue) -> float:
        return queue.ended[-1] if queue.ended else self._began
