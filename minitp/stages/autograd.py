"""What the stages' autograd functions need beyond their mathematics."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ranks.eager import eager

T = TypeVar("T")


def first_order(backward: Callable[..., T]) -> Callable[..., T]:
    """For a backward that has no backward of its own. torch's `once_differentiable` can let that pass in silence."""

    @functools.wraps(backward)
    def checked(*args: Any) -> T:
        if torch.is_grad_enabled():
            raise RuntimeError("minitp's collectives can be differentiated only once: drop create_graph=True.")
        return backward(*args)

    return eager(checked)


def autocast(x: Tensor) -> Tensor:
    """`x` as a matmul would take it under torch.autocast, which does not reach a matmul that is given its output."""
    dtype = autocast_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)


def autocast_dtype(x: Tensor) -> torch.dtype:
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return x.dtype
    if x.is_meta:
        raise RuntimeError("autocast does not reach recorded tensors: give them the dtype that you want instead.")
    is_cast = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
