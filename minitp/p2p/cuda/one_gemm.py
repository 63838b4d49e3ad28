"""all_gather_matmul as one flag-waiting GEMM: the launcher of kernels/flag_gemm.py. Forward only."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...ranks import Group
from ...ranks.errors import describe
from ..streams import Device
from .executor import cuda_executor
from .launch import enqueue
from .launchers import GEMM_SLOT, MOST_RANKS

_SPARE_SMS = 2  # for copies within one GPU, which use SMs
_POLLS_PER_SECOND = 4e6  # each is a trip to the L2 cache
_compiled: set[object] = set()


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int
    stages: int


def tiling_for(capability: tuple[int, int], dtype: torch.dtype) -> Tiling:
    """The large tile needs 144 KB of shared memory, which only data-centre GPUs have."""
    if capability in ((8, 0), (9, 0), (10, 0)) and dtype.itemsize == 2:
        return Tiling(128, 256, 64, warps=8, stages=3)
    return Tiling(64, 64, 32, warps=4, stages=2)


def multiply_on_arrival(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor],
    rank: int,
    piece_rows: int,
    tile: Tiling,
    sms: int,
    late: int,
    timeout: float,
) -> None:
    """Launch the kernel on the current stream. `tensors` are its out, gathered, weight and arrived."""
    from .kernels.flag_gemm import flag_gemm  # Triton is slow to import

    _, gathered, weight, _ = tensors
    (size, rows, k), n = gathered.shape, weight.shape[1]
    sizes = rank, size, rows, n, k, *weight.stride(), piece_rows, tile.m, tile.n, tile.k
    flag_gemm[(max(1, sms - _SPARE_SMS),)](
        *tensors, late, int(timeout * _POLLS_PER_SECOND), *sizes, num_warps=tile.warps, num_stages=tile.stages
    )


def gather_and_multiply_in_one_gemm(shard: Tensor, weight: Tensor, group: Group, chunks: int = 1) -> Tensor:
    """shard [rows, K], weight [K, N] -> [size * rows, N]."""
    executor = cuda_executor(group, "the flag-waiting GEMM")
    shard, weight = group.checked(shard), group.checked(weight)
    fits = shard.dim() == weight.dim() == 2 and shard.shape[1] == len(weight) and shard.dtype == weight.dtype
    if not (fits and shard.numel() and 0 < weight.numel() < 2**31 and shard.dtype.itemsize <= 4 and chunks >= 1):
        raise ValueError(f"the flag-waiting GEMM cannot do {describe(shard)} @ {describe(weight)} in {chunks} chunks.")
    gpu, (rows, k), n = executor.gpu, shard.shape, weight.shape[1]
    tile = tiling_for(gpu.capability, shard.dtype)
    piece_rows = tile.m * -(-rows // (tile.m * chunks))
    pieces = [slice(start, start + piece_rows) for start in range(0, rows, piece_rows)]
    gathered, out = shard.new_empty(group.size, rows, k), shard.new_empty(group.size * rows, n)
    arrived = shard.new_zeros(group.size, len(pieces), dtype=torch.int32)
    arrived[group.rank].fill_(1)

    def multiply(flags: Tensor) -> None:
        late, timeout = executor.watch.table + 8 * MOST_RANKS * GEMM_SLOT, group.control.timeout
        multiply_on_arrival((out, gathered, weight, flags), group.rank, piece_rows, tile, gpu.sms, late, timeout)

    # Triton compiles at the first launch. Get that over with now, while no peer's kernel is waiting for us.
    if (variant := (gathered.shape, weight.shape, weight.stride(), shard.dtype, piece_rows)) not in _compiled:
        multiply(torch.ones_like(arrived))
        _compiled.add(variant)

    def gather_into_one_gemm(dev: Device) -> None:
        staged = dev.symmetric_like(shard)
        dev.main.copy(staged.local, shard)
        dev.main.barrier()  # every shard is now readable, so the GEMM will wait for copies and never for a peer
        dev.copier.after(dev.main)  # and our flags are cleared
        dev.main.copy(gathered[dev.rank], shard)
        for peer in dev.peers():
            for flag, piece in zip(arrived[peer], pieces, strict=True):
                dev.copier.pull(gathered[peer, piece], staged.on(peer)[piece])
                enqueue(dev.copier, partial(gpu.write, address=flag.data_ptr(), value=1))
        # Last, because streams can share a hardware queue, where the GEMM would hold up the copies that it waits for.
        enqueue(dev.main, lambda _: multiply(arrived))
        dev.join()
        dev.main.barrier()  # nobody overwrites `staged` while a peer still reads it

    executor.run(gather_into_one_gemm)
    return out
