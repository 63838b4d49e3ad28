"""A state dict's shards say where they lie in the unsplit tensor.

A DTensor cannot say that: its shards are even and do not overlap. And its shape is the whole one, while a state dict
here has always held plain shards. So these are plain in every way but two. torch.distributed.checkpoint asks them for
their boxes, through the methods by which it asks a DTensor, and `load_state_dict` refuses another rank's.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ranks import Group
from .layout import Split

_LABEL = "minitp_shard"  # an attribute of plain lists and numbers, which torch.load takes without minitp
_COPIES = {"to", "cpu", "cuda", "clone", "detach", "contiguous", "pin_memory", "float", "double", "half", "bfloat16"}
# async_save first copies every tensor into a new one, which has to be a shard too.
_STAGING = ("torch.distributed._state_dict_utils.", "torch.distributed.checkpoint._state_dict_stager.")


class Box(NamedTuple):
    corner: tuple[int, ...]  # in the whole tensor
    shape: tuple[int, ...]
    start: int  # in this rank's, along the dimension that is split


class Place(NamedTuple):
    """Of a parameter, and of any tensor that is split as it is."""

    dim: int
    split: Split
    rows: Tensor | None  # see `SplitLayer._rows`
    rank: int

    def whole_shape(self, x: Tensor) -> list[int]:
        return [self.split.total if dim == self.dim else length for dim, length in enumerate(x.shape)]

    def take(self, whole: Tensor) -> Tensor:
        span = self.split.spans[self.rank]
        if self.rows is None:
            return whole.narrow(self.dim, span.start, len(span))
        return whole.index_select(self.dim, self.rows[span.start : span.stop].to(whole.device))

    def boxes(self, x: Tensor, only_owned: bool) -> list[Box]:
        """What `local(x)` holds. Under FSDP that is only a part of this rank's shard."""
        shape, corner = local(x).shape, _corner(x)
        span = self.split.spans[self.rank]
        first, stop = span.start + corner[self.dim], span.start + corner[self.dim] + shape[self.dim]
        begin = max(first, self.split.owned(self.rank).start) if only_owned else first
        runs = [[begin, stop, begin]] if self.rows is None else []  # from, to, and where the run begins in the whole
        for position, row in enumerate([] if self.rows is None else self.rows[begin:stop].tolist(), begin):
            if runs and row == runs[-1][2] + position - runs[-1][0]:
                runs[-1][1] += 1
            else:
                runs.append([position, position + 1, row])
        return [
            Box(_with(corner, self.dim, row), _with(shape, self.dim, end - start), start - first)
            for start, end, row in runs
            if end > start and shape.numel()
        ]


def is_dtensor(x: object) -> bool:
    return hasattr(x, "device_mesh")  # importing DTensor takes a second


def local(x: Any) -> Tensor:
    return x.to_local() if is_dtensor(x) else x


def laid_out_like(parameter: Any, shard: Tensor) -> Tensor:
    """A copy of this rank's tensor-parallel shard, or under FSDP, of the part of it that `parameter` has."""
    result = torch.empty_like(parameter)
    part = tuple(
        slice(start, start + length) for start, length in zip(_corner(result), local(result).shape, strict=True)
    )
    local(result).copy_(shard[part])
    return result


def _corner(x: Any) -> tuple[int, ...]:
    if not is_dtensor(x):
        return (0,) * x.dim()
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)[1]


def _with(numbers: Sequence[int], dim: int, number: int) -> tuple[int, ...]:
    return (*numbers[:dim], number, *numbers[dim + 1 :])


class ShardTensor(Tensor):
    """Operators on it give plain tensors, but for those that copy it."""

    minitp_shard: dict[str, Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in ("new_empty", "copy_") and type(result) is Tensor and _caller().startswith(_STAGING):
            result.__class__, result.minitp_shard = cls, args[name == "copy_"].minitp_shard  # type: ignore[attr-defined]
        if name in _COPIES and type(result) is Tensor and isinstance(args[0], cls):
            return _labelled(result, args[0].minitp_shard)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _labelled(_plain(self).__deepcopy__(memo), self.minitp_shard)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = _plain(self)
        setattr(plain, _LABEL, self.minitp_shard)
        return plain.__reduce_ex__(protocol)

    def size(self, dim: Any = None) -> Any:
        """Before torch.distributed.checkpoint loads a tensor, it compares this with the whole one's size."""
        if _caller() == "torch.distributed.checkpoint.default_planner.create_default_local_load_plan":
            return torch.Size(self.minitp_shard["shape"])
        return self.shape if dim is None else self.shape[dim]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties, whole = TensorProperties.create_from_tensor(self), torch.Size(self.minitp_shard["shape"])
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, whole),
            )
            for chunk in self.__create_chunk_list__("owned")
        ]

    def __create_chunk_list__(self, which: str = "held") -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        boxes = self.minitp_shard[which]
        return [ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)) for corner, shape, _ in boxes]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        label = self.minitp_shard
        _, shape, start = next(box for box in label["held"] + label["owned"] if tuple(box[0]) == tuple(index.offset))
        return self.narrow(label["dim"], start, shape[label["dim"]])


def _caller() -> str:
    """Of the method that asks."""
    frame = sys._getframe(2)
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def _plain(x: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return x.detach()


def _labelled(x: Tensor, label: dict[str, Any]) -> Tensor:
    shard = x.as_subclass(ShardTensor)
    shard.minitp_shard = label
    return shard


def _label(x: Tensor, place: Place) -> dict[str, Any]:
    held, owned = ([[*map(list, box[:2]), box.start] for box in place.boxes(x, flag)] for flag in (False, True))
    return {"shape": place.whole_shape(x), "dim": place.dim, "held": held, "owned": owned}


def for_saving(x: Tensor, place: Place) -> Tensor:
    return _labelled(local(x.detach()), _label(x, place))


def is_labelled(x: object) -> bool:
    return hasattr(x, _LABEL)


def for_loading(x: Tensor, like: Any, place: Place, name: str, group: Group) -> Tensor:
    """`x` may be this rank's shard, with or without its label, or the whole tensor. `like` is the parameter."""
    if not is_labelled(x):
        if is_dtensor(x) or list(x.shape) != place.whole_shape(like):
            return x
        if is_dtensor(like):
            return laid_out_like(like, place.take(x))
        return x if x.shape == like.shape else place.take(x).clone(memory_format=torch.contiguous_format)
    theirs, ours = getattr(x, _LABEL)["held"], _label(like, place)["held"]
    held, needed = (", ".join(f"{box[1]} at {box[0]}" for box in boxes) or "nothing" for boxes in (theirs, ours))
    problem = f"it holds {held}, but rank {place.rank} needs {needed}" * (theirs != ours)
    # The rank that saved it finds nothing wrong, and must not go on alone.
    if problems := [*filter(None, group.control.share(f"the loading of {name}", problem))]:
        raise ValueError(
            f"{name} is another rank's shard: {problems[0]}. A state_dict() is one rank's. Save it with "
            "torch.distributed.checkpoint, or save minitp.full_state_dict(model)."
        )
    if not is_dtensor(like):
        return _plain(x)
    return type(like).from_local(_plain(x), like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
