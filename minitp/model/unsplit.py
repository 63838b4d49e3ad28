"""The shards of a model seen as one: whole tensors, and the whole gradient's norm."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..ranks import Group
from ..shards import Shard, stored
from ..shards.tensor import is_dtensor, piece, whole
from .layers import SplitLayer, at_least_float32


def group_of(model: nn.Module) -> Group:
    for layer in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(layer, SplitLayer):
            return layer.stage.group
    raise TypeError(
        f"expected a model from minitp.load_model, or one that holds a minitp.ColumnLinear or RowLinear, not a "
        f"{type(model).__name__}."
    )


def named_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each once, under its first name in `_state`."""
    names = {id(x): name for name, x in reversed(_state(model).items())}
    return ((names.get(id(x), name), x) for name, x in model.named_parameters())


def _state(model: nn.Module) -> dict[str, Any]:
    """Its names have no trace of a wrapper that hides itself, such as a checkpoint's."""
    if hasattr(model, "reshard"):  # after a forward pass, FSDP keeps the root's parameters gathered
        model.reshard()  # type: ignore[operator]
    return model.state_dict(keep_vars=True)


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """`model.state_dict()`, with a whole copy of each tensor, on every rank. Every rank calls it."""
    group_of(model)
    state = _state(model)
    tensors = {id(x): x for x in state.values() if isinstance(x, Tensor)}  # a tied one is gathered once
    copies = {key: _copy(x) for key, x in tensors.items()}
    return {name: copies.get(id(x), x) for name, x in state.items()}


def full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Whole copies of the gradients, under the same names. A tied one is there once, and one that is None is not."""
    group_of(model)
    return {name: _copy(parameter.grad) for name, parameter in named_parameters(model) if parameter.grad is not None}


def _copy(x: Tensor) -> Tensor:
    return whole(x) if isinstance(x, Shard) else whole(x.detach()).clone()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with one collective for the model in place of one for each split parameter.

    Returns the norm before clipping, the same on every rank. Values that several ranks hold count once.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm!r}.")
    group, grads = group_of(model), [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    by_layout: dict[object, tuple[Tensor, Tensor]] = {}  # a gradient with that layout under FSDP, and the sum so far
    zero = torch.zeros((), device=group.device)
    for grad in grads:
        layout = (grad.device_mesh, grad.placements) if is_dtensor(grad) else None  # type: ignore[attr-defined]
        squares = (torch.linalg.vector_norm(at_least_float32(part)).square() for part in _owned(grad, group))
        by_layout[layout] = grad, sum(squares, by_layout.get(layout, (grad, zero))[1])
    widest = functools.reduce(torch.promote_types, (grad.dtype for grad in grads), zero.dtype)
    norm = group.all_reduce(sum((_over_shards(x.to(widest), like) for like, x in by_layout.values()), zero)).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # the same guard against zero as torch's own
    for grad in grads:
        piece(grad).mul_(factor)
    return norm


def _owned(grad: Tensor, group: Group) -> list[Tensor]:
    """The parts of it that no earlier rank of the group holds as well."""
    if not isinstance(grad, Shard):
        return [piece(grad)] if group.rank == 0 else []
    dim, boxes = grad.sharding.dim, stored.boxes(grad, grad.sharding.owned)
    return [piece(grad).narrow(dim, box.start, box.shape[dim]) for box in boxes]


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
