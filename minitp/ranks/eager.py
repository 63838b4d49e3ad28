"""Keep torch.compile out of code that talks to other ranks. Sockets, threads and clocks cannot be traced."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_call_untraced: Any = None  # made at first use


def eager(fn: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler, which would add seconds to every rank's start."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        global _call_untraced
        if "torch._dynamo" not in sys.modules:  # so nothing is being compiled
            return fn(*args, **kwargs)
        # The compiler cannot resume inside a `try`, so it gives up on this frame for good. Without one it would
        # compile the frame again for every `fn`, and warn when it reached its limit.
        try:
            _call_untraced = _call_untraced or torch.compiler.disable(_call)
            return _call_untraced(fn, args, kwargs)
        finally:
            pass

    return call


def _call(fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    return fn(*args, **kwargs)
