"""Layers that hold one rank's share of their parameters, and leave every gradient complete.

A weight is stored as in `nn.Linear`, [outputs, inputs]. Where several ranks hold the same values and use them on
different data, the parameter passes through an op whose backward sums the gradient. So nothing has to be called
after `backward()`, and an accumulated gradient is never summed twice.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ranks import Group
from ..stages import Stage
from ..stages.autograd import first_order
from ..stages.collectives import ScatterTokens, SumGradients, SumPartials
from .layout import Split
from .replicated import sum_over_heads
from .state import Place, for_loading, for_saving

_LAYERS: "WeakSet[SplitLayer]" = WeakSet()


def split_parameters() -> "dict[int, tuple[SplitLayer, str]]":
    """By id, every parameter in this process that is a shard: its layer, and its name there."""
    layers = (layer for layer in list(_LAYERS) if "splits" in vars(layer) and layer.stage.group.size > 1)
    return {id(layer._parameters.get(name)): (layer, name) for layer in layers for name in layer.splits}


class SplitLayer(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None
    _rows: Tensor | None = None  # of a fused layer: the whole layer's outputs, in the order in which ranks hold them
    completes_gradients = True  # see `replicated.own_parameters`

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _LAYERS.add(layer := super().__new__(cls))  # here, so that copies are found too
        return layer

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage
        self.splits: dict[str, tuple[int, Split]] = {}  # (dimension, split) of each parameter that is not whole

    def declare(self, name: str, *shape: int | Split) -> None:
        """Add a parameter that has no values yet. At most one of its dimensions is a Split."""
        sizes = []
        for dim, size in enumerate(shape):
            if isinstance(size, Split):
                self.splits[name] = dim, size
            sizes.append(len(size.spans[self.stage.group.rank]) if isinstance(size, Split) else size)
        setattr(self, name, nn.Parameter(torch.empty(sizes, device="meta")))

    def is_partial(self, name: str) -> bool:
        """Whether other ranks hold some of this parameter too, and use it on other tokens or heads."""
        return bool(self.splits[name][1].shared) if name in self.splits else self.stage.splits_tokens

    def parameter(self, name: str) -> Tensor:
        """For use in `forward`: its gradient will be complete."""
        tensor = getattr(self, name)
        if not self.is_partial(name):
            return tensor
        if name in self.splits:
            return _SumSharedRows.apply(tensor, self.splits[name][1], self.stage.group_for_collectives)
        return SumGradients.apply(tensor, self.stage.group_for_collectives)

    def place(self, name: str) -> Place:
        return Place(*self.splits[name], self._rows, self.stage.group.rank)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and self.stage.group.size > 1:
            destination |= {
                prefix + name: for_saving(destination[prefix + name], self.place(name)) for name in self.splits
            }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self.splits:
            if isinstance(x := state_dict.get(key := prefix + name), Tensor):
                state_dict[key] = for_loading(x, self._parameters[name], self.place(name), key, self.stage.group)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(parameter.shape)}" for name, parameter in self.named_parameters())


class SplitLinear(SplitLayer):
    """What a column and a row layer have in common. Its sizes are those of the whole layer."""

    in_features: int
    out_features: int
    is_transposed = False  # the weight is stored as [inputs, outputs], as in GPT-2

    @property
    def splits_outputs(self) -> bool:
        return self.splits["weight"][0] == self.is_transposed

    def matrix(self) -> Tensor:
        """[inputs, outputs], as a stage takes it."""
        return self.parameter("weight") if self.is_transposed else self.parameter("weight").T

    def tokens_first(self, x: Tensor) -> Tensor:
        """From the caller's layout to a stage's. They differ only in a user's own model."""
        return x

    def tokens_back(self, y: Tensor) -> Tensor:
        return y


class ColumnLinear(SplitLinear):
    def __init__(self, stage: Stage, inputs: int, outputs: Split, bias: bool = False) -> None:
        super().__init__(stage)
        self.in_features, self.out_features = inputs, outputs.total
        self.declare("weight", outputs, inputs)
        self.bias = None
        if bias:
            self.declare("bias", outputs if stage.splits_features else outputs.total)

    def forward(self, x: Tensor) -> Tensor:
        return _project(x, [self])[0]

    def is_partial(self, name: str) -> bool:
        return name in self.splits and super().is_partial(name)  # its outputs have all the tokens


def project(x: Tensor, *linears: ColumnLinear) -> list[Tensor]:
    """Apply several column linears to one input, which then has to be gathered only once."""
    if all(type(each) is ColumnLinear and not _is_altered(each) for each in linears):
        return _project(x, linears)
    return [linear(x) for linear in linears]  # an adapter or a hook must not be passed by


def _is_altered(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in vars(module)


def _project(x: Tensor, linears: Sequence[ColumnLinear]) -> list[Tensor]:
    ys = linears[0].stage.column(x, [linear.matrix() for linear in linears])
    return [y if linear.bias is None else y + linear.parameter("bias") for y, linear in zip(ys, linears, strict=True)]


class RowLinear(SplitLinear):
    heads: int | None = None  # of this rank. If it is set, a user's parameters may lie between the columns and this.

    def __init__(self, stage: Stage, inputs: Split, outputs: int, bias: bool = False) -> None:
        super().__init__(stage)
        self.in_features, self.out_features = inputs.total, outputs
        if stage.splits_features:
            self.declare("weight", outputs, inputs)
        else:
            self.declare("weight", Split.even(outputs, stage.group.size), inputs.total)
        self.bias = None
        if bias:
            self.declare("bias", outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.heads is not None and self.stage.splits_features and not self.stage.splits_tokens:
            sum_over_heads(x, self.stage.group, self.heads, split_parameters)
        y = self.stage.row(x, self.matrix())
        return y if self.bias is None else y + self.parameter("bias")  # after the sum, so it counts once


class VocabEmbedding(SplitLayer):
    def __init__(self, stage: Stage, vocab: Split, dim: int, pad_token: int | None) -> None:
        super().__init__(stage)
        self.declare("weight", vocab, dim)
        self.words = vocab.spans[stage.group.rank]
        self.pad_row = pad_token - self.words.start if pad_token is not None and pad_token in self.words else None

    def forward(self, tokens: Tensor) -> Tensor:
        summing = ScatterTokens if self.stage.splits_tokens else SumPartials
        return summing.apply(self.look_up(tokens), self.stage.group_for_collectives)

    def look_up(self, tokens: Tensor) -> Tensor:
        """[seq, batch] -> [seq, batch, dim] partial: zeros for the words of other ranks."""
        rows, mine = local_rows(tokens, self.words)
        table = self.weight if self.words else F.pad(self.weight, (0, 0, 0, 1))  # a rank may hold no words at all
        return F.embedding(rows, table, self.pad_row).masked_fill(~mine[..., None], 0)


def local_rows(tokens: Tensor, words: range) -> tuple[Tensor, Tensor]:
    """Each token's row among this rank's `words` (0 if it is another rank's), and whether it is this rank's."""
    mine = (tokens >= words.start) & (tokens < words.stop)
    return (tokens - words.start) * mine, mine


class RMSNorm(SplitLayer):
    def __init__(self, stage: Stage, dim: int, eps: float) -> None:
        super().__init__(stage)
        self.declare("weight", dim)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.normalise(x) * self.parameter("weight")

    def normalise(self, x: Tensor) -> Tensor:
        wide = at_least_float32(x)
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class HeadNorm(RMSNorm):
    """Qwen3's norm of q and k. All heads share its weight, so a rank with only some heads has a partial gradient."""

    def is_partial(self, name: str) -> bool:
        return self.stage.splits_features


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _SumSharedRows(torch.autograd.Function):
    """Forward: nothing. Backward: ranks that share a KV head each saw only some of its queries, so add them up."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, split: Split, group: Group) -> Tensor:
        ctx.split, ctx.group = split, group
        return parameter.view_as(parameter)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        partial, put_back = shared_rows(grad, ctx.split, ctx.group.rank)
        return put_back(ctx.group.all_reduce(partial)), None, None


def shared_rows(grad: Tensor, split: Split, rank: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """This rank's gradient for every row that any ranks share, and what puts the sum of those back into `grad`."""
    shared, span = split.shared, split.spans[rank]
    first, last = bisect_left(shared, span.start), bisect_left(shared, span.stop)  # ours, of all the shared rows
    # They are our first head, our last, or both. Slices pick them; a list would have to be sent to the GPU.
    leading = sum(index - span.start == place for place, index in enumerate(shared[first:last]))
    trailing_from = len(grad) - (last - first - leading)
    partial = grad.new_zeros(len(shared), *grad.shape[1:])
    partial[first:last] = torch.cat([grad[:leading], grad[trailing_from:]])
    return partial, lambda summed: torch.cat(
        [summed[first : first + leading], grad[leading:trailing_from], summed[first + leading : last]]
    )
