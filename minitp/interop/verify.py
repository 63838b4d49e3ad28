"""`minitp.verify`: compare a split model with the unsplit one, and say where and why they part."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.layers import SplitLayer
from ..model.state import is_dtensor
from ..model.unsplit import Shard, shards
from ..ranks import Group
from ..stages.library import find_group

_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3}  # transformers' norms are in float32 whatever the dtype
_HALF_TOLERANCE = 0.05


@dataclass
class _Run:
    outputs: list[Tensor]
    modules: dict[str, Tensor]  # each one's first output, in the order in which they end
    gradients: dict[str, Tensor | None]


def verify(
    split: nn.Module, whole: nn.Module, /, *inputs: Any, tolerance: float | None = None, **keywords: Any
) -> float:
    """Call both models with the inputs, and compare their weights, outputs and all gradients. Every rank calls it.

    Returns the largest relative error. If one on any rank is above `tolerance`, all raise an AssertionError that names
    the first module that differs, and the likely cause. The models' `.grad`s are left as they were.
    """
    if not isinstance(split, nn.Module) or not isinstance(whole, nn.Module) or split is whole:
        raise TypeError("verify takes the split model, then an unsplit copy of it, and then their inputs.")
    parts = {shard.name.removeprefix("_orig_mod."): shard for shard in _shards(split)}
    wanted, group = dict(whole.named_parameters()), next(iter(parts.values())).group
    dtype = torch.get_autocast_dtype(group.device.type) if torch.is_autocast_enabled(group.device.type) else None
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(dtype or x.dtype, _HALF_TOLERANCE) for x in wanted.values())
    comparison = _Comparison(group, tolerance)

    if odd := sorted(parts.keys() ^ wanted.keys()):
        cause = "A tied weight has been untied, or the models are not the same."
        comparison.fail(
            f"only the {'split' if odd[0] in parts else 'unsplit'} model has the parameter {odd[0]}. {cause}"
        )
    for name, shard in parts.items():
        if problem := comparison.problem(shard.whole(shard.parameter), wanted[name]):
            comparison.fail(f"the parameter {name} {problem}. Copy the model before you split it, and train neither.")

    ours, theirs = (_run(model, inputs, keywords) for model in (split, whole))
    if len(ours.outputs) != len(theirs.outputs) or not theirs.outputs:
        comparison.fail(f"the models give {len(ours.outputs)} and {len(theirs.outputs)} floating-point tensors.")
    for pair in zip(ours.outputs, theirs.outputs, strict=True):
        if problem := comparison.problem(*pair):
            comparison.fail(f"the output {problem}. {_first_wrong_module(comparison, split, ours, theirs)}")

    # A gradient that is zero in theory, such as that of the keys' bias, is only rounding in practice.
    floor = 1e-3 * max((float(grad.norm()) for grad in theirs.gradients.values() if grad is not None), default=0.0)
    for name, expected in reversed(theirs.gradients.items()):  # roughly the order of backward
        found = ours.gradients[name]
        if any(group.control.agree(f"the gradient of {name}", int((found is None) != (expected is None)))):
            comparison.fail(f"{name} gets a gradient in only one of the models. It is frozen there, or passed by.")
        if found is not None and expected is not None:
            found = parts[name].whole(found) if name in parts else found
            if problem := comparison.problem(found, expected, floor):
                comparison.fail(f"the gradient of {name} {problem}. {_gradient_cause(comparison, found, expected)}")
    return comparison.largest


def _shards(model: nn.Module) -> Iterator[Shard]:
    """Of a model with minitp's layers, or of one that PyTorch has split."""
    meshes = [parameter.device_mesh for parameter in model.parameters() if is_dtensor(parameter)]  # type: ignore[attr-defined]
    if not meshes or any(isinstance(layer, SplitLayer) for layer in model.modules()):
        return shards(model)
    group = find_group(meshes[0].get_group(meshes[0].ndim - 1).group_name)
    return (Shard(name, parameter, group, 0, None, None) for name, parameter in model.named_parameters())


def _tensors(result: object) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point())
    return [leaf.full_tensor() if is_dtensor(leaf) else leaf for leaf in leaves]  # type: ignore[attr-defined]


def _run(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> _Run:
    def fresh(x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_() if x.is_floating_point() and x.requires_grad else x

    inputs, keywords = tree_map_only(Tensor, fresh, (inputs, keywords))
    leaves = {f"input {place}": x for place, x in enumerate(_tensors((inputs, keywords))) if x.requires_grad}
    leaves |= {name.removeprefix("_orig_mod."): x for name, x in model.named_parameters()}
    names, seen = {module: name for name, module in model.named_modules() if name}, dict[str, Tensor]()

    def note(module: nn.Module, args: object, result: object) -> None:
        for x in _tensors(result)[:1]:
            seen.setdefault(names[module], x.detach().clone())

    hooks = [] if hasattr(model, "_orig_mod") else [module.register_forward_hook(note) for module in names]
    before = {name: leaf.grad for name, leaf in leaves.items()}
    try:
        for leaf in leaves.values():
            leaf.grad = None
        with torch.enable_grad():
            outputs, generator = _tensors(model(*inputs, **keywords)), torch.Generator().manual_seed(0)
            terms = [(y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in outputs if y.requires_grad]
            torch.autograd.backward(terms)
        return _Run([y.detach() for y in outputs], seen, {name: leaf.grad for name, leaf in leaves.items()})
    finally:
        for hook in hooks:
            hook.remove()
        for name, leaf in leaves.items():
            leaf.grad = before[name]


class _Comparison:
    """Every rank comes to the same verdict."""

    def __init__(self, group: Group, tolerance: float) -> None:
        self.group, self.tolerance, self.largest = group, tolerance, 0.0

    def errors(self, found: Tensor, expected: Tensor, floor: float = 0.0) -> list[float]:
        """On each rank."""
        error = math.inf
        if found.shape == expected.shape:
            a, b = found.detach().cpu().double(), expected.detach().cpu().double()
            scale = max(float(b.nan_to_num(0, 0, 0).norm()), floor, 1e-30)
            error = float((a - b).masked_fill(a == b, 0).norm().nan_to_num(math.inf, math.inf)) / scale
        return [*map(float, self.group.control.share("a comparison in verify", str(error)))]

    def problem(self, found: Tensor, expected: Tensor, floor: float = 0.0) -> str:
        errors = self.errors(found, expected, floor)
        self.largest = max(self.largest, *errors)
        if found.shape != expected.shape:
            return f"has the shape {list(found.shape)}, and should have {list(expected.shape)}"
        worst = max(errors)
        return f"is off by {worst:.2g} of its size on rank {errors.index(worst)}" * (worst > self.tolerance)

    def fail(self, text: str) -> None:
        raise AssertionError(f"the split model differs from the unsplit one: {text}")


def _first_wrong_module(comparison: _Comparison, split: nn.Module, ours: _Run, theirs: _Run) -> str:
    """An output that is a shard is gathered. Its features may be in another order, so both sides are sorted."""
    group = comparison.group
    for name in (name for name in ours.modules if name in theirs.modules):
        found, expected = ours.modules[name], theirs.modules[name]
        everything = torch.cat(group.all_gather_uneven(found.flatten(), 0))
        is_shard = len(everything) == expected.numel()
        if not is_shard and len(everything) != group.size * expected.numel():
            continue  # padded, or with heads that ranks share
        if is_shard or found.shape != expected.shape:
            found, expected = (everything if is_shard else found.flatten()).sort()[0], expected.flatten().sort()[0]
        if max(comparison.errors(found, expected)) > comparison.tolerance:
            return f"The first module that differs is {name}. {_module_cause(split.get_submodule(name))}"
    return f"No submodule differs, so the model's own forward does. {_module_cause(split)}"


def _module_cause(module: nn.Module) -> str:
    if module.training and any("Drop" in type(inner).__name__ and getattr(inner, "p", 1) for inner in module.modules()):
        return "Its dropout draws other masks when split: compare after .eval()."
    if isinstance(module, SplitLayer):
        return (
            "Its weights are right, so its input is likely cut wrongly: the column layers before it need `heads`, or "
            "`parts` if they are fused. Or the code between them takes this rank's heads for all heads."
        )
    return "It likely combines tokens or features, of which it sees only this rank's."


def _gradient_cause(comparison: _Comparison, found: Tensor, expected: Tensor) -> str:
    group = comparison.group
    if max(comparison.errors(group.all_reduce(found), expected)) <= comparison.tolerance:
        return (
            "The ranks' gradients add up to the right one. So it sees only this rank's tokens or heads, and is never "
            "summed: put its module in minitp.split_sequence, or give it register_hook(group.all_reduce)."
        )
    if max(comparison.errors(found / group.size, expected)) <= comparison.tolerance:
        return f"It is {group.size} times too large: it was complete already, and has been summed over the ranks."
    return (
        "The outputs are right, so a gradient is summed too often or too seldom after it. Look for a tensor that is "
        "used both inside and outside the split part, or that enters it as a second argument."
    )
