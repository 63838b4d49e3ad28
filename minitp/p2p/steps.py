"""The work that a stream can hold. `Stream` checks and builds these; an executor carries them out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ranks.sums import sum_partials


@dataclass(slots=True)
class Matmul:
    out: Tensor
    a: Tensor
    b: Tensor
    accumulate: bool

    def compute(self) -> None:
        self.out.addmm_(self.a, self.b) if self.accumulate else torch.mm(self.a, self.b, out=self.out)


@dataclass(slots=True)
class Copy:
    out: Tensor
    source: Tensor

    def compute(self) -> None:
        self.out.copy_(self.source)


@dataclass(slots=True)
class Reduce:
    out: Tensor
    parts: Tensor
    scale: float

    def compute(self) -> None:
        sum_partials(self.parts, self.out, self.scale)


@dataclass(slots=True)
class Pull:
    out: Tensor
    peer: int
    like: Tensor  # the same bytes of this rank's own symmetric memory


@dataclass(slots=True)
class Signal:
    peer: int


@dataclass(slots=True)
class Wait:
    peer: int
    stream: int  # which of the peer's streams sends the signal


@dataclass(slots=True)
class Barrier:
    pass


@dataclass(slots=True)
class After:
    stream: int


Computation = Matmul | Copy | Reduce
Sync = Signal | Wait | Barrier | After
Op = Computation | Pull | Sync
