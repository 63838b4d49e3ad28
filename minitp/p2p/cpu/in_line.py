"""Run the package's own one-stream programs on the caller's thread, without the engine and its costs."""

import time

from torch import Tensor

from ...ranks.control import Control
from ...ranks.errors import PeerLost
from ...ranks.link import sleep_until
from ...ranks.monitor import Monitor
from ...ranks.sockets import Signals
from ..steps import Copy, holds_its_values
from ..streams import lane_name
from .engine import CLOSING, COMPUTE, COPY, RECEIVE, SEND, TRANSFER, Task, compute, move
from .workspace import Arena


def run_in_line(name: str, tasks: list[Task], tensors: list[Tensor], arenas: list[Arena], signals: Signals) -> None:
    """For `main` alone, with no pace to keep and no profile. There the engine would cost more than a small op does."""
    arrived = signals.begin_program()
    for kind, _, what, on in tasks:
        if kind == COMPUTE or (kind == COPY and not holds_its_values(tensors[on[1].slot])):
            compute(what, on, tensors)
        elif kind == SEND:
            signals.send(0, on, what, time.monotonic(), name)
        elif kind == RECEIVE:
            deadline = time.monotonic() + signals.timeout
            while (on, what) not in arrived:
                signals.listen(on, deadline, f"a barrier in {name}")
        else:
            move(what, on, tensors, arenas if kind == TRANSFER else [])


class Paused:
    """A started program. It pushes at the start, and does the rest when the caller waits for it.

    A thread would take the core and the GIL from the caller several times, which costs three times what the copies do.
    On a paced link, `_clock` is when all that has been sent and received so far is due.
    """

    def __init__(
        self,
        name: str,
        tasks: list[Task],
        tensors: list[Tensor],
        arenas: list[Arena],
        signals: Signals,
        control: Control,
        monitor: Monitor,
    ) -> None:
        self._name, self._tasks, self._tensors, self._arenas = name, tasks[::-1], tensors, arenas
        self._signals, self._control, self._monitor = signals, control, monitor
        self._announced, self._lane = control.announced, monitor.lane or lane_name(0, signals.lease)
        self._arrived, self._clock = signals.begin_program(), time.monotonic()
        while self._tasks[-1].kind != RECEIVE and not self._is_closing():
            self._do(self._tasks.pop())

    def finish(self) -> None:
        if not self._tensors:
            return
        try:
            self._control.settle(self._announced)  # a mismatch is the cause of whatever else would go wrong
            while not self._is_closing():
                self._do(self._tasks.pop())
            self._do(self._tasks.pop())
        except BaseException as error:
            if self._tasks and not (isinstance(error, PeerLost) and self._is_closing()):  # done, it may have left
                self._control.abort()
                raise
        self._tensors.clear()

    def release(self) -> None:
        """Wait until the peers have finished it too, and so no longer read what the lease's next program pushes."""
        self.finish()
        while self._tasks:
            self._do(self._tasks.pop())

    def _is_closing(self) -> bool:
        kind, _, what, _ = self._tasks[-1]
        return kind in (SEND, RECEIVE) and what >> 33 == CLOSING

    def _do(self, task: Task) -> None:
        (kind, _, what, on), signals, monitor, ready = task, self._signals, self._monitor, self._clock
        if kind == SEND:
            signals.send(0, on, what, ready, self._name)
        elif kind == RECEIVE:
            deadline = time.monotonic() + signals.timeout
            while (on, what) not in self._arrived:
                signals.listen(on, deadline, f"a barrier in {self._name}")
            self._clock = max(ready, self._arrived[on, what])
            if self._tensors and self._clock > ready:
                monitor.note(self._lane, "wait", f"wait for rank {on}", ready, self._clock)
        elif kind == TRANSFER:
            nbytes = on[0].nbytes
            move(what, on, self._tensors, self._arenas)
            if monitor.link.bandwidth is None:
                self._clock = time.monotonic()
            else:  # a link is the wire into a rank, so the peer queues these bytes on its own
                self._clock += monitor.link.seconds_for(nbytes)
                signals.send(0, [what.peer], 0, ready, self._name, pushed=nbytes)
            monitor.note(self._lane, "transfer", what.label.format(what.peer), ready, self._clock, nbytes)
        else:
            sleep_until(ready)
            start = time.monotonic()
            if type(what) is Copy and on[0].is_dense and on[1].is_dense and holds_its_values(self._tensors[on[1].slot]):
                move(what, on, self._tensors, [])
            else:
                compute(what, on, self._tensors)
            self._clock = time.monotonic()
            monitor.note(self._lane, "compute", type(what).__name__.lower(), start, self._clock)
