"""The fused ops as operators of `torch.library`, which a compiler can hold in a graph and a checkpoint can save.

They take matrices, cut along their rows. `group` is the name of a minitp Group, or of a torch process group. Their last
lists are for backward, where weight gradients hide a part of the transfer.
"""

from typing import Any

import torch
from torch import Tensor

from ..ranks import Group, init, registry
from ..torch_internals import resolve_process_group
from .async_tp import Async
from .autograd import first_order
from .fused import FusedStage
from .ops import best_stage


def find_group(name: Any) -> Group:
    if name in registry.BY_NAME:
        return registry.BY_NAME[name]
    process_group = resolve_process_group(name)
    return registry.current(process_group) or init(process_group)


def _size(name: Any) -> int:
    return registry.BY_NAME[name].size if name in registry.BY_NAME else resolve_process_group(name).size()


def _stage(name: str, chunks: int | None) -> FusedStage:
    stage = best_stage(find_group(name))
    if isinstance(stage, Async):
        stage.chunks = chunks
    return stage


@torch.library.custom_op("minitp::all_gather_matmul", mutates_args=())
def all_gather_matmul(
    shard: Tensor, weights: list[Tensor], group: str, chunks: int | None, others: list[Tensor]
) -> list[Tensor]:
    """With X = all_gather(shard):  X,  each X @ weight,  and each X^T @ other."""
    stage = _stage(group, chunks)
    totals = [shard.new_empty(shard.shape[1], other.shape[1]) for other in others]
    sums = [(total.T, other.unflatten(0, (stage.group.size, -1))) for total, other in zip(totals, others, strict=True)]
    gathered, ys = stage.gather_with_sums(shard.detach(), [weight.detach() for weight in weights], sums)
    return [y.flatten(0, 1) for y in (gathered, *ys)] + totals


@torch.library.custom_op("minitp::matmul_reduce_scatter", mutates_args=())
def matmul_reduce_scatter(
    xs: list[Tensor],
    weights: list[Tensor],
    group: str,
    chunks: int | None,
    scale: float,
    lefts: list[Tensor],
    rights: list[Tensor],
) -> list[Tensor]:
    """scale * reduce_scatter(the sum of each x @ weight),  and each left @ right."""
    stage = _stage(group, chunks)
    products = [(a.new_empty(len(a), b.shape[1]), a, b) for a, b in zip(lefts, rights, strict=True)]
    by_owner = [x.detach().unflatten(0, (stage.group.size, -1)) for x in xs]
    y = stage.multiply_and_scatter(by_owner, [weight.detach() for weight in weights], scale, products)
    return [y, *(out for out, _, _ in products)]


@all_gather_matmul.register_fake
def _(shard: Tensor, weights: list[Tensor], group: str, chunks: int | None, others: list[Tensor]) -> list[Tensor]:
    ys = [shard.new_empty(_size(group) * shard.shape[0], x.shape[1]) for x in (shard, *weights)]
    return ys + [shard.new_empty(shard.shape[1], other.shape[1]) for other in others]


@matmul_reduce_scatter.register_fake
def _(
    xs: list[Tensor], weights: list[Tensor], group: str, chunks: Any, scale: float, lefts: Any, rights: Any
) -> list[Tensor]:
    y = xs[0].new_empty(xs[0].shape[0] // _size(group), weights[0].shape[1])
    return [y, *(a.new_empty(a.shape[0], b.shape[1]) for a, b in zip(lefts, rights, strict=True))]


def _keep_for_gather(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    _, weights, ctx.group, ctx.chunks, others = inputs
    ctx.is_backward = bool(others)
    ctx.mark_non_differentiable(output[0])
    ctx.save_for_backward(output[0], *weights)


@first_order
def _gather_backward(ctx: Any, grads: list[Tensor]) -> Any:
    """dX = reduce_scatter(the sum of dY_i @ W_i^T),  dW_i = X^T @ dY_i"""
    assert not ctx.is_backward, "the weight gradients in `others` cannot be differentiated"
    (gathered, *weights), grad_ys = ctx.saved_tensors, grads[1:]
    needed = ctx.needs_input_grad[1]
    lefts = [grad_y.T for grad_y, is_needed in zip(grad_ys, needed, strict=True) if is_needed]
    transposed = [weight.T for weight in weights]
    grad_x, *rest = matmul_reduce_scatter(
        grad_ys, transposed, ctx.group, ctx.chunks, 1.0, lefts, [gathered] * len(lefts)
    )
    return grad_x, [rest.pop(0).T if is_needed else None for is_needed in needed], None, None, []


def _keep_for_scatter(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    xs, weights, ctx.group, ctx.chunks, ctx.scale, lefts, _ = inputs
    ctx.is_backward = bool(lefts)
    ctx.save_for_backward(*xs, *weights)


@first_order
def _scatter_backward(ctx: Any, grads: list[Tensor]) -> Any:
    """dX_i = all_gather(dY) @ W_i^T,  dW_i = X_i^T @ all_gather(dY)"""
    assert not ctx.is_backward, "the weight gradients in `lefts` and `rights` cannot be differentiated"
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1]
    xs, weights = saved[: len(needed)], saved[len(needed) :]
    grad_y = grads[0] if ctx.scale == 1.0 else grads[0] * ctx.scale
    others = [x for x, is_needed in zip(xs, needed, strict=True) if is_needed]
    _, *results = all_gather_matmul(grad_y, [weight.T for weight in weights], ctx.group, ctx.chunks, others)
    grad_xs, rest = results[: len(xs)], results[len(xs) :]
    return grad_xs, [rest.pop(0).T if is_needed else None for is_needed in needed], None, None, None, [], []


all_gather_matmul.register_autograd(_gather_backward, setup_context=_keep_for_gather)
matmul_reduce_scatter.register_autograd(_scatter_backward, setup_context=_keep_for_scatter)
