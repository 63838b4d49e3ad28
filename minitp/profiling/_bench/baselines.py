"""Two stages that exist only to be compared with."""

import torch
from torch import Tensor

from ...ranks import Group
from ...stages.async_tp import Async


class BlockingP2P(Async):
    """`async`'s transport without its overlap: the whole transfer, and the whole matmul, one after the other."""

    def _pieces(self, op: str, moved: Tensor, weights: list[Tensor]) -> list[slice]:
        return []


class SilentGroup(Group):
    """The same rank of as many ranks, but its collectives take no time and give meaningless values.

    `sequence` on this group is the floor: the same matmuls, and no communication.
    """

    def __init__(self, like: Group) -> None:
        super().__init__(None, like.device, timeout=1)
        self.rank, self.size = like.rank, like.size
        self._gathered: dict[torch.Size, Tensor] = {}

    def all_gather(self, x: Tensor, dim: int = 0) -> Tensor:
        if x.shape not in self._gathered:  # made once, so that not even a local copy is timed
            self._gathered[x.shape] = torch.cat([x.detach()] * self.size, dim)
        return self._gathered[x.shape].detach()

    def reduce_scatter(self, x: Tensor, dim: int = 0) -> Tensor:
        return x.detach().chunk(self.size, dim)[self.rank]

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        return x.detach()

    def _all_gather_uneven(self, x: Tensor, dim: int) -> list[Tensor]:
        return [x.detach()] * self.size

    def _agree(self, call: str, vote: int = 0) -> list[int]:
        return [vote] * self.size
