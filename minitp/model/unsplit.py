"""The shards of a model seen as one: whole tensors, and the whole gradient's norm."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..ranks import Group
from .layers import SplitLayer, at_least_float32
from .layout import Split


@dataclass(frozen=True)
class Shard:
    """A parameter, and where it lies in the unsplit model."""

    name: str
    parameter: nn.Parameter
    group: Group
    dim: int
    split: Split | None  # None if every rank holds all of it
    rows: Tensor | None  # see `SplitLayer._rows`

    @property
    def whole_shape(self) -> list[int]:
        shape = list(self.parameter.shape)
        if self.split:
            shape[self.dim] = self.split.total
        return shape

    @property
    def index(self) -> tuple[slice, ...]:
        """Picks this rank's part out of the whole tensor."""
        if self.split is None:
            return (slice(None),)
        span = self.split.spans[self.group.rank]
        return (slice(None),) * self.dim + (slice(span.start, span.stop),)

    def owned(self, tensor: Tensor) -> Tensor:
        """The part of the parameter, or of its gradient, that no earlier rank holds as well."""
        if self.split is None:
            return tensor if self.group.rank == 0 else tensor[:0]
        length = len(self.split.owned(self.group.rank))
        return tensor.narrow(self.dim, tensor.shape[self.dim] - length, length)

    def whole(self, tensor: Tensor) -> Tensor:
        if self.split is None:
            return tensor.detach().clone()
        joined = torch.cat(self.group.all_gather_uneven(self.owned(tensor), self.dim), self.dim)
        return joined if self.rows is None else joined[self.rows.argsort()]


def shards(model: nn.Module, repeat_tied: bool = False) -> Iterator[Shard]:
    if not isinstance(model, nn.Module) or not any(isinstance(layer, SplitLayer) for layer in model.modules()):
        raise TypeError(
            f"expected a model from minitp.load_model, or one that holds a minitp.ColumnLinear or RowLinear, not a "
            f"{type(model).__name__}."
        )
    group = next(layer.stage.group for layer in model.modules() if isinstance(layer, SplitLayer))
    for name, parameter in model.named_parameters(remove_duplicate=not repeat_tied):
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        if isinstance(layer, SplitLayer) and kind in layer.splits:
            yield Shard(name, parameter, group, *layer.splits[kind], layer._rows)
        else:
            yield Shard(name, parameter, group, 0, None, None)


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Unsplit copies of the parameters, under the unsplit model's names, on every rank. Every rank calls it.

    As in any state dict, a tied parameter appears under each of its names.
    """
    wholes = {id(shard.parameter): shard.whole(shard.parameter) for shard in shards(model)}
    return {shard.name: wholes[id(shard.parameter)] for shard in shards(model, repeat_tied=True)}


def full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Unsplit copies of the gradients, named as in `named_parameters()`. Those that are None are left out."""
    return {
        shard.name: shard.whole(shard.parameter.grad) for shard in shards(model) if shard.parameter.grad is not None
    }


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that the unsplit model's would have a 2-norm of at most `max_norm`.

    Returns the norm before clipping, the same on every rank. Values that several ranks hold count once.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm!r}.")
    everything = list(shards(model))
    grads = [(shard, shard.parameter.grad) for shard in everything if shard.parameter.grad is not None]
    group = everything[0].group
    squares = torch.zeros((), device=group.device)
    for shard, grad in grads:
        squares = squares + torch.linalg.vector_norm(at_least_float32(shard.owned(grad))).square()
    norm = group.all_reduce(squares).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # the same guard against zero as torch's own
    for _, grad in grads:
        grad.mul_(factor)
    return norm
