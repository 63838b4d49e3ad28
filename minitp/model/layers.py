"""Layers that hold one rank's share of their parameters, and leave every gradient complete.

A weight is stored as in `nn.Linear`, [outputs, inputs]. Where several ranks hold the same values and use them on
different data, the parameter passes through an op whose backward sums the gradient. So nothing has to be called
after `backward()`, and an accumulated gradient is never summed twice.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ranks import Group
from ..stages import Stage
from ..stages.autograd import first_order
from ..stages.collectives import ScatterTokens, SumGradients, SumPartials
from .layout import Split


class SplitLayer(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None
    _rows: Tensor | None = None  # of a fused layer: the whole layer's outputs, in the order in which ranks hold them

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

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(parameter.shape)}" for name, parameter in self.named_parameters())


class ColumnLinear(SplitLayer):
    def __init__(self, stage: Stage, inputs: int, outputs: Split, bias: bool = False) -> None:
        super().__init__(stage)
        self.declare("weight", outputs, inputs)
        self.bias = None
        if bias:
            self.declare("bias", outputs if stage.splits_features else outputs.total)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self)[0]

    def is_partial(self, name: str) -> bool:
        return name in self.splits and super().is_partial(name)  # its outputs have all the tokens


def project(x: Tensor, *linears: ColumnLinear) -> list[Tensor]:
    """Apply several column linears to one input, which then has to be gathered only once."""
    ys = linears[0].stage.column(x, [linear.parameter("weight").T for linear in linears])
    return [y if linear.bias is None else y + linear.parameter("bias") for y, linear in zip(ys, linears, strict=True)]


class RowLinear(SplitLayer):
    def __init__(self, stage: Stage, inputs: Split, outputs: int, bias: bool = False) -> None:
        super().__init__(stage)
        if stage.splits_features:
            self.declare("weight", outputs, inputs)
        else:
            self.declare("weight", Split.even(outputs, stage.group.size), inputs.total)
        self.bias = None
        if bias:
            self.declare("bias", outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.stage.row(x, self.weight.T)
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
