"""Stage 4. Cut each collective into one step per rank, and multiply one step's rows while the next travel.

From Wang et al., "Overlap Communication with Dependent Computation via Decomposition" (2023).
"""

import torch
from torch import Tensor

from ..ranks.sums import sum_partials
from .fused import FusedStage, Product, multiply_all, sum_of_products

__all__ = ["Ring"]


class Ring(FusedStage):
    """Transfers are two-sided (`isend` and `irecv`): both ranks must be ready, and whole shards move."""

    def gather_and_multiply(self, shard: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        rank, size = self.group.rank, self.group.size
        gathered = shard.new_empty(size, *shard.shape)
        ys = [shard.new_empty(size, len(shard), weight.shape[1]) for weight in weights]
        for step in range(size):
            owner = (rank - step) % size  # whose shard we hold now
            arrival = self.group.shift(shard) if step < size - 1 else None  # pass it on while we use it
            gathered[owner] = shard
            for y, weight in zip(ys, weights, strict=True):
                torch.mm(shard, weight, out=y[owner])
            if arrival is not None:
                shard = arrival()
        return gathered, ys

    def multiply_and_scatter(
        self, xs: list[Tensor], weights: list[Tensor], scale: float, meanwhile: list[Product]
    ) -> Tensor:
        rank, size = self.group.rank, self.group.size
        arrivals = {}
        # Each partial goes straight to its owner. A running sum passed round the ring would be rounded at every hop.
        for step in range(1, size):
            owed_to = (rank + step) % size
            partial = sum_of_products([x[owed_to] for x in xs], weights)
            arrivals[(rank - step) % size] = self.group.shift(partial, by=step)
        own = sum_of_products([x[rank] for x in xs], weights)  # travels nowhere, so it comes last
        multiply_all(meanwhile)
        parts = [own if source == rank else arrivals[source]() for source in range(size)]
        return sum_partials(parts, scale=scale)
