"""The part of a user's model in which each rank holds only a slice of the tokens: the way in, and the way out."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..ranks import Group
from ..ranks.eager import eager
from ..ranks.errors import describe
from ..stages.autograd import first_order
from .from_linear import _check_same_values, _FromLinear
from .layers import SplitLayer

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def split_sequence(*modules: nn.Module, dim: int = -2) -> None:
    """Run `modules`, which the model calls one after another, on this rank's slice of the tokens. Every rank calls it.

    The first one's first argument is cut along `dim`, and the last one's result is made whole again. The gradients of
    their own parameters, such as norms, are summed over the ranks. Call it after putting in the column and row layers.
    Under a stage that does not split the sequence, it only checks that the ranks have the same parameters.
    """
    for module in modules:
        if not isinstance(module, nn.Module) or type(module).forward is nn.Module.forward:
            raise TypeError(
                f"expected modules that the model calls, not a {type(module).__name__}. "
                "Unpack a list, as in split_sequence(*model.blocks)."
            )
    if len(set(modules)) < len(modules):
        raise ValueError("a module is listed twice. Pass the module that calls it instead.")
    if not isinstance(dim, int) or dim == -1:
        raise ValueError(f"dim={dim!r} must be the dimension of the tokens. The last one holds the features.")
    region = nn.ModuleList(modules)
    layers = [layer for layer in region.modules() if isinstance(layer, _FromLinear)]
    if not layers:
        raise ValueError("these modules hold no minitp.ColumnLinear or RowLinear. Put those in first.")
    if any(layer._token_dim is not None for layer in layers):
        raise ValueError("split_sequence has already been called on some of these layers.")
    if len({(layer.stage.group, layer.stage.splits_tokens) for layer in layers}) > 1:
        raise ValueError("these layers must have one group, and stages that all split the sequence or all do not.")
    group = layers[0].stage.group
    _check_same_values(_own_parameters(region), group, f"split_sequence(dim={dim})")
    if not layers[0].stage.splits_tokens:
        return

    for layer in layers:
        layer._token_dim = dim
    group = layers[0].stage.group_for_collectives
    for module in modules:
        module.register_forward_pre_hook(partial(_prepare, group))
    modules[0].register_forward_pre_hook(partial(_enter, group, dim))
    modules[-1].register_forward_hook(partial(_leave, group, dim))


@eager
def _enter(group: Group, dim: int, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    x = _activation(args[0] if args else None, dim, f"the first positional argument of {type(module).__name__}")
    if x.shape[dim] % group.size:
        raise ValueError(
            f"cannot split {x.shape[dim]} tokens (dim {dim} of {describe(x)}) evenly over {group.size} ranks: pad them "
            f"to {x.shape[dim] + -x.shape[dim] % group.size}, or use stage='megatron'."
        )
    return _KeepOurTokens.apply(x, group, dim), *args[1:]


@eager
def _leave(group: Group, dim: int, module: nn.Module, args: tuple[Any, ...], y: Any) -> Tensor:
    return _JoinTokens.apply(_activation(y, dim, f"the result of {type(module).__name__}"), group, dim)


@eager
def _prepare(group: Group, module: nn.Module, args: tuple[Any, ...]) -> None:
    """Before every call, because a parameter may have been unfrozen or copied since, and a copy has no hooks."""
    for parameter in _own_parameters(module):
        if parameter.requires_grad and _SumGradient(group) not in (parameter._backward_hooks or {}).values():
            parameter.register_hook(_SumGradient(group))
    for name, inner in module.named_modules(prefix=type(module).__name__):
        if inner.training and isinstance(inner, _DROPOUTS) and inner.p > 0:
            raise ValueError(f"{name} would drop the same places in every rank's slice of the tokens. Set its p to 0.")
        if inner.training and isinstance(inner, _BATCH_NORMS):
            raise ValueError(f"{name} would take its statistics from one rank's tokens only. Use stage='megatron'.")


def _own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Those that are the user's, and whole on every rank. minitp's layers complete their gradients themselves."""
    theirs = [inner for inner in module.modules() if not isinstance(inner, SplitLayer)]
    return [parameter for inner in theirs for parameter in inner.parameters(recurse=False)]


def _activation(x: Any, dim: int, what: str) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point() or dim not in range(-x.dim(), x.dim() - 1):
        raise ValueError(
            f"{what} must be floating-point, with tokens along dim {dim} and features last, but is "
            f"{describe(x) if isinstance(x, Tensor) else type(x).__name__}. split_sequence is for the modules that "
            "come after the embedding."
        )
    return x


@dataclass(frozen=True)
class _SumGradient:
    """A hook. It gets each new gradient before that is added to `.grad`, so an accumulated one is not summed twice."""

    group: Group

    @first_order
    def __call__(self, grad: Tensor) -> Tensor:
        return self.group.all_reduce(grad)  # partial -> whole


class _KeepOurTokens(torch.autograd.Function):
    """Forward: every rank has all tokens, and keeps its own. Backward: each has some tokens' gradient, so gather."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return x.tensor_split(group.size, dim)[group.rank].clone(memory_format=torch.contiguous_format)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.all_gather(grad, ctx.dim), None, None


class _JoinTokens(torch.autograd.Function):
    """Forward: all-gather. Backward: all ranks go on alike, so keep our own. `GatherTokens` would add them up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return group.all_gather(x, dim).detach()  # not a view, which the caller could not change in place

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.tensor_split(ctx.group.size, ctx.dim)[ctx.group.rank], None, None
