"""What a conversion would drop is refused by name, and so is a parent that takes a shard for the whole weight."""

import gc
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_MATMULS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "embedding", "__matmul__", "__rmatmul__"}
_MATMULS |= {"multi_head_attention_forward", "tensordot", "bilinear", "baddbmm"}
_SAME_MATRIX = {"t", "transpose", "permute", "to", "type", "type_as", "float", "detach", "contiguous", "mul", "add"}
_TRUSTED = ("minitp.", "peft.", "torch.nn.modules.module", "torch.distributed.")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear, whose weight is [inputs, outputs]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def check_convertible(linear: nn.Module) -> None:
    if not is_conv1d(linear) and (not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward):
        raise TypeError(f"expected a plain nn.Linear, not a {type(linear).__name__}.")
    tensors = dict(linear.named_parameters()) | dict(linear.named_buffers())
    hooks = linear._forward_hooks, linear._forward_pre_hooks, linear._backward_hooks, linear._backward_pre_hooks
    dropped = {
        "a parametrisation": parametrize.is_parametrized(linear),
        "a pruning mask": any(name.endswith("_mask") for name in tensors),
        f"the tensors {', '.join(sorted(tensors.keys() - {'weight', 'bias'}))}": tensors.keys() - {"weight", "bias"},
        "a patched forward": "forward" in vars(linear),
        "hooks": any(hooks),
        "gradient hooks": any(x._backward_hooks or x._post_accumulate_grad_hooks for x in tensors.values()),
        "parameters that are not plain tensors": any(type(x) is not nn.Parameter for x in tensors.values()),
    }
    del tensors
    if found := [what for what, is_there in dropped.items() if is_there]:
        raise ValueError(
            f"this linear has {found[0]}, which the split layer would drop. Remove that before converting."
        )
    if tied := [name for name in linear._parameters if _is_tied(linear._parameters, name)]:
        raise ValueError(
            f"this linear's {tied[0]} is tied to another module's, and converting would untie them. Leave it whole, or "
            f"untie it yourself: linear.{tied[0]} = nn.Parameter(linear.{tied[0]}.detach().clone())."
        )


def _is_tied(parameters: dict[str, Any], name: str) -> bool:
    """A parameter does not know its modules, so we ask the garbage collector. That is slow, and seldom needed."""
    if parameters[name] is None or sys.getrefcount(parameters[name]) <= 2:  # its module's, and the argument
        return False
    holders = [each for each in gc.get_referrers(parameters[name]) if isinstance(each, dict) and each is not parameters]
    owners = (each for each in gc.get_objects() if issubclass(type(each), nn.Module)) if holders else ()
    return any(vars(owner).get("_parameters") is holder for owner in owners for holder in holders)


def is_in_a_parent(frame: FrameType | None, layer: nn.Module) -> bool:
    """Whether this is the code of another module, in the middle of a forward pass."""
    if frame is None or frame.f_globals.get("__name__", "").startswith(_TRUSTED):
        return False
    if not isinstance(reader := frame.f_locals.get("self"), nn.Module) or reader is layer:
        return False
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame is not None


class WeightShard(Tensor):
    """What a parent gets for `layer.weight`. It may look at it, but not multiply by it.

    torch's own fast paths, such as its encoder layer's, leave a tensor subclass alone, and call the layer instead.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _MATMULS:
            raise ValueError(
                f"a module passes a split layer's .weight to {name} itself, but that is only this rank's shard. Call "
                "the layer, or leave it unsplit. If you mean the shard, take layer.get_parameter('weight')."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        is_same = name in _SAME_MATRIX or getattr(getattr(func, "__self__", None), "__name__", "") in (
            "T",
            "mT",
            "data",
        )
        return (
            result.as_subclass(cls) if is_same and isinstance(result, Tensor) and isinstance(args[0], cls) else result
        )
