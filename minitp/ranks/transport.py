"""The part of a group that moves its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Transport(ABC):
    """By the time a collective is called here, its input is checked and detached, and the ranks have agreed on it."""

    has_nccl = False
    has_values = True
    """Or are its tensors only shapes, as the checker's are?"""
    via_host = False
    """Do a GPU's tensors travel through host memory, where no GPU profiler sees them?"""
    competes_for_cores = False
    """Do its collectives need the cores that the ranks compute on?"""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.on_gpu = device.type == "cuda"
        self.executor: Any = None  # of schedules; `p2p` makes it at first use
        self.no_p2p: str | None = None  # why there can be no executor, once that is known
        self.faulty_link: str | None = None  # that reason again, if the GPUs' link lost or spoilt the probe's data

    @abstractmethod
    def all_gather(self, x: Tensor, dim: int) -> Tensor: ...

    @abstractmethod
    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor: ...

    @abstractmethod
    def all_reduce(self, x: Tensor, op: str) -> Tensor: ...

    @abstractmethod
    def broadcast(self, x: Tensor, source: int) -> Tensor: ...

    @abstractmethod
    def shift(self, x: Tensor, by: int) -> Callable[[], Tensor]: ...

    def accepts(self, x: Tensor) -> bool:
        return x.device == self.device

    def synchronize(self) -> None:
        """Wait until the GPU, if there is one, has done all that is enqueued, and every started program has ended."""
        if self.executor is not None:
            self.executor.synchronize()
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def close_executor(self) -> None:
        """Every rank calls this."""
        if self.executor is not None:
            self.executor.close()
            self.executor = None


def join_shards(stacked: Tensor, dim: int) -> Tensor:
    """[size, ...] -> the shards side by side along `dim`."""
    return stacked.flatten(0, 1) if dim == 0 else torch.cat(stacked.unbind(), dim)


def stack_shards(x: Tensor, size: int, dim: int) -> Tensor:
    """The reverse, as a view."""
    return x.unflatten(dim, (size, x.shape[dim] // size)).movedim(dim, 0)
