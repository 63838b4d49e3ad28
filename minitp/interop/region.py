"""The part of a user's model in which each rank holds only a slice of the tokens: the way in, and the way out."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..model import randomness
from ..model.replicated import declare_replicated, own_parameters, sum_over_tokens
from ..ranks import Group
from ..ranks.eager import eager
from ..ranks.errors import describe
from ..stages.autograd import first_order
from . import hugging_face
from .agreement import check_replicated, check_same_values
from .from_linear import ColumnLinear, _FromLinear

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_WHOLE_SAMPLE_DROPS = ("DropPath", "StochasticDepth", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout")


def split_sequence(*modules: nn.Module, dim: int = -2) -> None:
    """Run `modules`, which the model calls one after another, on this rank's slice of the tokens. Every rank calls it.

    The first one's first argument is cut along `dim`, and the last one's result is made whole again. The gradients of
    their own parameters, such as norms, are summed over the ranks. Call it after putting in the column and row layers.
    Under any stage, it checks that the ranks have the same parameters, and lets dropout differ where their data does.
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
    stage, group = layers[0].stage, layers[0].stage.group
    check_same_values(own_parameters(region).values(), group, f"split_sequence(dim={dim})")
    if not stage.splits_tokens:
        for layer in layers:
            layer._forks = stage.splits_features
        for module in modules:
            module.register_forward_pre_hook(_declare)
            module.register_forward_hook(partial(_join, group), always_call=True)
        return

    for layer in layers:
        layer._token_dim = dim
    for module in filter(hugging_face.is_stock_attention, region.modules()):
        children = [getattr(child, "base_layer", child) for child in module.children()]
        if any(isinstance(child, ColumnLinear) for child in children):
            module.register_forward_pre_hook(partial(hugging_face.show_whole_length, group.size, dim), with_kwargs=True)
    group = stage.group_for_collectives
    for number, module in enumerate(modules):
        module.register_forward_pre_hook(partial(_prepare, group, f"{type(module).__name__} {number}"))
        module.register_forward_hook(partial(_join, group), always_call=True)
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
    check_replicated(x, group, f"the input of {type(module).__name__}")
    return _KeepOurTokens.apply(x, group, dim), *args[1:]


@eager
def _leave(group: Group, dim: int, module: nn.Module, args: tuple[Any, ...], y: Any) -> Tensor:
    return _JoinTokens.apply(_activation(y, dim, f"the result of {type(module).__name__}"), group, dim)


@eager
def _prepare(group: Group, label: str, module: nn.Module, args: tuple[Any, ...]) -> None:
    sum_over_tokens(module, group, label)
    for name, inner in module.named_modules(prefix=type(module).__name__):
        rate = getattr(inner, "p", getattr(inner, "drop_prob", 1))
        if inner.training and type(inner).__name__.endswith(_WHOLE_SAMPLE_DROPS) and rate:
            raise ValueError(
                f"{name} would drop a sample or a channel in some ranks' tokens only. Use stage='megatron'."
            )
        if inner.training and isinstance(inner, _BATCH_NORMS):
            raise ValueError(f"{name} would take its statistics from one rank's tokens only. Use stage='megatron'.")
    randomness.fork(group)


@eager
def _declare(module: nn.Module, args: tuple[Any, ...]) -> None:
    declare_replicated(own_parameters(module).values())


@eager
def _join(group: Group, module: nn.Module, args: tuple[Any, ...], y: Any) -> None:
    randomness.join(group)


def _activation(x: Any, dim: int, what: str) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point() or dim not in range(-x.dim(), x.dim() - 1):
        raise ValueError(
            f"{what} must be floating-point, with tokens along dim {dim} and features last, but is "
            f"{describe(x) if isinstance(x, Tensor) else type(x).__name__}. split_sequence is for the modules that "
            "come after the embedding."
        )
    return x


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
        check_replicated(grad, ctx.group, "the gradient that comes back from the loss")
        return grad.tensor_split(ctx.group.size, ctx.dim)[ctx.group.rank], None, None
