"""What a conversion would drop, or untie, is refused by name."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_internals

_converted = WeakIdKeyDictionary()  # for each parameter, the linear that it was converted with


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear, whose weight is [inputs, outputs]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def check_convertible(linear: nn.Module) -> None:
    if not is_conv1d(linear) and (not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward):
        raise TypeError(f"expected a plain nn.Linear, not a {type(linear).__name__}.")
    tensors = dict(linear.named_parameters()) | dict(linear.named_buffers())
    hooks = [hook for x in tensors.values() for hook in torch_internals.gradient_hooks(x)]
    dropped = {
        "a parametrisation": parametrize.is_parametrized(linear),
        "a pruning mask": any(name.endswith("_mask") for name in tensors),
        f"the tensors {', '.join(sorted(tensors.keys() - {'weight', 'bias'}))}": tensors.keys() - {"weight", "bias"},
        "a patched forward": "forward" in vars(linear),
        "hooks": torch_internals.has_hooks(linear),
        "gradient hooks": any(not isinstance(hook, _RefuseTie) for hook in hooks),
        "parameters that are not plain tensors": any(type(x) is not nn.Parameter for x in tensors.values()),
    }
    if found := [what for what, is_there in dropped.items() if is_there]:
        raise ValueError(
            f"this linear has {found[0]}, which the split layer would drop. Remove that before converting."
        )
    for name, parameter in tensors.items():
        if _converted.setdefault(parameter, weakref.ref(linear))() is not linear:
            raise ValueError(_tied(name))


def _tied(name: str) -> str:
    return (
        f"a converted linear's {name} is tied to another module's, and converting unties them. Leave it whole, or "
        f"untie it first: linear.{name} = nn.Parameter(linear.{name}.detach().clone()). A tie made after converting "
        "holds, and keeps that parameter whole on every rank."
    )


def refuse_ties(originals: dict[str, Any], y: Tensor) -> None:
    """A parameter does not know its modules. But if it is tied, one backward pass reaches both it and its copy.

    `originals` has weak references to the parameters that a layer has copied, and `y` is that layer's first result.
    """
    for name, reference in originals.items():
        if (original := reference()) is not None and original.requires_grad:
            hook = _RefuseTie(name, y.grad_fn)
            hook.handle = original.register_hook(hook)


@dataclass
class _RefuseTie:
    name: str
    node: Any
    handle: Any = None

    def __call__(self, grad: Tensor) -> None:
        if torch_internals.will_backward_reach(self.node):
            raise ValueError(_tied(self.name))
        self.handle.remove()
