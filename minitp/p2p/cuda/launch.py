"""Put each step of a program on a CUDA stream. Nothing here waits for the GPU."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, profiler

from .. import steps
from ..executor import bind
from ..program import Step
from ..streams import Stream as ScheduleStream
from . import launchers
from .arena import Workspace
from .flags import BARRIERS, StreamFlags
from .gpu import Gpu, Stream

TRANSFER_LABEL = "minitp: {}, {} bytes"


def enqueue(stream: ScheduleStream, fn: Callable[..., object], *operands: Tensor, moved_bytes: int = 0) -> None:
    """A step that only a GPU has: `fn(cuda_stream, *operands)` enqueues it."""
    stream._enqueue(steps.Enqueue(fn, moved_bytes), *operands)


def launch_steps(
    program: Sequence[Step],
    slots: list[Tensor],
    gpu: Gpu,
    streams: list[Stream],
    flags: StreamFlags,
    workspace: Workspace,
    mark: launchers.Launch | None,
) -> set[tuple[int, int]]:
    """Returns the flags, as (row, peer), that it has waited for. With a `mark`, it is being profiled.

    The other streams begin after `main` and end before it, whatever the schedule says. A CUDA graph needs that, and so
    does torch's allocator, which knows only the caller's stream.
    """
    used, epochs, signalling = {step.stream for step in program} - {0}, Counter[object](), set[int]()
    awaited: set[tuple[int, int]] = set()
    is_captured = torch.cuda.is_current_stream_capturing()
    for index in used:
        gpu.order(streams[0], streams[index])
    for index, op, operands, _ in program:
        stream, tensors = streams[index], [] if isinstance(op, steps.Transfer) else bind(operands, slots)
        if is_captured and isinstance(op, steps.Wait | steps.Barrier):
            for other in signalling - {index}:  # a graph may run its branches in any order, unless it is told
                gpu.order(streams[other], stream)
        if isinstance(op, steps.Signal | steps.Barrier):
            signalling.add(index)
        match op:
            case steps.Reduce(scale) if _suits_our_kernel(*tensors):
                out, parts = tensors
                addresses = [parts.data_ptr() + p * parts.stride(0) * parts.itemsize for p in range(len(parts))]
                gpu.launch(stream, launchers.reduce(out.data_ptr(), addresses, out.dtype, out.numel(), scale))
            case steps.Matmul() | steps.Copy() | steps.Reduce() | steps.Call():
                with torch.cuda.stream(stream):
                    op.compute(*tensors)
            case steps.Pull(peer) | steps.Push(peer):
                if nbytes := operands[0].nbytes:
                    addresses = [slots[operand.slot].data_ptr() + operand.offset for operand in operands]
                    addresses[op.remote] = workspace.addresses(addresses[op.remote])[peer]
                    label = mark and TRANSFER_LABEL.format(op.label.format(peer), nbytes)
                    with profiler.record_function(label) if label else nullcontext():
                        gpu.copy(stream, addresses[0], addresses[1], nbytes)
            case steps.After(other):
                if other in used or other == 0:
                    gpu.order(streams[other], stream)
            case steps.Signal(peer):
                epochs["to", peer, index] += 1
                gpu.submit(stream, flags.signal(index, peer, epochs["to", peer, index]))
            case steps.Wait(peer, sender):
                epochs["from", peer, sender] += 1
                gpu.submit(stream, flags.wait(index, peer, sender, epochs["from", peer, sender]), mark)
                awaited.add((sender, peer))
            case steps.Barrier():
                epochs["barrier", index] += 1
                gpu.submit(stream, flags.barrier(index, epochs["barrier", index]), mark)
                awaited |= {(BARRIERS + index, peer) for peer in flags.peers}
            case steps.Enqueue(fn):
                with torch.cuda.stream(stream):
                    fn(stream, *tensors)
            case _:
                steps.unknown(op, "the CUDA executor")
    for index in used:
        gpu.order(streams[index], streams[0])
    return awaited


def _suits_our_kernel(out: Tensor, parts: Tensor) -> bool:
    dense = out.is_contiguous() and parts[0].is_contiguous() and steps.holds_its_values(parts)
    return dense and out.dtype in launchers.DTYPES and len(parts) <= launchers.MOST_RANKS
