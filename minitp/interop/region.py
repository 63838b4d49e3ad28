"""The part of a user's model in which each rank holds only a slice of the tokens: the way in, and the way out."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..model import lora, randomness
from ..model.agreement import FROM_THE_LOSS, check_replicated, check_same_values
from ..model.first_backward import FirstBackward
from ..model.layers import SplitLayer
from ..model.replicated import nodes_of, sum_over_tokens
from ..ranks import Group
from ..ranks.backward_order import numbered
from ..ranks.eager import eager
from ..ranks.errors import describe
from ..stages import Stage
from ..stages.autograd import first_order
from . import hugging_face
from .first_step import FirstStep
from .from_linear import ColumnLinear, RowLinear, _FromLinear
from .rehearsal import Ours

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_WHOLE_SAMPLE_DROPS = ("DropPath", "StochasticDepth", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout")


def split_sequence(*modules: nn.Module, dim: int = -2, check: bool = True) -> None:
    """Run `modules`, which the model calls one after another, on this rank's slice of the tokens. Every rank calls it.

    The first one's first argument is cut along `dim`, and the last one's result is made whole again. The gradients of
    their own parameters, such as norms, are summed over the ranks. Call it after putting in the column and row layers.
    Under any stage, it checks that the ranks have the same parameters, and lets dropout differ where their data does.
    Unless `check` is False, each module's first call is compared with the unsharded computation.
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
    if any(layer._is_in_region for layer in layers):
        raise ValueError("split_sequence has already been called on some of these layers.")
    if len({(layer.stage.group, layer.stage.splits_tokens) for layer in layers}) > 1:
        raise ValueError("these layers must have one group, and stages that all split the sequence or all do not.")
    stage, group = layers[0].stage, layers[0].stage.group
    users = (module for module in region.modules() if not isinstance(module, SplitLayer))
    check_same_values((x for each in users for x in each.parameters(False)), group, f"split_sequence(dim={dim})")
    for layer in layers:
        layer._is_in_region, layer._token_dim = True, dim if stage.splits_tokens else 0

    tokens = _Tokens(stage.group_for_collectives, dim, modules[:-1])
    if stage.splits_tokens:
        modules[0].register_forward_pre_hook(tokens.enter)
        for module in modules[1:]:
            module.register_forward_pre_hook(tokens.go_on)
    for block in _blocks(modules, stage) if check and group.size > 1 and group.transport.has_values else ():
        block[0].register_forward_pre_hook(FirstStep(block, modules, stage, dim), with_kwargs=True)
    for module in modules:
        call = _Call(stage)
        module.register_forward_pre_hook(Ours(call.begin), with_kwargs=True)
        module.register_forward_hook(Ours(call.end, is_after=True), with_kwargs=True, always_call=True)
    for module in filter(hugging_face.is_stock_attention, region.modules() if stage.splits_tokens else ()):
        children = [getattr(child, "base_layer", child) for child in module.children()]
        if any(isinstance(child, ColumnLinear) for child in children):
            hook = Ours(partial(hugging_face.show_whole_length, group.size, dim))
            module.register_forward_pre_hook(hook, with_kwargs=True)
    if stage.splits_tokens:
        modules[-1].register_forward_hook(tokens.leave)


def _blocks(modules: tuple[nn.Module, ...], stage: Stage) -> list[list[nn.Module]]:
    """The modules in runs that can be checked by themselves: one that has a column layer goes on to a row layer."""
    blocks: list[list[nn.Module]] = [[]]
    for module in modules:
        blocks[-1].append(module)
        inner = [*nn.ModuleList(blocks[-1]).modules()]
        is_open = any(isinstance(x, ColumnLinear) for x in inner) and not any(isinstance(x, RowLinear) for x in inner)
        if not (is_open and stage.splits_features):
            blocks.append([])
    return [block for block in blocks if block]


class _Call:
    """What happens round each call of a listed module."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._since, self._given = stage, 0, list[Any]()

    @eager
    def begin(self, module: nn.Module, args: object, kwargs: object) -> None:
        lora.adapt(module)
        if self._stage.splits_tokens:
            _refuse_whole_samples(module)
            randomness.fork(self._stage.group)
            self._given, self._since = nodes_of((args, kwargs)), torch_internals.next_sequence_number()

    @eager
    def end(self, module: nn.Module, args: object, kwargs: object, result: object) -> None:
        randomness.join(self._stage.group)
        given, self._given = self._given, []
        if self._stage.splits_tokens:
            sum_over_tokens(result, self._since, given, module, self._stage.group_for_collectives)


class _Tokens:
    """The way into the region, from one of its modules to the next, and out."""

    def __init__(self, group: Group, dim: int, earlier: tuple[nn.Module, ...]) -> None:
        self._group, self._dim, self._since, self._first_backward = group, dim, 0, FirstBackward()
        self._earlier = earlier

    @eager
    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        group, dim = self._group, self._dim
        x = _activation(args[0] if args else None, dim, f"the first positional argument of {type(module).__name__}")
        if x.shape[dim] % group.size:
            raise ValueError(
                f"cannot split {x.shape[dim]} tokens (dim {dim} of {describe(x)}) evenly over {group.size} ranks: pad "
                f"them to {x.shape[dim] + -x.shape[dim] % group.size}, or use stage='megatron'."
            )
        check_replicated(x, group, f"the input of {type(module).__name__}")
        self._since = torch_internals.next_sequence_number()
        return _KeepOurTokens.apply(x, group, dim), *args[1:]

    @eager
    def go_on(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """The model's own code, or a hook, may have used a parameter since the module before."""
        sum_over_tokens(args[:1], self._since, (), nn.Module(), self._group)

    @eager
    def leave(self, module: nn.Module, args: tuple[Any, ...], y: Any) -> Tensor:
        y = _activation(y, self._dim, f"the result of {type(module).__name__}")
        listed = enumerate((*self._earlier, module))
        parameters = (each for number, x in listed for each in x.named_parameters(f"{type(x).__name__}[{number}]"))
        return self._first_backward.watch(_JoinTokens.apply(y, self._group, self._dim), self._group, parameters)


def _refuse_whole_samples(module: nn.Module) -> None:
    for name, inner in module.named_modules(prefix=type(module).__name__):
        if inner.training and type(inner).__name__.endswith(_WHOLE_SAMPLE_DROPS):
            if getattr(inner, "p", getattr(inner, "drop_prob", 1)):
                raise ValueError(
                    f"{name} would drop a sample or a channel in some ranks' tokens only. Use stage='megatron'."
                )
        elif inner.training and isinstance(inner, _BATCH_NORMS):
            raise ValueError(f"{name} would take its statistics from one rank's tokens only. Use stage='megatron'.")


def _activation(x: Any, dim: int, what: str) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point() or dim not in range(-x.dim(), x.dim() - 1):
        raise ValueError(
            f"{what} must be floating-point, with tokens along dim {dim} and features last, but is "
            f"{describe(x) if isinstance(x, Tensor) else type(x).__name__}. split_sequence is for the modules that "
            "come after the embedding."
        )
    return x


@numbered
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


@numbered
class _JoinTokens(torch.autograd.Function):
    """Forward: all-gather. Backward: all ranks go on alike, so keep our own. `GatherTokens` would add them up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return group.all_gather(x, dim).detach()  # not a view, which the caller could not change in place

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        check_replicated(grad, ctx.group, FROM_THE_LOSS)
        return grad.tensor_split(ctx.group.size, ctx.dim)[ctx.group.rank], None, None
