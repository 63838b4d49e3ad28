"""The cases for a single GPU. It has no peer, so these measure the parts of async-TP, and claim no speed-up for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ..p2p import schedules, split, steps
from ..p2p.cuda import launchers
from ..p2p.cuda.device import CudaDevice, Transfer
from ..p2p.cuda.executor import CudaExecutor, cuda_executor
from ..p2p.streams import Device
from ..ranks import Group
from ..ranks.devices import half_dtype
from .timing import FLOOR, Case, Record, Variants, host_bound, interleave, summarise, verdict

_SECONDS = 6.0
_TARGET_BANDWIDTH = 0.9
_PRETENDED_RANKS = 8
Shape = tuple[int, int, int]


def cases() -> list[Case]:
    def case(name: str, measure: Callable[..., Record], m: int, k: int, n: int) -> Case:
        return Case(name, f"[{m},{k}] @ [{k},{n}]", partial(measure, shape=(m, k, n)))

    return [
        # The host's link is about 8 times slower than NVLink, so it takes a wide output to balance the matmul.
        case("overlap, with 7 of 8 shards pulled from pinned host memory", pulls_from_host, 8192, 4096, 12288),
        case("wave quantization", waves, 8192, 16384, 3584),  # deep, so that a chunk outlasts its launch
        case("a copy from pinned host memory beside a GEMM", copy_beside_gemm, 8192, 8192, 16384),
        Case("our kernels' bandwidth", "256 MiB", partial(bandwidths, nbytes=256 * 2**20)),
    ]


class _PeersOnTheHost(CudaDevice):
    """Rank 0 of 8, whose peers' memory is one pinned buffer. They are always ready, so no barrier is needed."""

    def __init__(self, executor: CudaExecutor, pinned: int, keep: tuple[type, ...]) -> None:
        super().__init__(0, _PRETENDED_RANKS, executor.gpu, executor.workspace, executor.flags)
        self._pinned, self._keep = pinned, keep

    def enqueue(self, stream: int, op: steps.Op) -> None:
        if isinstance(op, steps.Pull) and steps.Pull in self._keep:
            source = self._pinned + int(op.like.storage_offset()) * op.like.itemsize
            self.collected.append((stream, Transfer(op.out, source, op.peer)))
        elif isinstance(op, (steps.After, *self._keep)):
            super().enqueue(stream, op)


def pulls_from_host(group: Group, share: float, shape: Shape) -> Record:
    """The real schedules, on the real copy engine."""
    executor, (x, weight, out) = cuda_executor(group, "this case"), _operands(group, shape)
    gathered, outs = (tensor.unflatten(0, (_PRETENDED_RANKS, -1)) for tensor in (x.clone(), out))
    shard = gathered[0].clone()

    def play(schedule: Callable[..., None], *args: object, keep: tuple[type, ...]) -> None:
        dev = _PeersOnTheHost(executor, pinned, keep)
        schedule(dev, *args)
        dev.launch()
        dev.release()

    def pipelined(chunks: int) -> None:
        pieces, everything = split(len(shard), chunks), (steps.Pull, steps.Copy, steps.Matmul)
        play(schedules.gather_and_multiply, [outs], gathered, shard, [weight], pieces, keep=everything)

    def serial() -> None:
        play(schedules.all_gather, gathered, shard, keep=(steps.Pull, steps.Copy))
        torch.mm(gathered.flatten(0, 1), weight, out=out)

    with _pinned(executor, shard) as pinned:
        variants: dict[str, Callable[[], object]] = {
            FLOOR: lambda: torch.mm(x, weight, out=out),
            "copies alone": lambda: play(schedules.all_gather, gathered, shard, keep=(steps.Pull,)),
            "serial": serial,
        }
        record = _time(group, share, variants | {f"pipelined, chunks={n}": partial(pipelined, n) for n in (1, 2, 4)})
    floor, exposed = _ms(record, FLOOR), _ms(record, "serial") - _ms(record, FLOOR)
    for name, result in record["results"].items():
        if name != "copies alone":
            efficiency = 1 - (result["median_ms"] - floor) / exposed if exposed > 0 else None
            result |= {"over_floor": result["median_ms"] / floor, "overlap_efficiency": efficiency}
    return record | {"notes": [*record["notes"], "The link is the host's, not NVLink, and there is no peer."]}


def waves(group: Group, share: float, shape: Shape) -> Record:
    executor, (x, weight, out) = cuda_executor(group, "this case"), _operands(group, shape)

    def chunked(dev: Device, pieces: Sequence[slice], alternate: bool) -> None:
        dev.fork()
        for rows in pieces:
            (dev.next_compute_stream() if alternate else dev.main).matmul(out[rows], x[rows], weight)
        dev.join()

    variants = {"whole": partial(executor.run, chunked, [slice(None)], False)}
    for chunks in (8, 16):
        for alternate, streams in ((False, "one stream"), (True, "two streams")):
            variants[f"{chunks} chunks, {streams}"] = partial(executor.run, chunked, split(len(x), chunks), alternate)
    return _over(_time(group, share, variants), "whole")


def copy_beside_gemm(group: Group, share: float, shape: Shape) -> Record:
    executor, (x, weight, out) = cuda_executor(group, "this case"), _operands(group, shape)
    gpu, landing = executor.gpu, x[: len(x) // 4].clone()  # short enough to end before the GEMM does

    def both(dev: CudaDevice, blocks: int | None, multiply: bool) -> None:
        dev.fork()
        copy = landing.data_ptr(), pinned, landing.nbytes
        if blocks is None:
            dev.custom(dev.copier, lambda stream: gpu.copy(stream, *copy))
        else:
            dev.custom(dev.copier, lambda stream: gpu.launch(stream, launchers.peer_copy(*copy, blocks)))
        if multiply:
            dev.main.matmul(out, x, weight)
        dev.join()

    variants: dict[str, Callable[[], object]] = {"GEMM alone": lambda: torch.mm(x, weight, out=out)}
    for copier, blocks in (("copy engine", None), ("kernel of 4 blocks", 4), ("kernel of 32 blocks", 32)):
        variants[f"{copier} alone"] = partial(executor.run, both, blocks, False)
        variants[f"GEMM + {copier}"] = partial(executor.run, both, blocks, True)
    with _pinned(executor, landing) as pinned:
        return _over(_time(group, share, variants), "GEMM alone")


def bandwidths(group: Group, share: float, nbytes: int) -> Record:
    gpu, dtype = cuda_executor(group, "this case").gpu, half_dtype(group)
    source = torch.randn(nbytes // dtype.itemsize, device=group.device).to(dtype)
    out, stream = torch.empty_like(source), gpu.streams()[0]
    copy = out.data_ptr(), source.data_ptr(), nbytes
    variants = {
        "device copy": partial(gpu.copy, stream, *copy),
        "peer_copy": partial(gpu.launch, stream, launchers.peer_copy(*copy)),
    }
    moved = dict.fromkeys(variants, 2 * nbytes)
    for count in (2, 8):
        name, parts = f"reduce of {count} parts", source.chunk(count)
        launch = launchers.reduce(out.data_ptr(), [part.data_ptr() for part in parts], dtype, len(parts[0]), 1.0)
        variants[name], moved[name] = partial(gpu.launch, stream, launch), nbytes + nbytes // count
    with gpu.current():
        record = _time(group, share, variants)
    speeds = {name: moved[name] / _ms(record, name) / 1e6 for name in variants}
    for name, speed in speeds.items():
        record["results"][name]["gb_per_s"] = speed
    shares = {name: speed / speeds["device copy"] for name, speed in speeds.items() if name != "device copy"}
    notes = [f"{name} over the device copy is {verdict(ratio, _TARGET_BANDWIDTH)}." for name, ratio in shares.items()]
    return record | {"notes": [*record["notes"], "GB/s counts the bytes read and the bytes written.", *notes]}


def _operands(group: Group, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Random, because a GPU multiplies zeros faster."""
    (m, k, n), dtype = shape, half_dtype(group)
    x, weight = (torch.randn(rows, k, device=group.device).to(dtype) for rows in (m, n))
    return x, weight.T, x.new_empty(m, n)


@contextmanager
def _pinned(executor: CudaExecutor, values: Tensor) -> Iterator[int]:
    gpu = executor.gpu
    with gpu.current():
        address = gpu.allocate_on_host(values.nbytes)
        gpu.copy(gpu.streams()[0], address, values.data_ptr(), values.nbytes)
        yield address
        gpu.synchronize()
        gpu.free_on_host(address)


def _time(group: Group, share: float, variants: Variants) -> Record:
    for warm_up in variants.values():
        warm_up()
    record = summarise(interleave(group, variants, share * _SECONDS))
    return record | {
        "notes": host_bound(group, variants, record),
        "dtype": str(half_dtype(group)).removeprefix("torch."),
    }


def _over(record: Record, floor: str) -> Record:
    for result in record["results"].values():
        result["over_floor"] = result["median_ms"] / _ms(record, floor)
    return record


def _ms(record: Record, name: str) -> float:
    return record["results"][name]["median_ms"]
