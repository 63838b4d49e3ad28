"""The third executor. It writes a schedule to the tape, and runs nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...p2p import steps
from ...p2p.chunks import Costs
from ...p2p.executor import NOT_SYMMETRIC, Executor, name_of
from ...p2p.streams import Device
from ...ranks import Group
from .log import Tape
from .steps import LANES, MAIN, Access, Kind, calling_line


class RecordingDevice(Device):
    """Like the real executors, it collects the schedule first. What torch does meanwhile comes before all of it."""

    def __init__(self, tape: Tape, size: int, agree: Callable[[str], object]) -> None:
        super().__init__(tape.rank, size)
        self.pending: list[tuple[int, Kind, str, dict[str, Any]]] = []
        self._tape, self._agree = tape, agree

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def _symmetric(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._agree(f"dev.symmetric({list(shape)}, {dtype})")
        return self._tape.workspace[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))

    def _enqueue(self, stream: int, op: steps.Op) -> None:
        self._tape.check_room(len(self.pending))
        kind, name, details = self._describe(op)
        details["source"] = calling_line()
        if kind == "barrier":
            self.pending.append((stream, "arrive", name, dict(details)))
        self.pending.append((stream, kind, name, details))

    def _describe(self, op: steps.Op) -> tuple[Kind, str, dict[str, Any]]:
        tape = self._tape
        match op:
            case steps.Matmul(out, a, b, accumulate):
                return "matmul", "matmul", tape.work([a, b, out] if accumulate else [a, b], [out], (a, b))
            case steps.Copy(out, source):
                return "memory", "copy", tape.work([source], [out])
            case steps.Reduce(out, parts):
                return "memory", "reduce", tape.work([parts], [out])
            case steps.Pull(out, peer, like):
                if like.untyped_storage() is not tape.workspace.untyped_storage():
                    raise ValueError(NOT_SYMMETRIC)
                reads = tuple(Access(tape.workspaces[peer], view) for _, view in tape.accesses([like]))
                details = {"reads": reads, "writes": tape.accesses([out]), "peer": peer, "nbytes": out.nbytes}
                return "pull", f"pull from rank {peer}", details
            case steps.Signal(peer):
                return "signal", f"signal to rank {peer}", {"peer": peer}
            case steps.Wait(peer, stream):
                return "wait", f"wait for `{LANES[stream]}` of rank {peer}", {"peer": peer, "other": stream}
            case steps.After(stream):
                return "after", f"after `{LANES[stream]}`", {"other": stream}
        return "barrier", "barrier", {}


class RecordingExecutor(Executor):
    def __init__(self, group: Group, tape: Tape, costs: Callable[[torch.dtype], Costs | None]) -> None:
        self._group, self._tape, self._costs = group, tape, costs

    def costs(self, dtype: torch.dtype) -> Costs | None:
        return self._costs(dtype)

    def run(self, schedule: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        group, tape, name = self._group, self._tape, name_of(schedule)
        dev = RecordingDevice(tape, group.size, group._agree)
        tape.schedules += 1
        with torch.no_grad():
            schedule(dev, *args, **kwargs)
        tape.add(MAIN, "begin", name, other=len(dev.pending))
        for lane, kind, step_name, details in dev.pending:
            if kind == "after":
                details["other"] = tape.last[details["other"]]
            tape.add(lane, kind, step_name, **details)
        tape.add(MAIN, "return", f"the return from {name}")
        pulled = sum(details["nbytes"] for _, kind, _, details in dev.pending if kind == "pull")
        group._ledger.count_schedule(name, pulled, dev._symmetric_bytes)

    def close(self) -> None:
        """It holds no memory."""
