"""The transport over symmetric memory, for the few transfers of a model that belong to no projection."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ranks import Group
from ..ranks.transport import Transport, join_shards, stack_shards
from . import schedules
from .runtime import executor


class SymmetricMemory(Transport):
    """What no schedule does is left to the group's own transport."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size, group.device)
        self._group = group

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        executor(self._group).replay(schedules.all_gather, gathered, x)
        return join_shards(gathered, dim)

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        parts = stack_shards(x, self.size, dim)
        out = parts.new_empty(parts.shape[1:])
        executor(self._group).replay(schedules.reduce_scatter, out, parts)
        return out

    def all_reduce(self, x: Tensor, op: str) -> Tensor:
        if op != "sum":
            return self._group.transport.all_reduce(x, op)
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        executor(self._group).replay(schedules.all_reduce, out, x)
        return out

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        return self._group.transport.broadcast(x, source)

    def shift(self, x: Tensor, by: int) -> Callable[[], Tensor]:
        return self._group.transport.shift(x, by)


def over_symmetric_memory(group: Group) -> Group:
    """The same ranks, with the same checks and counts. Only the bytes go another way."""
    return Group.from_parts(SymmetricMemory(group), group.control, group.monitor)
