"""A group whose collectives and schedules go to the tape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...p2p.chunks import Costs
from ...p2p.streams import Device
from ...ranks import Group
from ...ranks.errors import describe
from ...ranks.group import _REDUCTIONS, _from_front
from .device import RecordingExecutor
from .log import Tape
from .steps import LINK, MAIN


class RecordingGroup(Group):
    """Its collectives are single steps on `main`, as NCCL's are. `barrier` is between hosts, and orders no stream."""

    def __init__(self, tape: Tape, size: int, costs: Callable[[torch.dtype], Costs | None]) -> None:
        super().__init__(None, torch.device("meta"), timeout=1)
        self.rank, self.size, self._tape = tape.rank, size, tape
        self._executor = RecordingExecutor(self, tape, costs)

    def all_gather(self, x: Tensor, dim: int = 0) -> Tensor:
        x = torch.atleast_1d(self._checked(x))
        shape = list(x.shape)
        shape[_from_front(dim, x)] *= self.size
        return self._collective("all_gather", f"dim={dim % x.dim()}", x, shape, (self.size - 1) * x.nbytes)

    def reduce_scatter(self, x: Tensor, dim: int = 0) -> Tensor:
        self._check_scatterable(self._checked(x), dim)
        shape = list(x.shape)
        shape[dim] //= self.size
        nbytes = (self.size - 1) * x.nbytes // self.size
        return self._collective("reduce_scatter", f"dim={dim % x.dim()}", x, shape, nbytes)

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        if op not in _REDUCTIONS:
            return super().all_reduce(x, op)  # which refuses it
        nbytes = 2 * (self.size - 1) * self._checked(x).nbytes // self.size
        return self._collective("all_reduce", f"op={op}", x, x.shape, nbytes)

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        if source not in range(self.size):
            return super().broadcast(x, source)  # which refuses it
        nbytes = self._checked(x).nbytes * (self.rank != source)
        return self._collective("broadcast", f"source={source}", x, x.shape, nbytes, source)

    def shift(self, x: Tensor, by: int = 1) -> Callable[[], Tensor]:
        x, tape = self._checked(x).contiguous(), self._tape
        self._agree(f"shift({describe(x)}, by={by % self.size})")
        if by % self.size == 0:
            return x.clone().detach
        received, source = torch.empty_like(x), (self.rank - by) % self.size
        tape.add(LINK, "after", "after `main`", other=tape.last[MAIN])
        tape.add(LINK, "arrive", "shift")
        moved = tape.add(LINK, "shift", "shift", peer=source, **tape.work([x], [received]) | {"nbytes": x.nbytes})
        self._ledger.count("shift", x.nbytes)

        def wait() -> Tensor:
            tape.add(MAIN, "after", "after `link`", other=moved.position)
            return received

        return wait

    def _all_gather_uneven(self, x: Tensor, dim: int) -> list[Tensor]:
        lengths = self._agree("all_gather", vote=self._checked(x).shape[dim])
        shape = list(x.shape)
        shape[dim] = max(lengths)
        nbytes = (self.size - 1) * math.prod(shape) * x.itemsize
        stacked = self._collective("all_gather", None, x, [self.size, *shape], nbytes)
        return [piece.narrow(dim, 0, length) for piece, length in zip(stacked, lengths, strict=True)]

    def _collective(
        self, op: str, options: str | None, x: Tensor, shape: Sequence[int], nbytes: int, source: int = -1
    ) -> Tensor:
        if options is not None:
            self._agree(f"{op}({describe(x)}, {options})")
        out, tape = torch.empty(shape, dtype=x.dtype, device="meta"), self._tape
        reads = [] if op == "broadcast" and nbytes else [x]
        tape.add(MAIN, "arrive", op)
        tape.add(
            MAIN,
            "collective",
            op,
            peer=source if x.numel() else self.rank,
            **tape.work(reads, [out]) | {"nbytes": nbytes},
        )
        self._ledger.count(op, nbytes)
        return out

    def _check_tensor(self, x: Tensor) -> None:
        if not isinstance(x, Tensor):  # on any device: only its shape matters
            super()._check_tensor(x)

    def __getattr__(self, name: str) -> Any:
        if (hasattr(Device, name) and not name.startswith("_")) or name in ("main", "copier"):
            raise TypeError(
                "expected a function of the group, as for ranks.run, but this is a schedule. Call it inside one: "
                "lambda group: p2p.run(group, schedule, ...)."
            )
        raise AttributeError(f"a Group has no attribute {name!r}.")
