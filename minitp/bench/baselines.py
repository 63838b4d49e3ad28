"""Stages and a group that exist only to be compared with."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..ranks import Group
from ..stages.async_tp import Async
from ..stages.sequence import Sequence


class BlockingP2P(Async):
    """`async`'s transport without its overlap: the whole transfer, and the whole matmul, one after the other."""

    def _wish(self, moved: Tensor, weights: list[Tensor]) -> int:
        return 0


class Stopwatch(Sequence):
    """Adds up the time that its projections take in the forward pass."""

    _seconds = 0.0

    def lap(self) -> float:
        """The seconds since the last call of this."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def column(self, x: Tensor, weights: list[Tensor]) -> list[Tensor]:
        with self._running():
            return super().column(x, weights)

    def row(self, x: Tensor, weight: Tensor) -> Tensor:
        with self._running():
            return super().row(x, weight)

    @contextmanager
    def _running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - start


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
