"""Collect a schedule, and then put each of its steps on a CUDA stream. Nothing here waits for the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, profiler

from .. import pairing, steps
from ..streams import Device
from ..streams import Stream as ScheduleStream
from . import launchers
from .arena import Workspace
from .gpu import Gpu, Stream

PULL_LABEL = "minitp: pull {} bytes from rank {}"


@dataclass(slots=True)
class Transfer:
    out: Tensor
    source: int  # an address in the peer's arena
    peer: int


_Step = steps.Computation | steps.Sync | Transfer | Callable[[Stream], object]


class CudaDevice(Device):
    """torch's allocator does not see our streams. It may reuse a tensor's memory for anything enqueued on `main` after
    the tensor is dropped. That is safe because all tensors are allocated before the first step is enqueued, all are
    held until the last is, and `main` has by then been made to wait for the other streams.
    """

    def __init__(self, rank: int, size: int, gpu: Gpu, workspace: Workspace, flags: launchers.Flags) -> None:
        super().__init__(rank, size)
        self.gpu, self.workspace, self.flags = gpu, workspace, flags
        self.pulled = 0
        self.layout: list[str] = []
        self.syncs: list[pairing.Sync] | None = None  # a list if the ranks are to compare them
        self.collected: list[tuple[int, _Step]] = []

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.gpu.device)

    def custom(self, stream: ScheduleStream, step: Callable[[Stream], object]) -> None:
        """A step that only a GPU has: `step` enqueues it on the stream that it is given."""
        self.collected.append((stream._index, step))

    def launch(self, labelled: bool = False) -> None:
        """`labelled` names each pull for the profiler."""
        streams = self.gpu.streams()
        with torch.inference_mode():
            for index, step in self.collected:
                if labelled and isinstance(step, Transfer):
                    with profiler.record_function(PULL_LABEL.format(step.out.nbytes, step.peer)):
                        self._launch(streams, index, step)
                else:
                    self._launch(streams, index, step)

    def release(self) -> None:
        """A device and its streams refer to each other, which would keep the tensors until a garbage collection."""
        self.collected.clear()

    def workspace_view(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.layout.append(f"dev.symmetric({list(shape)}, {dtype})")
        return self.workspace.view(offset, shape, dtype)

    def enqueue(self, stream: int, op: steps.Op) -> None:
        step: _Step
        if isinstance(op, steps.Pull):
            self._check_is_here(op.out)
            self.pulled += op.out.nbytes
            step = Transfer(op.out, self.workspace.addresses(op.like)[op.peer], op.peer)
        else:
            step = op
        if isinstance(op, steps.Reduce):
            self._check_is_here(op.out, op.parts)
        if self.syncs is not None:
            pairing.note(self.syncs, stream, op)
        self.collected.append((stream, step))

    def _launch(self, streams: list[Stream], index: int, step: _Step) -> None:
        gpu, stream = self.gpu, streams[index]
        match step:
            case Transfer(out, source):
                if out.nbytes:
                    gpu.copy(stream, out.data_ptr(), source, out.nbytes)
            case steps.After(other):
                gpu.order(streams[other], stream)
            case steps.Signal(peer):
                gpu.launch(stream, self.flags.signal(index, peer))
            case steps.Wait(peer, its_stream):
                gpu.launch(stream, self.flags.wait(peer, its_stream))
            case steps.Barrier():
                gpu.launch(stream, self.flags.barrier(index))
            case steps.Reduce(out, parts, scale) if _suits_our_kernel(out, parts):
                addresses = [parts.data_ptr() + p * parts.stride(0) * parts.itemsize for p in range(len(parts))]
                gpu.launch(stream, launchers.reduce(out.data_ptr(), addresses, out.dtype, out.numel(), scale))
            case _:
                with torch.cuda.stream(stream):
                    step.compute() if isinstance(step, steps.Computation) else step(stream)

    def _check_is_here(self, *tensors: Tensor) -> None:
        """A kernel would take any address, and fault on it."""
        for tensor in tensors:
            if tensor.device != self.gpu.device:
                raise ValueError(f"a schedule on {self.gpu.device} cannot use a tensor on {tensor.device}.")


def _suits_our_kernel(out: Tensor, parts: Tensor) -> bool:
    dense = out.is_contiguous() and parts[0].is_contiguous()
    return dense and out.dtype in launchers.DTYPES and len(parts) <= launchers.MOST_RANKS
