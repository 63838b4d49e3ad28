"""Differentiable collectives. Each is a forward and the collective that undoes it for the gradient."""

from typing import Any

import torch
from torch import Tensor

from ..ranks import Group
from ..ranks.backward_order import numbered
from .autograd import first_order

__all__ = ["GatherFeatures", "GatherTokens", "ScatterTokens", "SumGradients", "SumPartials"]


@numbered
class SumGradients(torch.autograd.Function):
    """Megatron's f. Forward: every rank has x already. Backward: each used it differently, so add their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce(grad), None  # partial -> replicated


@numbered
class SumPartials(torch.autograd.Function):
    """Megatron's g. Forward: add the ranks' partial results. Backward: the sum's gradient is each part's too."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group) -> Tensor:
        return group.all_reduce(partial)  # partial -> replicated

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@numbered
class GatherFeatures(torch.autograd.Function):
    """Forward: join the ranks' columns, however many each has. Backward: all ranks go on alike, so keep our own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        pieces = group.all_gather_uneven(x, dim=-1)
        ctx.rank, ctx.widths = group.rank, [piece.shape[-1] for piece in pieces]
        return torch.cat(pieces, dim=-1)  # [..., N/tp] -> [..., N]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.split(ctx.widths, dim=-1)[ctx.rank], None


@numbered
class GatherTokens(torch.autograd.Function):
    """Forward: all-gather. Backward: every rank used every token differently, so reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(x)  # [seq/tp, ...] -> [seq, ...]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.reduce_scatter(grad), None


@numbered
class ScatterTokens(torch.autograd.Function):
    """Forward: reduce-scatter. Backward: every rank contributed to every token, so all-gather."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.reduce_scatter(partial)  # [seq, ...] partial -> [seq/tp, ...]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_gather(grad), None
