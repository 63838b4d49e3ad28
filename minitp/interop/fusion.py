"""The compiler's pass: find a collective beside matmuls in a graph of aten operators, and put a fused op there.

    all_gather -> wait -> views -> mm, mm, ...         becomes   minitp.all_gather_matmul
    mm + mm + ... -> views -> reduce_scatter -> wait   becomes   minitp.matmul_reduce_scatter

The collectives work on dimension 0. For another, the graph cuts the tensor and joins it again (`rejoined_along`). The
fused ops order their rows by rank, so there the pass reorders the rows of each matmul's result or input instead.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ..torch_internals import functional_collectives
from .graphs import (
    MATMULS,
    Editor,
    Outcome,
    arguments,
    aten,
    is_like,
    is_transpose,
    is_view,
    rejoined_along,
    short_name,
    unviewed,
    value,
)

collectives = functional_collectives
GATHER, SCATTER = collectives.all_gather_into_tensor.default, collectives.reduce_scatter_tensor.default


def fuse(graph: Graph) -> list[Outcome]:
    """Rewrites the graph. Returns what became of each all-gather and reduce-scatter."""
    edit, gathers = Editor(graph), defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=GATHER):
        gathers[edit.identity(node.args[0]), node.args[2]].append(node)  # several of one tensor need only one transfer
    outcomes = [outcome for same in gathers.values() for outcome in fuse_gather(edit, same)]
    outcomes += [fuse_scatter(edit, node) for node in graph.find_nodes(op="call_function", target=SCATTER)]
    edit.finish()
    return outcomes


def fuse_gather(edit: Editor, gathers: list[Node]) -> list[Outcome]:
    shard, size, group = arguments(gathers[0])
    waits = [wait for gather in gathers for wait in gather.users]
    uses = [(use, dim) for wait in waits for use, dim in views_of(wait, size, 0)]
    is_ready = edit.needs_none_of(gathers)  # a weight that is made from the gathered tensor cannot be an input

    matmuls = [(mm, dim) for x, dim in uses for mm in x.users if mm.target in MATMULS and mm.args[-2] is x]
    matmuls = [(mm, dim) for mm, dim in matmuls if not mm.kwargs and is_ready(mm.args[-1])]
    if not matmuls:
        found = {short_name(user) for x, _ in uses for user in x.users if not is_view(user)} - {"split"}
        why = f"no matmul takes its rows: they go to {', '.join(sorted(found))}"
        return [Outcome.of(gather, why_not=why) for gather in gathers]
    # Weight gradients, gathered^T @ other, can be summed piece by piece too.
    sums = [
        (mm, dim)
        for x, dim in uses
        for transposed in filter(is_transpose, x.users)
        for mm in transposed.users
        if mm.target is aten.mm.default and mm.args[0] is transposed and is_ready(mm.args[1])
    ]

    rows = edit.call(aten.reshape.default, shard, [-1, edit.size(shard, -1)])
    others = [edit.to_rank_order(mm.args[1], shard, size, dim) for mm, dim in sums]
    weights = [mm.args[-1] for mm, _ in matmuls]
    gathered, *results = edit.call(torch.ops.minitp.all_gather_matmul.default, rows, weights, group, None, others)
    for (mm, dim), y in zip(matmuls, results, strict=False):
        y = edit.from_rank_order(y, shard, size, dim)
        edit.replace(mm, edit.call(aten.add.Tensor, y, mm.args[0]) if mm.target is aten.addmm.default else y)
    for (mm, _), total in zip(sums, results[len(matmuls) :], strict=True):
        edit.replace(mm, total)

    whole = edit.call(aten.reshape.default, gathered, [-1, *edit.sizes(shard)[1:]])  # for whatever else uses it
    outcomes = [Outcome.of(gather, len(matmuls) + len(sums)) for gather in gathers]
    for wait in waits:
        edit.replace(wait, whole)
    for gather in gathers:
        edit.graph.erase_node(gather)
    return outcomes


def views_of(node: Node, size: int, dim: int) -> Iterator[tuple[Node, int]]:
    """Every tensor that holds just the gathered rows, with the dimension along which the ranks' rows are joined."""
    yield node, dim
    for user in node.users:
        if is_view(user):
            yield from views_of(user, size, dim)
        elif dim == 0 and node.target is collectives.wait_tensor.default:
            for cat in {cat for piece in user.users for cat in piece.users}:
                if (found := rejoined_along(cat, size)) and found[:2] == (node, 0):
                    yield from views_of(cat, size, found[2])


def fuse_scatter(edit: Editor, scatter: Node) -> Outcome:
    partial, reduction, size, group = arguments(scatter)
    (wait,), dim = scatter.users, 0
    if (found := rejoined_along(unviewed(partial), size)) and found[2] == 0:
        partial, dim, _ = found
    terms = list(terms_of(partial))
    if strangers := {short_name(term) for term in terms if term.target not in MATMULS or term.kwargs}:
        return Outcome.of(scatter, why_not=f"its input comes from {', '.join(sorted(strangers))}, and not a matmul")
    if reduction not in ("sum", "avg"):
        return Outcome.of(scatter, why_not=f"it takes the {reduction}, and the fused op only a sum or a mean")
    if shared := edit.used_elsewhere(terms, scatter):
        return Outcome.of(scatter, why_not=f"{short_name(shared)} needs the partial result too")
    if any(term.target is aten.addmm.default and value(term.args[0]).dim() != 1 for term in terms):
        return Outcome.of(scatter, why_not="the matmul's bias is not a vector")

    xs = [edit.to_rank_order(term.args[-2], partial, size, dim) for term in terms]
    weights = [term.args[-1] for term in terms]
    for x, term in list(zip(xs, terms, strict=True)):
        if term.target is aten.addmm.default:  # the bias is partial too, and is one more matmul: ones @ bias
            xs.append(edit.ones_column(x))
            weights.append(edit.call(aten.reshape.default, term.args[0], [1, -1]))
    # Weight gradients, x^T @ other, need no communication, and can run while the last pieces travel.
    is_ready = edit.needs_none_of([scatter])
    meanwhile = [
        mm
        for x in dict.fromkeys(arguments(term)[-2] for term in terms)
        for transposed in filter(is_transpose, x.users)
        for mm in transposed.users
        if mm.target is aten.mm.default and mm.args[0] is transposed and is_ready(mm.args[1]) and mm not in terms
    ]

    scale, lefts, rights = 1 / size if reduction == "avg" else 1.0, *([mm.args[i] for mm in meanwhile] for i in (0, 1))
    op = torch.ops.minitp.matmul_reduce_scatter.default
    y, *products = edit.call(op, xs, weights, group, None, scale, lefts, rights)
    for mm, product in zip(meanwhile, products, strict=True):
        edit.replace(mm, product)
    outcome = Outcome.of(scatter, len(terms) + len(meanwhile))
    edit.replace(wait, edit.call(aten.reshape.default, y, [-1, *edit.sizes(scatter.args[0])[1:]]))
    edit.graph.erase_node(scatter)
    return outcome


def terms_of(node: Node) -> Iterator[Node]:
    """The terms of a sum in which nothing is broadcast."""
    node = unviewed(node)
    is_sum = node.target is aten.add.Tensor and not node.kwargs and all(isinstance(x, Node) for x in node.args)
    if is_sum and all(is_like(x, node) for x in node.args):
        for term in arguments(node):
            yield from terms_of(term)
    else:
        yield node
