"""Stage 5. Ranks read each other's memory, a small piece at a time, on a stream that needs no compute units.

After PyTorch's async tensor parallelism (2024). The schedules themselves are in `minitp.p2p.schedules`.
"""

from collections.abc import Callable
from functools import lru_cache
from numbers import Integral

import torch
from torch import Tensor

from ..p2p import schedules, split
from ..p2p.chunks import halving
from ..p2p.executor import Executor
from ..p2p.runtime import executor
from ..p2p.transport import over_symmetric_memory
from ..ranks import Group
from ..ranks.errors import described
from ..ranks.sums import is_half
from ..torch_internals import count_dispatch_modes, is_checkpointing_selectively
from . import operators
from .fused import Arrival, FusedStage, Product, TokenSum, multiply_all, sum_of_products, sum_over_tokens

__all__ = ["Async"]


class Async(FusedStage):
    """`chunks` is the number of equal pieces per peer. None chooses for each op, and does not cut where that loses."""

    def __init__(self, group: Group, chunks: int | None = None) -> None:
        check_chunks(chunks)
        super().__init__(group)
        self.chunks: int | None = None if chunks is None else int(chunks)
        self._caller = ""  # how the user wrote the op, for the error if the ranks disagree

    @property
    def group_for_collectives(self) -> Group:
        # On a GPU, NCCL does a small collective in one kernel. On a CPU, gloo's threads would have to wait for a core.
        return over_symmetric_memory(self.group) if self.group.transport.competes_for_cores else self.group

    def column(self, x: Tensor, weights: list[Tensor]) -> list[Tensor]:
        if self._has_to_be_an_operator():
            return operators.column(x, weights, self.group, self.chunks)
        return super().column(x, weights)

    def row(self, x: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
        if self._has_to_be_an_operator():
            return operators.row(x, weight, self.group, self.chunks, scale)
        return super().row(x, weight, scale)

    def _has_to_be_an_operator(self) -> bool:
        """A selective checkpoint can save only what passes through torch's dispatcher."""
        if torch.compiler.is_compiling() or not count_dispatch_modes():
            return False
        return type(self) is Async and self.group.transport.has_values and is_checkpointing_selectively()

    def gather_and_multiply(self, shard: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return self._gather(shard, weights, [])

    def multiply_and_scatter(
        self, xs: list[Tensor], weights: list[Tensor], scale: float, meanwhile: list[Product]
    ) -> Tensor:
        p2p = self.group.transport.executor or executor(self.group)
        out = xs[0].new_empty(xs[0].shape[1], weights[0].shape[1])
        if pieces := self._pieces(p2p, "scatter", out, weights):
            # Smallest first: nothing can travel until the first piece has been multiplied.
            p2p.replay(schedules.multiply_and_scatter, out, xs, weights, pieces[::-1], scale, meanwhile)
        else:
            p2p.replay(schedules.reduce_scatter, out, sum_of_products(xs, weights), scale)
            multiply_all(meanwhile)
        return out

    def start_gather(self, shard: Tensor) -> Arrival:
        gathered = shard.new_empty(self.group.size * len(shard), *shard.shape[1:])
        return self._start(gathered, schedules.push_all_gather, gathered.view(self.group.size, *shard.shape), shard)

    def start_scatter(self, partial: Tensor) -> Arrival:
        by_owner = partial.contiguous().unflatten(0, (self.group.size, -1))
        out = partial.new_empty(by_owner.shape[1:])
        return self._start(out, schedules.push_reduce_scatter, out, by_owner)

    def _start(self, result: Tensor, schedule: Callable[..., None], out: Tensor, x: Tensor) -> Arrival:
        call = f"a microbatch's {schedule.__name__} of {described(x.dtype, x.shape)}"
        pending = executor(self.group).start_replay(call, schedule, out, x.detach())

        def arrival() -> Tensor:
            pending.wait()
            return result

        return arrival

    def gather_with_sums(
        self, shard: Tensor, weights: list[Tensor], sums: list[TokenSum]
    ) -> tuple[Tensor, list[Tensor]]:
        has_own_gather = type(self).gather_and_multiply is not Async.gather_and_multiply  # a subclass may
        if has_own_gather or is_half(shard):  # in 16 bits, a sum that grew piece by piece would be rounded every time
            return super().gather_with_sums(shard, weights, sums)
        return self._gather(shard, weights, sums)

    def _gather(self, shard: Tensor, weights: list[Tensor], sums: list[TokenSum]) -> tuple[Tensor, list[Tensor]]:
        p2p = self.group.transport.executor or executor(self.group)
        gathered = shard.new_empty(self.group.size, *shard.shape)
        ys = [shard.new_empty(self.group.size, shard.shape[0], weight.shape[1]) for weight in weights]
        if pieces := self._pieces(p2p, "gather", shard, weights + [total for total, _ in sums]):
            p2p.replay(schedules.gather_and_multiply, ys, gathered, shard, weights, pieces, sums)
        else:
            p2p.replay(schedules.all_gather, gathered, shard)
            for y, weight in zip(ys, weights, strict=True):
                torch.matmul(gathered, weight, out=y)
            sum_over_tokens(sums, gathered)
        return gathered, ys

    def _pieces(self, p2p: Executor, op: str, moved: Tensor, weights: list[Tensor]) -> list[slice]:
        """How to cut the rows that each peer sends us, a matrix like `moved`. No pieces means not to overlap."""
        call = f"{self._caller}an async {op} of {described(moved.dtype, moved.shape)} with chunks={self.chunks}"
        width = sum([weight.numel() for weight in weights])
        chunks = p2p.agree(call, p2p.choose_chunks(moved, width) if self.chunks is None else self.chunks, width)
        return _cut(moved.shape[0], chunks, is_equal=bool(self.chunks))


def check_chunks(chunks: int | None) -> None:
    if chunks is not None and (isinstance(chunks, bool) or not isinstance(chunks, Integral) or chunks < 1):
        raise ValueError(f"chunks must be a whole number from 1 up, or None to choose, not {chunks!r}.")


@lru_cache(maxsize=256)
def _cut(rows: int, chunks: int, is_equal: bool) -> list[slice]:
    return split(rows, chunks) if is_equal else halving(rows, chunks)
