"""How to cut a transfer, when the caller leaves it to us.

Where the link is the bottleneck, one piece's matmul is always exposed: the last piece's in a gather, and the first's
in a scatter. So that piece should be tiny. But every piece has a fixed cost, so there should be few. Halving gives
both: six pieces of 1/2, 1/4, ... 1/32, 1/32 expose as little as 32 equal ones.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from .streams import _TILE_ROWS

_DOUBT = 1.5  # the factor by which the speeds may be off


@dataclass(frozen=True)
class Costs:
    """An executor's speeds. They may be rough: the best count goes with their logarithm."""

    flops: float  # per second
    memory_bandwidth: float  # bytes per second
    link_bandwidth: float  # bytes per second
    piece_overhead: float  # seconds to issue and order one more piece


def choose_chunks(
    costs: Costs | None, size: int, rows: int, moved_columns: int, weight_elements: int, itemsize: int
) -> int:
    """How many `halving` pieces to make of each peer's `rows`, or 0 if it is faster not to overlap at all."""
    if costs is None or size == 1 or rows == 0:
        return 0
    transfer = rows * moved_columns * itemsize / costs.link_bandwidth  # for one peer
    matmul = 2 * rows * weight_elements / costs.flops
    per_chunk = (size - 1) * (costs.piece_overhead + weight_elements * itemsize / costs.memory_bandwidth)
    if (size - 1) * min(transfer, matmul) <= per_chunk:  # all that could hide is not worth cutting the matmul
        return 0
    # With one more matmul than transfers, the matmuls may have time to spare, even if they are faster than we think.
    fastest = matmul / _DOUBT
    spare = max(0.0, size * fastest - (size - 1) * transfer)
    chunks, last_piece = 1, min(transfer, matmul)
    # Cut while the last piece is exposed, and one more cut saves more than it costs.
    while fastest / 2 ** (chunks - 1) > spare and last_piece / 2 > per_chunk and chunks < most_chunks(size, rows):
        chunks, last_piece = chunks + 1, last_piece / 2
    return chunks


def most_chunks(size: int, rows: int) -> int:
    """That `choose_chunks` gives, whatever the costs: no piece is to be smaller than a tile."""
    return 0 if size == 1 or rows == 0 else max(1, (rows // _TILE_ROWS).bit_length())


def halving(rows: int, chunks: int) -> list[slice]:
    """Half of the rows, half of the rest, and so on, cut at whole tiles. The last piece is what remains."""
    cuts = [math.ceil((rows - (rows >> piece)) / _TILE_ROWS) * _TILE_ROWS for piece in range(chunks)]
    return [
        slice(start, stop) for start, stop in pairwise([*(cut for cut in cuts if cut < rows), rows]) if start < stop
    ]
