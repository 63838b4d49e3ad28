"""What goes wrong between ranks, and how it is put into words."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch
from torch import Tensor


class RankError(RuntimeError):
    """A rank raised, died, kept the others waiting too long, or disagreed with them about what to do next."""


class PeerLost(RankError):
    """Another rank failed first. Its error is the one to read."""


class TimedOut(RankError):
    """Another rank never came."""


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def by_text(texts: Mapping[int, str]) -> list[tuple[str, str]]:
    """(who, text) for each distinct text, so that eight ranks with one thing to say say it once."""
    return [
        (name_ranks(sorted(rank for rank in texts if texts[rank] == text)), text)
        for text in dict.fromkeys(texts.values())
    ]


def timed_out(peers: Iterable[int], what: str, timeout: float) -> RankError:
    return TimedOut(
        f"{name_ranks(peers)} did not reach {what} within {timeout:g} s. Every rank must make the same collective "
        "calls in the same order. If it is only slow, pass a larger `timeout`."
    )


def describe(tensor: Tensor, shape: Iterable[int] | None = None) -> str:
    """For example `float32[4, 8]`. `shape` is shown in place of its own."""
    return described(tensor.dtype, tuple(tensor.shape if shape is None else shape))


@lru_cache(maxsize=1024)
def described(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
