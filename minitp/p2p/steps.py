"""What a step can do. Each meaning is written here once, and an executor adds only how to carry it out.

A step that has operands writes the first and reads the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from ..ranks.errors import describe
from ..ranks.sums import sum_partials
from ..torch_internals import DisableAutocast


@dataclass(frozen=True, slots=True)
class Matmul:
    accumulate: bool  # then it reads `out` too

    def compute(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        out.addmm_(a, b) if self.accumulate else torch.mm(a, b, out=out)


@dataclass(frozen=True, slots=True)
class Copy:
    def compute(self, out: Tensor, source: Tensor) -> None:
        out.copy_(source)


@dataclass(frozen=True, slots=True)
class Reduce:
    scale: float

    def compute(self, out: Tensor, parts: Tensor) -> None:
        sum_partials(parts, out, self.scale)


@dataclass(frozen=True, slots=True)
class Call:
    fn: Callable[..., Tensor]

    def compute(self, out: Tensor, *inputs: Tensor) -> None:
        # The same on whichever thread it runs. Outside inference mode, a tensor that `fn` keeps is an ordinary one.
        with torch.inference_mode(False), torch.no_grad(), DisableAutocast():
            result = self.fn(*inputs)
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != (out.shape, out.dtype):
            found = describe(result) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"call cannot put the result of {name_of(self.fn)}, {found}, into {describe(out)}.")
        out.copy_(result)


@dataclass(frozen=True, slots=True)
class Pull:
    peer: int
    remote: ClassVar[int] = 1  # this operand is part of our symmetric memory, and stands for that part of the peer's
    label: ClassVar[str] = "pull from rank {}"


@dataclass(frozen=True, slots=True)
class Push:
    peer: int
    remote: ClassVar[int] = 0
    label: ClassVar[str] = "push to rank {}"


@dataclass(frozen=True, slots=True)
class Signal:
    peer: int


@dataclass(frozen=True, slots=True)
class Wait:
    peer: int
    stream: int  # which of the peer's streams sends the signal


@dataclass(frozen=True, slots=True)
class Barrier:
    pass


@dataclass(frozen=True, slots=True)
class After:
    stream: int


@dataclass(frozen=True, slots=True)
class Enqueue:
    """For GPUs only: `fn(stream, *operands)` puts a kernel or a copy on the CUDA stream."""

    fn: Callable[..., object]
    moved_bytes: int  # from peers


Computation = Matmul | Copy | Reduce | Call
Transfer = Pull | Push
Sync = Signal | Wait | Barrier | After
Op = Computation | Transfer | Sync | Enqueue


def unknown(op: Enqueue, executor: str) -> NoReturn:
    """Ends a `match` over `Op`. The type check fails if any step but a GPU's own can get this far."""
    raise TypeError(f"{executor} does not know the step {type(op).__name__}.")


def holds_its_values(x: Tensor) -> bool:
    """Whether its bytes may be copied. torch keeps some signs as a flag, and some gradients of zero in no memory."""
    return not (x.is_neg() or x.is_conj() or x._is_zerotensor())


def name_of(fn: Callable[..., object]) -> str:
    return getattr(fn, "__name__", "schedule")
