"""What the executors that run on real ranks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from .chunks import Costs, choose_chunks

NOT_SYMMETRIC = "pull reads symmetric memory, from dev.symmetric in this same schedule."


class Unavailable(RuntimeError):
    """The ranks cannot share memory. All of them raise this together, with the same reason."""


class Executor(ABC):
    """What lasts from one schedule to the next, on one rank."""

    @abstractmethod
    def run(self, schedule: Callable[..., None], /, *args: object, **kwargs: object) -> None: ...

    def run_agreed(self, schedule: Callable[..., None], /, *args: object) -> None:
        """`run`, for ranks that have just agreed on the schedule and its shapes, and so need not again."""
        self.run(schedule, *args)

    def run_blocking(self, schedule: Callable[..., None], /, *args: object) -> None:
        """`run_agreed`, for a schedule that has only computations, pulls and barriers, all on `main`."""
        self.run(schedule, *args)

    @abstractmethod
    def costs(self, dtype: torch.dtype) -> Costs | None:
        """What `chunks=None` goes by, or None if no transfer can hide."""

    def choose_chunks(self, size: int, moved: Tensor, weight_elements: int) -> int:
        rows, columns = moved.shape
        return choose_chunks(self.costs(moved.dtype), size, rows, columns, weight_elements, moved.itemsize)

    @abstractmethod
    def close(self) -> None:
        """Give the workspace back. Every rank calls this."""

    def failure(self) -> str | None:
        """What went wrong after `run` had returned, if anything."""
        return None


def name_of(schedule: Callable[..., None]) -> str:
    return getattr(schedule, "__name__", "schedule")


def with_room(needed: int, unit: int) -> int:
    """A workspace's size: less than twice the need, and enough more that a growing sequence seldom regrows it."""
    step = max(unit, 2 ** needed.bit_length() // 4)
    return max(1, -(-needed // step)) * step
