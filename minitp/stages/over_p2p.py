"""A group's collectives on the P2P layer, for the few transfers of a model that belong to no projection."""

import torch
from torch import Tensor

from ..p2p import schedules
from ..p2p.runtime import executor
from ..ranks import Group


class OverP2P(Group):
    """The same group, with the same checks and books. Only the bytes go another way."""

    def __init__(self, group: Group) -> None:
        self.__dict__ = group.__dict__

    def _gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        executor(self).run_blocking(schedules.all_gather, gathered, x)
        return gathered

    def _scatter(self, parts: Tensor) -> Tensor:
        out = parts.new_empty(parts.shape[1:])
        executor(self).run_blocking(schedules.reduce_scatter, out, parts)
        return out

    def _reduce(self, x: Tensor, op: str) -> Tensor:
        if op != "sum":
            return super()._reduce(x, op)
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        executor(self).run_blocking(schedules.all_reduce, out, x)
        return out
