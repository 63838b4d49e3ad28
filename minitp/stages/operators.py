"""`column` and `row` by way of `library.py`'s operators, for when a compiler or a checkpoint has to see them."""

import torch
from torch import Tensor

from ..ranks import Group
from .autograd import autocast


def column(x: Tensor, weights: list[Tensor], group: Group, chunks: int | None) -> list[Tensor]:
    shard, weights = autocast(x).flatten(0, -2), [autocast(weight) for weight in weights]
    _, *ys = torch.ops.minitp.all_gather_matmul(shard, weights, group.name, chunks, [])
    return [y.view(group.size * x.shape[0], *x.shape[1:-1], y.shape[-1]) for y in ys]


def row(x: Tensor, weight: Tensor, group: Group, chunks: int | None, scale: float) -> Tensor:
    xs, weights = [autocast(x).flatten(0, -2)], [autocast(weight)]
    (y,) = torch.ops.minitp.matmul_reduce_scatter(xs, weights, group.name, chunks, scale, [], [])
    return y.view(x.shape[0] // group.size, *x.shape[1:-1], y.shape[-1])
