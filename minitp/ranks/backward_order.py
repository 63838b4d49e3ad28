"""Ranks that call backward on two graphs in different orders would mix gradients of equal shapes, without an error."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor

from .eager import eager

Function = TypeVar("Function", bound=torch.autograd.Function)


def numbered(function: type[Function]) -> type[Function]:
    """For an autograd function that communicates: its backward tells the others which forward call it belongs to."""
    forward, backward = function.forward, function.backward

    @functools.wraps(forward)
    def counting(ctx: Any, *args: Any) -> Any:
        group = next(getattr(arg, "group", arg) for arg in args if not isinstance(arg, Tensor))
        if hasattr(group, "control"):  # anything that has the collectives can serve as a group here
            ctx.control, ctx.number = group.control, group.control.calls
        return forward(ctx, *args)

    @functools.wraps(backward)
    def naming(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "control"):
            return backward(ctx, *grads)
        ctx.control.during = f", in the backward of call {ctx.number} (all ranks must run backward in one order)"
        try:
            return backward(ctx, *grads)
        finally:
            ctx.control.during = ""

    function.forward, function.backward = staticmethod(eager(counting)), staticmethod(eager(naming))  # type: ignore[method-assign]
    return function
