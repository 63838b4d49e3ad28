"""A user's own parameters are whole on every rank. Where one meets only this rank's tokens or heads, the gradient of
that use is partial, and is summed. Its other uses, such as a penalty in the loss, and its hooks are left alone.

The uses are edges of autograd's graph. So after such a stretch of the forward pass, we walk the graph that it made.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_internals
from ..ranks import Group
from ..ranks.eager import eager
from ..ranks.errors import describe
from ..shards import Shard
from ..shards.tensor import checksum
from ..stages.autograd import first_order
from .agreement import check_same_values, name_call

_SUM, CHECKPOINT, _SEEN = "SumGradientsBackward", "CheckpointFunctionBackward", "minitp"
_COMPLETE = {_SUM, "_ToLocalBackward", "_StartSumsBackward"}  # what flows on from these needs no sum
_CUT = "_KeepOurTokensBackward"
_WHOLE = {"SumPartialsBackward", "_ToWholeBackward"}  # their results are replicated
_compared = WeakIdKeyDictionary()


@eager
def sum_over_tokens(result: object, since: int, given: Sequence[Node], module: nn.Module, group: Group) -> None:
    """`module` has made `result` on this rank's tokens, with the nodes from number `since`. `given` are its inputs."""
    if group.size == 1 or not torch.is_grad_enabled():
        return

    def is_inside(node: Any) -> bool:
        if hasattr(node, "variable") or torch_internals.sequence_number(node) < since or _SEEN in node.metadata:
            return False
        return not (node.name() in _COMPLETE or node.name() in _WHOLE or node.name() == _CUT or _is_cast(node))

    def needs_sum(node: Any) -> bool:
        if node in given or is_inside(node) or _is_summed(node) or _is_local(node):
            return False
        leaf = getattr(node, "variable", None)
        return leaf is None or type(leaf) is nn.Parameter or _is_replicated(leaf, group)

    inside = [*filter(is_inside, upstream(nodes_of(result), lambda node: not is_inside(node)))]
    _sum_edges(inside, needs_sum, module, group)


@eager
def sum_over_heads(x: Tensor, group: Group) -> None:
    """Under `megatron`, where `x` is a row layer's input. The stretch goes back to the column layers.

    Whatever else leads into it, such as the weight of a norm that all heads share, is whole on every rank.
    """
    if x.grad_fn is None or group.size == 1:
        return
    between = upstream([x.grad_fn], lambda node: node.name() in _COMPLETE or node.name() in _WHOLE)
    inputs = [before for node in between if node.name() == _SUM for before, _ in node.next_functions if before]
    inner = [node for node in between if node.name() not in _COMPLETE and not hasattr(node, "variable")]
    number = torch_internals.sequence_number
    newest = max((number(node) for node in inputs if not hasattr(node, "variable")), default=-1)
    # Only an older node can be a part of what the columns' input was made from, and there seldom is one.
    whole = upstream(inputs, lambda node: False) if any(number(node) <= newest for node in inner) else inputs

    def is_end(node: Node) -> bool:
        is_leaf = hasattr(node, "variable") or _is_cast(node)
        return is_leaf or node in whole or node.name() in _WHOLE or node.name() in _COMPLETE

    def needs_sum(node: Any) -> bool:
        if not is_end(node) or _is_summed(node):
            return False
        return node in whole or not hasattr(node, "variable") or _is_replicated(node.variable, group)

    _sum_edges((node for node in upstream([x.grad_fn], is_end) if not is_end(node)), needs_sum, nn.Module(), group)


def _is_local(node: Any) -> bool:
    """Whether it belongs to a stretch on this rank's tokens that is older than the one being walked."""
    return _SEEN in node.metadata or node.name() in (_CUT, CHECKPOINT)


def _is_cast(node: Any) -> bool:
    """Of a parameter. Autocast makes one for all its uses, inside and outside, so the sum has to come after it."""
    leaf = getattr(node.next_functions[0][0], "variable", None) if node.name() == "ToCopyBackward0" else None
    return type(leaf) is nn.Parameter


def _is_replicated(leaf: Tensor, group: Group) -> bool:
    """A plain parameter has to be. Another leaf may hold this rank's activations, as a reentrant checkpoint's do."""
    if isinstance(leaf, Shard):
        raise ValueError("in a split module's forward, compute with a shard's .full_tensor() or .to_local().")
    if leaf not in _compared and isinstance(leaf, nn.Parameter):
        check_same_values([leaf], group, f"a parameter between a column and a row layer, {describe(leaf)}")
        _compared[leaf] = True
    elif leaf not in _compared:
        _compared[leaf] = len(set(group.control.agree("a tensor that needs a gradient", checksum([leaf])))) == 1
    return _compared[leaf]


def _is_summed(node: Any) -> bool:
    """Whether the gradient that flows into `node` is completed there, or by the user."""
    node = node.next_functions[0][0] if _is_cast(node) else node
    if hasattr(node, "variable"):
        hooks = torch_internals.gradient_hooks(node.variable)
        return any(getattr(hook, "__func__", None) is Group.all_reduce for hook in hooks)
    return node.name() in _COMPLETE or _leads_to_sum(node)


def _leads_to_sum(node: Any) -> bool:
    """By way of operations that have no other input, such as views."""
    while node.name() != _SUM:
        before = [each for each, _ in node.next_functions if each is not None]
        if len(before) != 1 or isinstance(node, BackwardCFunction):  # which may be another collective
            return False
        (node,) = before
    return True


def has_been_summed(x: Tensor) -> bool:
    return x.grad_fn is not None and _leads_to_sum(x.grad_fn)


def nodes_of(tensors: object) -> list[Node]:
    leaves = torch_internals.tree_leaves(tensors) if torch.is_grad_enabled() else ()
    return [x.grad_fn or get_gradient_edge(x).node for x in leaves if isinstance(x, Tensor) and x.requires_grad]


def upstream(start: list[Node], is_end: Callable[[Node], bool]) -> dict[Node, None]:
    found, waiting = dict[Node, None](), list(start)
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = None
            waiting += [] if is_end(node) else [before for before, _ in node.next_functions if before is not None]
    return found


def _sum_edges(nodes: Iterable[Any], needs_sum: Callable[[Node], bool], module: nn.Module, group: Group) -> None:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    for node in (node for node in nodes if _SEEN not in node.metadata):
        edges = {place: to for place, (to, _) in enumerate(node.next_functions) if to is not None and needs_sum(to)}
        node.metadata[_SEEN] = True
        if edges:
            named = {place: names.get(id(getattr(to, "variable", None)), "a tensor") for place, to in edges.items()}
            node.register_hook(partial(_sum, group, named))
        if node.name() == CHECKPOINT:  # a reentrant one makes its graph only in backward
            node.run_function = partial(_run_again, node.run_function, module, group)


def _run_again(function: Callable[..., Any], module: nn.Module, group: Group, *args: Any) -> Any:
    since = torch_internals.next_sequence_number()
    given = nodes_of(args)
    sum_over_tokens(result := function(*args), since, given, module, group)
    return result


@first_order
def _sum(group: Group, names: dict[int, str], grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    summed = list(grads)
    for place, name in names.items():
        if (grad := grads[place]) is not None:
            name_call(group, f"the sum of the gradient of {name}")
            summed[place] = group.all_reduce(grad)  # partial -> replicated
    return tuple(summed)
