"""What a schedule sees on a CPU rank: a device that collects steps for the engines, or one that does each at once."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...ranks.link import Link, sleep_until
from ...ranks.monitor import Monitor
from .. import pairing, steps
from ..executor import NOT_SYMMETRIC
from ..streams import STREAM_NAMES, Device
from .engines import Follow, Landing, Queue, Receive, Send, Step, Transfer, compute
from .signals import Signals, channel_of
from .workspace import Workspace


class CpuDevice(Device):
    """The memory. `agree` is None if the ranks are known to ask for the same buffers."""

    def __init__(self, rank: int, size: int, workspace: Workspace, agree: Callable[[str], object] | None) -> None:
        super().__init__(rank, size)
        self.pulled = 0
        self._workspace, self._agree = workspace, agree
        self._arenas: dict[int, dict[int, Tensor]] = {}  # by the address of our own: the workspace may grow midway

    def release(self) -> None:
        """A device and its streams refer to each other, which would keep the tensors until a garbage collection."""
        self._arenas.clear()

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def workspace_view(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._agree is not None:
            self._agree(f"dev.symmetric({list(shape)}, {dtype})")
        end = offset + math.prod(shape) * dtype.itemsize
        self._workspace.reserve(end)
        arena = self._workspace.arenas[self.rank]
        self._arenas[arena.data_ptr()] = self._workspace.arenas
        return arena[offset:end].view(dtype).view(tuple(shape))

    def _transfer(self, pull: steps.Pull) -> Transfer:
        ours = pull.like.untyped_storage().data_ptr()
        if ours not in self._arenas:
            raise ValueError(NOT_SYMMETRIC)
        if not pull.out.is_cpu:
            raise ValueError(f"pull cannot write to a tensor on {pull.out.device} from a CPU rank.")
        self.pulled += pull.out.nbytes
        return Transfer(pull.out, self._arenas[ours][pull.peer], pull.like.data_ptr() - ours, pull.peer)


class QueuedDevice(CpuDevice):
    def __init__(self, rank: int, size: int, workspace: Workspace, agree: Callable[[str], object] | None) -> None:
        super().__init__(rank, size, workspace, agree)
        self.queues = [Queue(name) for name in STREAM_NAMES]
        self._waits: Counter[tuple[int, int]] = Counter()
        self._enqueued = 0
        self.syncs: list[pairing.Sync] = []

    def release(self) -> None:
        super().release()
        for queue in self.queues:
            queue.steps.clear()

    def enqueue(self, stream: int, op: steps.Op) -> None:
        self._enqueued += 1
        if self._agree is not None:
            pairing.note(self.syncs, stream, op)
        self.queues[stream].steps += [(self._enqueued, step) for step in self._steps(stream, op)]

    def _steps(self, stream: int, op: steps.Op) -> list[Step]:
        match op:
            case steps.Pull():
                return [self._transfer(op), Landing()]
            case steps.Signal(peer):
                return [Send(peer, channel_of(stream, barrier=False))]
            case steps.Wait(peer, sender):
                return [self._receive(peer, channel_of(sender, barrier=False))]
            case steps.Barrier():
                channel, peers = channel_of(stream, barrier=True), self.peers()
                return [*(Send(peer, channel) for peer in peers), *(self._receive(peer, channel) for peer in peers)]
            case steps.After(other):
                queue = self.queues[other]
                return [Follow(queue, len(queue.steps))] if queue.steps else []
        return [op]

    def _receive(self, peer: int, channel: int) -> Receive:
        self._waits[peer, channel] += 1
        return Receive(peer, channel, self._waits[peer, channel] - 1)


class DirectDevice(CpuDevice):
    """For the blocking schedules, which use `main` alone. With nothing to order, the engines would only cost time."""

    def __init__(
        self, rank: int, size: int, workspace: Workspace, signals: Signals, link: Link, monitor: Monitor
    ) -> None:
        super().__init__(rank, size, workspace, agree=None)
        self._signals, self._link, self._monitor = signals, link, monitor

    def enqueue(self, stream: int, op: steps.Op) -> None:
        assert stream == 0, "a blocking schedule uses `main` alone"
        if isinstance(op, steps.Computation):
            compute(op, "main", self._monitor)
        elif isinstance(op, steps.Pull):
            sleep_until(self._transfer(op).start("main", time.monotonic(), self._link, self._monitor)[1])
        else:
            assert isinstance(op, steps.Barrier)
            self._barrier()

    def _barrier(self) -> None:
        channel, peers, ready = channel_of(0, barrier=True), self.peers(), time.monotonic()
        for peer in peers:
            self._signals.send(peer, channel)
        for peer in peers:
            if (sent := self._signals.receive(peer, channel)) > ready:
                self._monitor.note("main", "wait", f"wait for rank {peer}", ready, sent)
                ready = sent
