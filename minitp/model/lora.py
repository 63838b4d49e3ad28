"""PEFT's LoRA on split layers. The adapters stay whole on every rank, so PEFT saves and loads them as it always does.

PEFT takes a split layer for a linear, and wraps it. That wrapper then gets a forward which knows about the ranks.
"""

import types
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..ranks.eager import eager
from ..stages.collectives import SumGradients
from ..stages.microbatches import scheduler_of
from . import randomness
from .agreement import check_same_values
from .layers import ColumnLinear, RowLinear, SplitLayer


class Parent(nn.Module):
    """A module of ours. It sees an adapter being put in, and so can refuse it at once."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            adapt(value)
        super().__setattr__(name, value)


def is_lora(module: object) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def adapt(model: nn.Module) -> None:
    """Finds the adapters that PEFT has put round split layers."""
    layer: Any
    for layer in (each for each in model.modules() if type(each).__module__.startswith("peft.tuners.")):
        if isinstance(base := getattr(layer, "base_layer", None), SplitLayer):
            if not is_lora(layer) or not isinstance(base, ColumnLinear | RowLinear):
                raise TypeError(
                    f"of PEFT's adapters, minitp splits only LoRA on linears, not {type(layer).__module__}."
                )
            if layer.lora_variant or any(each.bias is not None for each in layer.lora_B.values()):
                raise ValueError("DoRA, LoRA's other variants and lora_bias need the whole matrix: use plain LoRA.")
            if not hasattr(layer, "checked_adapters"):
                layer.checked_adapters, layer.forward = set(), types.MethodType(_forward, layer)


@eager
def _forward(layer: Any, x: Tensor) -> Tensor:
    """y = base(x) + scale * dropout(x) @ A^T @ B^T. The stage multiplies by whichever of the two is split like base."""
    base = layer.base_layer
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    names = [] if layer.disable_adapters or layer.merged else [n for n in layer.active_adapters if n in layer.lora_A]
    updates = [_update(layer, name, base.real_input(x)) for name in names]
    y = base(x)
    return sum(updates, y).to(y.dtype)


def _update(layer: Any, name: str, x: Tensor) -> Tensor:
    base, a, b = layer.base_layer, layer.lora_A[name].weight, layer.lora_B[name].weight
    stage, sharding, project = base.stage, base.shardings["weight"], scheduler_of(base.stage) or base.stage
    if name not in layer.checked_adapters:
        check_same_values([a, b], stage.group, f"the LoRA adapter {name!r}")
        layer.checked_adapters.add(name)

    def summed(weight: Tensor, is_partial: bool = True) -> Tensor:
        return SumGradients.apply(weight, stage.group_for_collectives) if is_partial else weight

    def share_of(weight: Tensor, dim: int) -> Tensor:
        return replace(sharding, dim=dim).take(summed(weight)).T

    splits_outputs = sharding.dim == base.is_transposed
    is_split = stage.splits_tokens or not splits_outputs
    if not is_split:
        randomness.join(stage.group)
    with randomness.forked(stage.group, is_split):
        x = base.tokens_first(layer.lora_dropout[name](x.to(a.dtype)))
    if splits_outputs:
        low, share = x @ summed(a, stage.splits_tokens).T, share_of(b, 0)
        y = project.row(low, share) if isinstance(base, RowLinear) else project.column(low, [share])[0]
    else:
        y = project.row(x, share_of(a, 1)) @ summed(b, stage.splits_tokens).T
    return layer.scaling[name] * base.tokens_back(y)
