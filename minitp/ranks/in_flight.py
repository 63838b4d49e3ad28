"""A transfer that has been started reads its input later. If that has changed by then, its result is not to be had."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from .. import torch_internals

T = TypeVar("T")


def watching(inputs: list[list[Tensor]], call: str, start: Callable[[], Callable[[], T]]) -> Callable[[], T]:
    """`start` returns what waits. This adds a check of `inputs` to that. Each list has views of one storage."""
    checks = [_watch(views) for views in inputs if not views[0].is_meta]
    wait = start()

    def checked() -> T:
        result = wait()
        if any(has_changed() for has_changed in checks):
            raise RuntimeError(
                f"an input of {call} was changed in place while it was in flight, so the result may hold the old "
                "values or the new ones. Wait first, or pass a clone."
            )
        return result

    return checked


def _watch(views: list[Tensor]) -> Callable[[], bool]:
    """torch counts the changes of all views together, and none in inference mode. Then only the values can tell."""
    views = [*{(x.storage_offset(), x.shape, x.stride()): x for x in views}.values()]
    is_counted = not any(x.is_inference() for x in views)
    versions = [*map(torch_internals.version, views)] if is_counted else None
    is_all = sum(x.nbytes for x in views) >= views[0].untyped_storage().nbytes()
    before = None if is_counted and is_all else [x.detach().clone() for x in views]

    def has_changed() -> bool:
        if is_counted and versions == [*map(torch_internals.version, views)]:
            return False
        return before is None or not all(map(partial(torch.allclose, rtol=0, atol=0, equal_nan=True), views, before))

    return has_changed
