"""Stage 5. Ranks read each other's memory, a small piece at a time, on a stream that needs no compute units.

After PyTorch's async tensor parallelism (2024). The schedules themselves are in `minitp.p2p.schedules`.
"""

from numbers import Integral

from torch import Tensor

from ..p2p import schedules, split
from ..p2p._chunks import choose_chunks, halving
from ..p2p._run import executor
from ..ranks import Group
from .fused import FusedStage, Product, multiply_all, sum_of_products

__all__ = ["Async"]


class Async(FusedStage):
    """`chunks` is the number of equal pieces per peer. None chooses for each op, and does not cut where that loses."""

    def __init__(self, group: Group, chunks: int | None = None) -> None:
        if chunks is not None and (isinstance(chunks, bool) or not isinstance(chunks, Integral) or chunks < 1):
            raise ValueError(f"chunks must be a whole number from 1 up, or None to choose, not {chunks!r}.")
        super().__init__(group)
        self.chunks = None if chunks is None else int(chunks)

    def gather_and_multiply(self, shard: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        run = executor(self.group).run
        gathered = shard.new_empty(self.group.size, *shard.shape)
        ys = [shard.new_empty(self.group.size, len(shard), weight.shape[1]) for weight in weights]
        if pieces := self._pieces("gather", shard, weights):
            run(schedules.gather_and_multiply, ys, gathered, shard, weights, pieces)
        else:
            run(schedules.all_gather, gathered, shard)
            multiply_all([(y.flatten(0, 1), gathered.flatten(0, 1), w) for y, w in zip(ys, weights, strict=True)])
        return gathered, ys

    def multiply_and_scatter(
        self, xs: list[Tensor], weights: list[Tensor], scale: float, meanwhile: list[Product]
    ) -> Tensor:
        run = executor(self.group).run
        out = xs[0].new_empty(xs[0].shape[1], weights[0].shape[1])
        if pieces := self._pieces("scatter", out, weights):
            # Smallest first: nothing can travel until the first piece has been multiplied.
            run(schedules.multiply_and_scatter, out, xs, weights, pieces[::-1], scale, meanwhile)
        else:
            partial = sum_of_products([x.flatten(0, 1) for x in xs], weights)
            run(schedules.reduce_scatter, out, partial.view(self.group.size, *out.shape), scale)
            multiply_all(meanwhile)
        return out

    def _pieces(self, op: str, moved: Tensor, weights: list[Tensor]) -> list[slice]:
        """How to cut the rows that each peer sends us, a matrix like `moved`. No pieces means not to overlap."""
        rows, columns = moved.shape
        costs, weight_elements = executor(self.group).costs(moved.dtype), sum(w.numel() for w in weights)
        wish = self.chunks or choose_chunks(costs, self.group.size, rows, columns, weight_elements, moved.itemsize)
        # The ranks' weights may differ in width, and so may their wishes, but they have to cut alike.
        chunks = max(self.group._agree(f"an async {op} with chunks={self.chunks}", vote=wish))
        return split(rows, chunks) if self.chunks else halving(rows, chunks)
