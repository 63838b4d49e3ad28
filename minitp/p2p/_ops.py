"""The work that a stream can hold. `Stream` checks and builds these; an executor carries them out."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Matmul:
    out: Tensor
    a: Tensor
    b: Tensor
    accumulate: bool


@dataclass(slots=True)
class Copy:
    out: Tensor
    source: Tensor


@dataclass(slots=True)
class Reduce:
    out: Tensor
    parts: Tensor
    scale: float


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


Op = Matmul | Copy | Reduce | Pull | Signal | Wait | Barrier | After
