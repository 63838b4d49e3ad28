"""A lesson's first cell: two ranks, and sizes that suit them."""

import inspect
import os
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..profiling._bench.timing import slowest_rank
from ..ranks import Group, Ranks, launch
from ..ranks._devices import automatic_choice, describe_hardware, half_dtype


@dataclass(frozen=True)
class Size:
    """What the lessons profile. The proportions are the same on any hardware."""

    tokens: int
    dim: int
    dtype: torch.dtype

    @property
    def hidden(self) -> int:
        return 4 * self.dim

    @property
    def activation_bytes(self) -> int:
        """Of one [tokens, dim] tensor: the unit in which lessons count traffic and memory."""
        return self.tokens * self.dim * self.dtype.itemsize

    def random(self, group: Group, *shape: int) -> Tensor:
        """Values to time with. They are small enough that float16 does not overflow."""
        return (torch.randn(shape, device=group.device) / self.dim**0.5).to(self.dtype)


def start(device: str | None = None) -> tuple[Ranks, Size]:
    """Launch two ranks, and say which: on GPUs if there are two, and otherwise on the CPU with a paced link.

    `device`, or else the environment variable MINITP_DEVICE, is "auto", "cpu" or "cuda".
    """
    device = device or os.environ.get("MINITP_DEVICE") or "auto"
    if device == "auto":
        device, _ = automatic_choice(2, torch.cuda.device_count())
    ranks = launch(2, device=device)
    size, matmuls, hardware = ranks.run(_size_up)[0]
    if device == "cpu":  # an MLP's two collectives bring one activation, and last as long as its two matmuls
        ranks.link_bandwidth = size.activation_bytes / matmuls
    kind = "CPU ranks on a paced link" if device == "cpu" else "GPU ranks"
    dtype = str(size.dtype).removeprefix("torch.")
    print(f"hardware: 2 {kind}; {hardware}. Profiles: {dtype} [{size.tokens}, {size.dim}].")
    return ranks, size


def _size_up(group: Group) -> tuple[Size, float, str]:
    size = Size(32768, 2048, half_dtype(group)) if group._on_gpu else Size(1024, 512, torch.float32)
    x, up = size.random(group, size.tokens, size.dim), size.random(group, size.dim, size.hidden // group.size)
    fastest = min(slowest_rank(group, lambda: x @ up @ up.T) for _ in range(15))  # a new process starts slowly
    return size, fastest, describe_hardware(group)


def values(group: Group, seed: int, *shape: int) -> Tensor:
    """Random float64 values to check with. The same seed gives the same values on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(group.device)


def show_source(what: Any, first: str = "", last: str = "") -> None:
    """Print a function, a class or a text: all of it, or from the line that holds `first` to the one with `last`."""
    lines = (what if isinstance(what, str) else inspect.getsource(what)).splitlines()
    try:
        begin = next(number for number, line in enumerate(lines) if first in line)
        end = next(n for n in range(begin, len(lines)) if last in lines[n]) if last else len(lines)
    except StopIteration:
        raise ValueError(f"the source has no line with {first!r} that is followed by one with {last!r}.") from None
    print(textwrap.dedent("\n".join(lines[begin : end + 1])).rstrip())
