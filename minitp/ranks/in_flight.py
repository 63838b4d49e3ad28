"""A transfer that has been started reads its input later. If that has changed by then, its result is not to be had."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from .. import torch_internals

T = TypeVar("T")


class Watch:
    """Made before the transfer starts. Each list of `inputs` has views of one storage."""

    def __init__(self, inputs: list[list[Tensor]], call: str) -> None:
        self._checks, self._call = [_watch(views) for views in inputs if not views[0].is_meta], call

    def after(self, wait: Callable[[], T]) -> Callable[[], T]:
        """`wait`, and then the check."""
        return partial(self._checked, wait) if self._checks else wait

    def _checked(self, wait: Callable[[], T]) -> T:
        result = wait()
        if any(has_changed() for has_changed in self._checks):
            raise RuntimeError(
                f"an input of {self._call} was changed in place while it was in flight, so the result may hold the old "
                "values or the new ones. Wait first, or pass a clone."
            )
        return result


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
