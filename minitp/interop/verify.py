"""`minitp.verify`: compare a whole split model with an unsplit copy of it."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..model.layers import SplitLayer
from ..model.unsplit import group_of, named_parameters
from ..ranks import Group
from ..shards.tensor import is_dtensor
from ..stages.library import find_group
from .comparison import Comparison, Run, floats_in, tolerance_for, upstream_gradients
from .first_step import replacing_first_step


def verify(
    split: nn.Module, whole: nn.Module, /, *inputs: Any, tolerance: float | None = None, **keywords: Any
) -> float:
    """Call both models with the inputs, and compare their weights, outputs and all gradients. Every rank calls it.

    Returns the largest relative error. If one on any rank is above `tolerance`, all raise an AssertionError that names
    the first module that differs, and the likely cause. The models' `.grad`s are left as they were.
    """
    if not isinstance(split, nn.Module) or not isinstance(whole, nn.Module) or split is whole:
        raise TypeError("verify takes the split model, then an unsplit copy of it, and then their inputs.")
    group, (parts, wanted) = _group(split), map(_parameters, (split, whole))
    usual = tolerance_for([x.dtype for x in wanted.values()], group)
    comparison = Comparison(group, usual if tolerance is None else tolerance)
    if odd := sorted(parts.keys() ^ wanted.keys()):
        cause = "A tied weight has been untied, or the models are not the same."
        _fail(f"only the {'split' if odd[0] in parts else 'unsplit'} model has the parameter {odd[0]}. {cause}")
    for name, parameter in parts.items():
        if problem := comparison.problem(parameter, wanted[name]):
            _fail(f"the parameter {name} {problem}. Copy the model before you split it, and train neither.")

    with replacing_first_step(split):
        ours, theirs = (_run(model, inputs, keywords) for model in (split, whole))
        if not theirs.outputs:
            _fail("the models give no floating-point tensor.")
        if difference := comparison.difference(ours, theirs):
            drops = (each for each in split.modules() if each.training and "Drop" in type(each).__name__)
            has_dropout = any(getattr(each, "p", 1) for each in drops)
            _fail(f"{difference} Its dropout draws other masks: compare after .eval()." if has_dropout else difference)
    return comparison.largest


def _fail(text: str) -> NoReturn:
    raise AssertionError(f"the split model differs from the unsplit one: {text}")


def _group(model: nn.Module) -> Group:
    """Of a model with minitp's layers, or of one that PyTorch has split."""
    meshes = [parameter.device_mesh for parameter in model.parameters() if is_dtensor(parameter)]  # type: ignore[attr-defined]
    if not meshes or any(isinstance(layer, SplitLayer) for layer in model.modules()):
        return group_of(model)
    return find_group(meshes[0].get_group(meshes[0].ndim - 1).group_name)


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    return dict(named_parameters(torch_internals.uncompiled(model)))


def _run(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Run:
    def fresh(x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_() if x.is_floating_point() and x.requires_grad else x

    inputs, keywords = torch_internals.tree_map_only(Tensor, fresh, (inputs, keywords))
    leaves = {f"input {place}": x for place, x in enumerate(floats_in((inputs, keywords))) if x.requires_grad}
    leaves |= _parameters(model)
    names, run = {module: name for name, module in model.named_modules()}, Run([], {}, {})

    def note(module: nn.Module, args: object, result: object) -> None:
        for x in floats_in(result)[:1]:
            run.modules.setdefault(names[module], (module, x.detach().clone()))

    hooks = [each.register_forward_hook(note) for each in names if torch_internals.uncompiled(model) is model]
    before = {name: leaf.grad for name, leaf in leaves.items()}
    try:
        for leaf in leaves.values():
            leaf.grad = None
        with torch.enable_grad():
            outputs = floats_in(model(*inputs, **keywords))
            trained = [y for y in outputs if y.requires_grad]
            torch.autograd.backward(trained, upstream_gradients(trained))
        return Run([y.detach() for y in outputs], run.modules, {name: leaf.grad for name, leaf in leaves.items()})
    finally:
        for hook in hooks:
            hook.remove()
        for name, leaf in leaves.items():
            leaf.grad = before[name]
