"""The first backward pass refuses a loss that differs between the ranks, whose gradients would belong to no loss."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..ranks import Group
from ..ranks.eager import eager
from .agreement import FROM_THE_LOSS, check_replicated, unobserved


class FirstBackward:
    """It shows in the gradient of a replicated result. A term that bypasses the result shows in a parameter's."""

    def __init__(self) -> None:
        self.is_checked, self._handles = False, dict[str, Any]()

    def __deepcopy__(self, memo: object) -> "FirstBackward":
        return FirstBackward()

    @eager
    def watch(self, y: Tensor, group: Group, parameters: Iterable[tuple[str, Tensor]] = ()) -> Tensor:
        if y.requires_grad and not self.is_checked:
            y.register_hook(eager(partial(self._check, group, None)))
            for name, parameter in parameters:
                if type(parameter) is nn.Parameter and parameter.requires_grad and name not in self._handles:
                    self._handles[name] = parameter.register_hook(eager(partial(self._check, group, name)))
        return y

    def _check(self, group: Group, name: str | None, grad: Tensor | None) -> None:
        if name is not None:
            self._handles.pop(name).remove()
        if type(grad) is Tensor and not grad.is_sparse:
            with unobserved(group):
                check_replicated(grad, group, FROM_THE_LOSS if name is None else f"{FROM_THE_LOSS} to {name}")
            self.is_checked = self.is_checked or name is None
