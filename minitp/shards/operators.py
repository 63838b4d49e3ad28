"""What torch's operators do with a Shard. Each follows one of a few rules, and one that has no rule is refused."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_internals
from . import stored
from .reductions import REDUCTIONS, reduction
from .tensor import Shard, cut_like, piece, whole
from .views import VIEWS, view

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# Besides those that torch tags as pointwise. An in-place form follows the same rule as the plain one.
_ELEMENTWISE = {"copy", "_to_copy", "_pin_memory", "fill", "zero", "masked_fill", "floor_divide"}
_ELEMENTWISE |= {"empty_like", "zeros_like", "ones_like", "full_like"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
_ON_LISTS = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad", _UNSCALE}
# These need the whole tensor, so each rank gathers it for the moment. None is a part of a usual training step.
_ON_WHOLES = {"cat", "stack", "equal", "allclose", "_local_scalar_dense", "dot", "var", "std", "var_mean", "std_mean"}
_ON_WHOLES |= {"median", "argmax", "argmin", "histc", "count_nonzero", "mse_loss", "mse_loss_backward", "eye"}
_ON_WHOLES |= {"index", "index_put", "linalg_qr", "slice_backward", "select_backward"}
_ON_MEMORY = {Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.share_memory_, Tensor.__dlpack__}  # not operators
_NEW = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}

_REFUSED = (
    " would need the whole tensor, and this one is only this rank's shard. Call .full_tensor() on every rank for the "
    "whole, or .to_local() for this rank's part. A module has to call a split layer, and not multiply by its weight. "
    "An optimiser has to work element by element, as AdamW does."
)

_placed: list[tuple[Tensor, Shard]] = []  # plain tensors that the call in progress has found to be stored shards


def refusal(operation: str) -> ValueError:
    return ValueError(f"{operation}{_REFUSED}")


def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of torch's Python interface, on its way to the operators."""
    if func is torch.chunk and isinstance(args[0], torch.nn.Parameter):
        from .fsdp import chunk_local

        return chunk_local(*args, **kwargs)
    if func in _ON_MEMORY:
        raise refusal(func.__name__)
    try:
        return func(*args, **kwargs)
    except ValueError as error:
        operator, name = str(error).removesuffix(_REFUSED), getattr(func, "__name__", "")
        if operator == str(error) or name in (operator, "__get__"):
            raise
        raise refusal(f"{name} (by way of {operator})") from None
    finally:
        while _placed:  # only now, because the dispatcher has let go of them
            torch.utils.swap_tensors(*_placed.pop())


@cache
def rule_for(func: Any) -> Rule:
    name = func.overloadpacket.__name__.removesuffix("_")
    if func.namespace == "c10d" and name in ("allreduce", "broadcast"):
        return _between_replicas
    if func.namespace != "aten":
        return _refuse
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # seen only in inference mode
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
        return _random
    if name in VIEWS:
        return _or_else(view, _refuse)
    if name in REDUCTIONS:
        return _or_else(reduction, _on_wholes)
    if name in ("_foreach_norm", "_foreach_max"):
        return _reduce_each
    if name in _ON_LISTS or (name.startswith("_foreach_") and _is_elementwise(name.removeprefix("_foreach_"))):
        return _on_lists
    if name in _NEW:
        return _new
    if name in _ON_WHOLES:
        return _on_wholes
    return _elementwise if _is_elementwise(name) else _refuse


def _or_else(rule: Rule, other: Rule) -> Rule:
    """`rule` gives None for the calls that it does not cover."""

    def either(*call: Any) -> Any:
        result = rule(*call)
        return other(*call) if result is None else result

    return either


def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [] if packet is None else [getattr(packet, each) for each in packet.overloads()]
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in each.tags for each in overloads)


def _refuse(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Unless there is only one rank, whose part is the whole."""

    def alone(shard: Shard) -> Tensor:
        if shard.sharding.group.size > 1 or piece(shard) is not shard.local:
            raise refusal(func.overloadpacket.__name__)
        return shard.local.view(shard.shape)

    inner, keywords = torch_internals.tree_map_only(Shard, alone, (args, kwargs))
    return func(*inner, **keywords)


@cache
def _written_places(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(torch_internals.schema(func).arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator changes."""
    return [args[place] if place < len(args) else kwargs[name] for place, name in _written_places(func)]


def _elementwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outs = _written(func, args, kwargs)
    operands, like = _localise([*args, *kwargs.values()], outs)
    result = func(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True)))
    return outs[0] if outs else _wrap(result, like)


def _on_lists(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An elementwise operator on the first tensor of each list, and on the second of each, and so on."""
    lists = [place for place, arg in enumerate(args) if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    outs = [out for out in _written(func, args, kwargs) if isinstance(out, list) and out]
    rows = [_localise([args[place][row] for place in lists], [out[row] for out in outs]) for row in range(len(args[0]))]
    if func.overloadpacket.__name__.startswith("_fused"):  # those kernels take their operands' memory as it lies
        rows = [([x.contiguous() for x in operands], like) for operands, like in rows]
    columns = {place: [operands[column] for operands, _ in rows] for column, place in enumerate(lists)}
    others = [whole(arg) if isinstance(arg, Shard) else arg for arg in args]
    results = func(*(columns.get(place, arg) for place, arg in enumerate(others)), **kwargs)
    for place in (place for place in lists if any(args[place] is out for out in outs)):
        for out, result, (_, like) in zip(args[place], columns[place], rows, strict=True):
            _write_back(out, result, like)
    if func.overloadpacket.__name__.startswith(_UNSCALE):  # an overflow may lie in one rank's shard only
        for group in dict.fromkeys(like.sharding.group for _, like in rows if like is not None):
            args[1].copy_(group.all_reduce(args[1].to(group.device), "max"))
    return results and [_wrap(result, like) for result, (_, like) in zip(results, rows, strict=True)]


def _write_back(out: Tensor, result: Tensor, like: Shard | None) -> None:
    """An operator with several outputs may have worked on a copy, or on only this rank's part of a whole one."""
    is_stored = any(out is x for x, _ in _placed)
    lacks_parts = like is not None and out.dim() > 0 and not (isinstance(out, Shard) or is_stored)
    if lacks_parts or piece(result).untyped_storage() is not piece(out).untyped_storage():
        out.copy_(result if is_stored or not out.dim() else _wrap(result.clone(), like))


def _localise(operands: list[Any], outs: list[Tensor]) -> tuple[list[Any], Shard | None]:
    """What an elementwise operator works on here, and a Shard like its result. That is None if the result is whole."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not (shards := [x for x in tensors if isinstance(x, Shard)]):
        return operands, None
    if len(shards) == len(tensors) and all(_is_like(x, shards[0]) for x in shards[1:]):  # as in an optimiser's step
        _count_change(outs)
        return [x.local if isinstance(x, Shard) else x for x in operands], shards[0]

    placed = {id(x): _place(x, shards[0], any(x is out for out in outs)) for x in tensors}
    operands, outs, tensors = ([placed.get(id(x), x) for x in each] for each in (operands, outs, tensors))
    shapes = {x.shape for x in tensors if x.dim()}
    try:
        shape = torch.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes.pop()
    except RuntimeError:
        raise ValueError(
            f"a shard has the whole shape, and these do not broadcast: {sorted(map(list, shapes))}. To make a shard "
            "of this rank's part, as torch.load gives it, copy that into torch.empty_like(shard).to_local()."
        ) from None
    like = next((x for x in outs[:1] or shards if isinstance(x, Shard) and x.shape == shape), None)
    if like is None and outs and isinstance(outs[0], Shard):
        raise ValueError(f"a result of {list(shape)} does not fit the shard of {list(outs[0].shape)} that it goes to.")
    if like is None:
        return [whole(x) for x in operands], None
    _count_change(outs)
    return [_part(x, like) if isinstance(x, Tensor) else x for x in operands], like


def _is_like(x: Shard, other: Shard) -> bool:
    return (x.sharding is other.sharding or x.sharding == other.sharding) and x.shape == other.shape


def _count_change(outs: list[Tensor]) -> None:
    """So that backward notices a weight that has changed since forward. Beneath autograd, nothing else counts."""
    if outs:
        torch.autograd.graph.increment_version(map(piece, outs))


def _place(x: Tensor, like: Shard, is_written: bool) -> Tensor:
    """An optimiser's `load_state_dict` has no hook, so its stored shards become Shards where they first meet one."""
    if not (stored.is_part_of(x, like) and (is_written or stored.has_label(x))):
        return x
    _placed.append((x, shard := stored.restore(x, like, "the optimiser's state")))
    return shard


def _part(x: Tensor, like: Shard) -> Tensor:
    if isinstance(x, Shard) and _is_like(x, like):
        return x.local
    if (x := whole(x)).dim() == 0:
        return x
    return cut_like(like.local, like.sharding.take(x.expand(like.shape).reshape(like.sharding.shape)))


def _wrap(result: Any, like: Shard | None) -> Any:
    if isinstance(result, tuple):
        return tuple(_wrap(each, like) for each in result)
    if like is None:
        return result
    if like.shape == like.sharding.shape:
        return Shard(result.contiguous(), like.sharding)
    return Shard(result.contiguous(), like.sharding, torch.empty(like.shape, device="meta"))


def _on_wholes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], gather: Callable[..., Tensor] = whole) -> Any:
    """Every rank does the unsharded operation. Of what that changes, it keeps its own part."""
    shards = {id(x): x for x in torch_internals.tree_leaves((args, kwargs)) if isinstance(x, Shard)}
    wholes = {key: gather(x) for key, x in shards.items()}
    inner, keywords = torch_internals.tree_map_only(Shard, lambda x: wholes[id(x)], (args, kwargs))
    result = func(*inner, **keywords)
    for out in (outs := _written(func, args, kwargs)):
        if isinstance(out, Shard):
            out.copy_(wholes[id(out)])
    return next((out for out in outs if wholes.get(id(out)) is result), result)


def _random(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each rank draws all the numbers, so that one seed gives one tensor on any number of ranks."""
    like, name = args[0], func.overloadpacket.__name__
    if not isinstance(like, Shard) or not name.endswith(("_", "_like")):
        return _on_wholes(func, args, kwargs)

    def blank(x: Shard) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if x is like else whole(x)

    result = _on_wholes(func, args, kwargs, blank)
    shard = like if result is like else torch.empty_like(like, dtype=result.dtype).copy_(result)
    return shard.copy_(whole(shard)) if like.sharding.shared else shard  # one head, even if the seeds differ


def _reduce_each(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    one = torch.linalg.vector_norm if func.overloadpacket.__name__ == "_foreach_norm" else torch.max
    options = dict(zip(("ord", "dtype"), args[1:], strict=False)) | kwargs
    return [one(x, **options) for x in args[0]]


def _new(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A plain tensor. But autograd and `async_save` make room for a copy in this way, which has to stay a shard."""
    like = args[0]
    if "empty" in func.overloadpacket.__name__ and tuple(args[1]) == like.shape:
        return torch.empty_like(like, **kwargs)
    return func(piece(like), *args[1:], **kwargs)


def _between_replicas(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A collective of torch.distributed's, such as data parallelism's all-reduce, whose ranks hold the same part."""
    tensors, theirs = args[0], dist.get_process_group_ranks(dist.ProcessGroup.unbox(args[1]))
    for group in (x.sharding.group for x in tensors if isinstance(x, Shard) and x.sharding.group.size > 1):
        if len({*theirs} & {*dist.get_process_group_ranks(group.process_group)}) > 1:
            raise refusal(func.overloadpacket.__name__)
    return tensors, func([piece(x) for x in tensors], *args[1:], **kwargs)[1]
