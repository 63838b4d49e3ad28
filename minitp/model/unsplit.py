"""The shards of a model seen as one: whole tensors, and the whole gradient's norm."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..ranks import Group
from .layers import SplitLayer, at_least_float32
from .layout import Split
from .state import Place, is_dtensor, local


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

    def owned(self, tensor: Tensor) -> list[Tensor]:
        """The parts of the parameter, or of its gradient, that no earlier rank of the group holds as well."""
        if self.split is None:
            return [local(tensor)] * (self.group.rank == 0)
        boxes = Place(self.dim, self.split, None, self.group.rank).boxes(tensor, only_owned=True)
        return [local(tensor).narrow(self.dim, box.start, box.shape[self.dim]) for box in boxes]

    def whole(self, tensor: Any) -> Tensor:
        tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()  # undo FSDP's split first
        if self.split is None:
            return tensor.clone()
        length = len(self.split.owned(self.group.rank))
        owned = tensor.narrow(self.dim, tensor.shape[self.dim] - length, length)
        joined = torch.cat(self.group.all_gather_uneven(owned, self.dim), self.dim)
        return joined if self.rows is None else joined.index_select(self.dim, self.rows.argsort().to(joined.device))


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

    As in any state dict, a tied parameter appears under each of its names, and buffers are there too.
    """
    wholes = {id(shard.parameter): shard.whole(shard.parameter) for shard in shards(model)}
    buffers = {
        f"{path}.{name}".lstrip("."): buffer.clone()
        for path, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
    return {shard.name: wholes[id(shard.parameter)] for shard in shards(model, repeat_tied=True)} | buffers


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
    by_layout: dict[
        object, tuple[Tensor, Tensor]
    ] = {}  # a gradient that has that layout under FSDP, and the sum so far
    zero = torch.zeros((), device=group.device)
    for shard, grad in grads:
        layout = (grad.device_mesh, grad.placements) if is_dtensor(grad) else None  # type: ignore[attr-defined]
        squares = (torch.linalg.vector_norm(at_least_float32(part)).square() for part in shard.owned(grad))
        by_layout[layout] = grad, sum(squares, by_layout.get(layout, (grad, zero))[1])
    widest = functools.reduce(torch.promote_types, (grad.dtype for _, grad in grads), zero.dtype)
    norm = group.all_reduce(sum((_over_shards(x.to(widest), like) for like, x in by_layout.values()), zero)).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # the same guard against zero as torch's own
    for _, grad in grads:
        local(grad).mul_(factor)
    return norm


def _over_shards(x: Tensor, like: Any) -> Tensor:
    """The sum of `x` over the ranks among which FSDP has cut `like`."""
    if is_dtensor(like):
        for dim in (dim for dim, placement in enumerate(like.placements) if not placement.is_replicate()):
            torch.distributed.all_reduce(x := x.clone(), group=like.device_mesh.get_group(dim))
    return x


def _mesh(model: nn.Module) -> Any:
    return next((getattr(parameter, "device_mesh", None) for parameter in filter(is_dtensor, model.parameters())), None)


def is_first_replica(model: nn.Module) -> bool:
    """True without FSDP."""
    return (mesh := _mesh(model)) is None or not any(mesh.get_coordinate())


def over_replicas(model: nn.Module, flag: bool) -> int:
    """1 if it is set in any of FSDP's replicas."""
    if (mesh := _mesh(model)) is None:
        return int(flag)
    count = torch.tensor(float(flag), device=mesh.device_type)
    for process_group in mesh.get_all_groups():
        torch.distributed.all_reduce(count, group=process_group)
    return int(count.item() > 0)
