"""Which rank holds which part of a tensor."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from ..ranks import Group

Runs = tuple[range, ...]  # indices along one dimension, in rising order


@dataclass(frozen=True)
class Sharding:
    """A rank of a fused layer holds a run of each part. Neighbours that share a KV head hold the same indices."""

    group: Group
    shape: tuple[int, ...]  # of the whole tensor
    dim: int
    held: tuple[Runs, ...]  # by each rank
    is_by_hand: bool = field(default=False, compare=False)  # declared by the user, and not by one of our layers

    def __deepcopy__(self, memo: object) -> "Sharding":
        return self

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return with_entry(self.shape, self.dim, sum(map(len, self.held[self.group.rank])))

    @cached_property
    def owned(self) -> tuple[Runs, ...]:
        """What each rank holds and no earlier rank does. These count every index exactly once."""
        later = [
            tuple(range(max([run.start, *(each.stop for each in _within(left, run))]), run.stop) for run in right)
            for left, right in pairwise(self.held)
        ]
        return self.held[0], *later

    @cached_property
    def shared(self) -> list[int]:
        """The indices that several ranks hold."""
        overlaps = (each for left, right in pairwise(self.held) for run in right for each in _within(left, run))
        return sorted({index for overlap in overlaps for index in overlap})

    def take(self, whole: Tensor) -> Tensor:
        """This rank's part. It may be a view."""
        pieces = [whole.narrow(self.dim, run.start, len(run)) for run in self.held[self.group.rank] or [range(0)]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)

    def own(self, local: Tensor) -> Tensor:
        """`local` without the indices that an earlier rank holds too. Those are always its first ones."""
        length = sum(map(len, self.owned[self.group.rank]))
        return local.narrow(self.dim, local.shape[self.dim] - length, length)

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor, as a new one. Every rank calls it."""
        placed: list[tuple[range, Tensor]] = []
        for runs, received in zip(self.owned, self.exchange(self.own(local)), strict=True):
            if runs:
                placed += zip(runs, received.split([*map(len, runs)], self.dim), strict=True)
        placed.sort(key=lambda pair: pair[0].start)
        return torch.cat([piece for _, piece in placed] or [local], self.dim)

    def exchange(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`. Their lengths along `dim` may differ, and they may be on the CPU beside a GPU."""
        if self.group.size == 1 or (x.is_meta and self.group.transport.has_values):
            return [x] if self.group.size == 1 else [x.new_empty(self._shape_of(runs, x)) for runs in self.owned]
        return [piece.to(x.device) for piece in self.group.all_gather_uneven(x.to(self.group.device), self.dim)]

    def _shape_of(self, runs: Runs, like: Tensor) -> tuple[int, ...]:
        return with_entry(like.shape, self.dim, sum(map(len, runs)))

    def narrow(self, local: Tensor, kept: range) -> tuple[Tensor, "Sharding"]:
        """For `whole[kept]` along `dim`: a view of what this rank holds of it, and its sharding."""
        held = [_within(runs, kept) for runs in self.held]
        before = sum(map(len, _within(self.held[self.group.rank], range(kept.start))))
        moved = tuple(tuple(range(run.start - kept.start, run.stop - kept.start) for run in runs) for runs in held)
        sharding = replace(self, shape=with_entry(self.shape, self.dim, len(kept)), held=moved)
        return local.narrow(self.dim, before, sharding.local_shape[self.dim]), sharding

    def shared_rows(self, grad: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """This rank's gradient at every index that any ranks share, and what puts the sum of those back into `grad`."""
        grad, (span, *_) = grad.movedim(self.dim, 0), self.held[self.group.rank] or [range(0)]
        first, last = bisect_left(self.shared, span.start), bisect_left(self.shared, span.stop)  # ours, of them all
        # They are our first head, our last, or both. Slices pick them; a list would have to be sent to the GPU.
        leading = sum(index - span.start == place for place, index in enumerate(self.shared[first:last]))
        trailing_from = len(grad) - (last - first - leading)
        partial = grad.new_zeros(len(self.shared), *grad.shape[1:])
        partial[first:last] = torch.cat([grad[:leading], grad[trailing_from:]])
        return partial, lambda summed: torch.cat(
            [summed[first : first + leading], grad[leading:trailing_from], summed[first + leading : last]]
        ).movedim(0, self.dim)


def with_entry(numbers: Sequence[int], dim: int, number: int) -> tuple[int, ...]:
    return (*numbers[:dim], number, *numbers[dim + 1 :])


def _within(runs: Runs, window: range) -> Runs:
    return tuple(filter(None, (range(max(run.start, window.start), min(run.stop, window.stop)) for run in runs)))
