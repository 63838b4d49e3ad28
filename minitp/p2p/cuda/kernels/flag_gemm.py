"""The step beyond chunking: one GEMM over every rank's rows, whose tiles each wait for their own piece to arrive.

Chunked matmuls each end in a part-empty wave, and each costs a launch. This has one of both. It is Triton and not
CUDA C++, because Triton reaches the tensor cores in a few lines.
"""

import triton
import triton.language as tl


# The sizes are marked as tensors, because `int` would stop Triton from noticing that a stride is 1.
@triton.jit(do_not_specialize=["rank", "late", "patience"])
def flag_gemm(
    out: tl.tensor,  # [size, rows, n]
    gathered: tl.tensor,  # [size, rows, k]: our own rows are there, and the others are on their way
    weight: tl.tensor,  # [k, n]
    arrived: tl.tensor,  # [size, pieces], int32: the copier's stream sets a flag after each piece
    late: tl.int64,  # the address of a uint64 for each rank, in host memory: set for a piece that never came
    patience: tl.int64,  # how often one block may find a flag not yet set
    rank: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    weight_stride_k: tl.tensor,
    weight_stride_n: tl.tensor,
    piece_rows: tl.tensor,  # a multiple of TILE_M, so that no tile needs two pieces
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    tiles_n = tl.cdiv(n, TILE_N)
    tiles_per_rank = tl.cdiv(rows, TILE_M) * tiles_n
    polls = patience * 0

    # Each block loops over tiles. There are fewer blocks than SMs, so waiting ones cannot crowd out what they wait for.
    for tile in range(tl.program_id(0), size * tiles_per_rank, tl.num_programs(0)):
        owner = (rank + tile // tiles_per_rank) % size  # our own rows first, then in the order in which the rest arrive
        first_row = tile % tiles_per_rank // tiles_n * TILE_M
        flag = arrived + owner * tl.cdiv(rows, piece_rows) + first_row // piece_rows

        # Adding zero compiles to an acquire load, by one thread, and a block sync passes what it saw on to the others.
        is_here = tl.atomic_add(flag, 0, sem="acquire", scope="sys")
        while (is_here == 0) & (polls < patience):
            is_here = tl.atomic_add(flag, 0, sem="acquire", scope="sys")
            polls += 1
        if is_here == 0:
            tl.store(late.to(tl.int64).to(tl.pointer_type(tl.int64)) + owner, 1)

        m = first_row + tl.arange(0, TILE_M)
        columns = tile % tiles_n * TILE_N + tl.arange(0, TILE_N)
        depth = tl.arange(0, TILE_K)
        row_numbers = owner.to(tl.int64) * rows + m  # 64 bits: a long sequence has more than 2^31 elements
        a = gathered + row_numbers[:, None] * k + depth[None, :]
        b = weight + depth[:, None] * weight_stride_k + columns[None, :] * weight_stride_n
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for done in range(0, k, TILE_K):
            a_tile = tl.load(a, mask=(m[:, None] < rows) & (depth[None, :] < k - done), other=0.0)
            b_tile = tl.load(b, mask=(depth[:, None] < k - done) & (columns[None, :] < n), other=0.0)
            total = tl.dot(a_tile, b_tile, total, input_precision="ieee")
            a += TILE_K
            b += TILE_K * weight_stride_k

        total = tl.where(is_here == 0, float("nan"), total)  # never a plausible wrong number
        inside = (m[:, None] < rows) & (columns[None, :] < n)
        tl.store(out + row_numbers[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), mask=inside)
