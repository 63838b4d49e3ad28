"""The third executor. It logs a schedule's steps, and runs nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import torch
from torch import Tensor

from ...p2p import steps
from ...p2p.chunks import Costs, most_chunks
from ...p2p.executor import NOT_SYMMETRIC, Executor, name_of
from ...p2p.streams import Device
from ...ranks.control import Control
from ...ranks.monitor import Monitor
from .log import StepLog
from .steps import LANES, MAIN, Access, Kind, calling_line


class RecordingDevice(Device):
    """Like the real executors, it collects the schedule first. What torch does meanwhile comes before all of it."""

    def __init__(self, log: StepLog, size: int, agree: Callable[[str], object]) -> None:
        super().__init__(log.rank, size)
        self.pending: list[tuple[int, Kind, str, dict[str, Any]]] = []
        self._log, self._agree = log, agree

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def workspace_view(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._agree(f"dev.symmetric({list(shape)}, {dtype})")
        return self._log.workspace[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))

    def enqueue(self, stream: int, op: steps.Op) -> None:
        self._log.check_room(len(self.pending))
        kind, name, details = self._describe(op)
        details["source"] = calling_line()
        if kind == "barrier":
            self.pending.append((stream, "arrive", name, dict(details)))
        self.pending.append((stream, kind, name, details))

    def _describe(self, op: steps.Op) -> tuple[Kind, str, dict[str, Any]]:
        log = self._log
        match op:
            case steps.Matmul(out, a, b, accumulate):
                return "matmul", "matmul", log.work([a, b, out] if accumulate else [a, b], [out], (a, b))
            case steps.Copy(out, source):
                return "memory", "copy", log.work([source], [out])
            case steps.Reduce(out, parts):
                return "memory", "reduce", log.work([parts], [out])
            case steps.Pull(out, peer, like):
                if like.untyped_storage() is not log.workspace.untyped_storage():
                    raise ValueError(NOT_SYMMETRIC)
                reads = tuple(Access(log.workspaces[peer], view) for _, view in log.accesses([like]))
                details = {"reads": reads, "writes": log.accesses([out]), "peer": peer, "nbytes": out.nbytes}
                return "pull", f"pull from rank {peer}", details
            case steps.Signal(peer):
                return "signal", f"signal to rank {peer}", {"peer": peer}
            case steps.Wait(peer, stream):
                return "wait", f"wait for `{LANES[stream]}` of rank {peer}", {"peer": peer, "other": stream}
            case steps.After(stream):
                return "after", f"after `{LANES[stream]}`", {"other": stream}
            case steps.Barrier():
                return "barrier", "barrier", {}
        assert_never(op)


class RecordingExecutor(Executor):
    def __init__(
        self,
        log: StepLog,
        control: Control,
        monitor: Monitor,
        size: int,
        costs: Callable[[torch.dtype], Costs | None],
        chunks: int | None,
    ) -> None:
        self._log, self._control, self._monitor, self._size = log, control, monitor, size
        self._costs, self._chunks = costs, chunks
        self.most_chunks: int | None = None

    def choose_chunks(self, size: int, moved: Tensor, weight_elements: int) -> int:
        most = most_chunks(size, len(moved))
        self.most_chunks = max(most, self.most_chunks or 0)
        return super().choose_chunks(size, moved, weight_elements) if self._chunks is None else min(most, self._chunks)

    def costs(self, dtype: torch.dtype) -> Costs | None:
        return self._costs(dtype)

    def run(self, schedule: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        log, name = self._log, name_of(schedule)
        dev = RecordingDevice(log, self._size, self._control.agree)
        log.schedules += 1
        with torch.no_grad():
            schedule(dev, *args, **kwargs)
        log.add(MAIN, "begin", name, other=len(dev.pending))
        for lane, kind, step_name, details in dev.pending:
            if kind == "after":
                details["other"] = log.last[details["other"]]
            log.add(lane, kind, step_name, **details)
        log.add(MAIN, "return", f"the return from {name}")
        pulled = sum(details["nbytes"] for _, kind, _, details in dev.pending if kind == "pull")
        self._monitor.count_schedule(name, pulled, dev.symmetric_bytes)

    def close(self) -> None:
        """It holds no memory."""
