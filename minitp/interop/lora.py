"""PEFT's LoRA on split layers. The adapters stay whole on every rank, so PEFT saves and loads them as it always does.

minitp does not import PEFT. A hook of torch's tells it when PEFT takes hold of a model or a layer.
"""

import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..model import randomness
from ..model.layers import ColumnLinear, RowLinear, SplitLayer, SplitLinear
from ..model.state import Place
from ..ranks.eager import eager
from ..stages.collectives import SumGradients
from .agreement import check_same_values
from .conversion import is_conv1d
from .hugging_face import real_input


def install() -> None:
    register_module_module_registration_hook(_notice)


def is_lora(module: object) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def _notice(parent: Any, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(child, SplitLayer):
        if not is_lora(parent) or not isinstance(child, ColumnLinear | RowLinear):
            raise TypeError(f"of PEFT's adapters, minitp splits only LoRA on linears, not {type(parent).__module__}.")
        parent.completes_gradients, parent.checked_adapters = True, set()
        parent.forward, parent.merge = types.MethodType(_forward, parent), types.MethodType(_merge, parent)
        parent.get_delta_weight = types.MethodType(_delta_weight, parent)
    elif name == "model" and (type(parent).__module__, type(parent).__name__) == (
        "peft.tuners.lora.model",
        "LoraModel",
    ):
        parent._create_new_module = types.MethodType(_new_layer, parent)
        parent._pre_injection_hook = _name_all_linears


def _name_all_linears(model: Any, config: Any, adapter: str) -> None:
    """PEFT's "all-linear" would pass ours by. Like it, this leaves the output head out."""
    if config.target_modules == "all-linear" and any(isinstance(each, SplitLinear) for each in model.modules()):
        head = (
            model.get_output_embeddings()
            if hasattr(model, "get_output_embeddings")
            else getattr(model, "lm_head", None)
        )
        modules = ((name, each) for name, each in model.named_modules() if each is not head)
        config.target_modules = {
            name for name, each in modules if isinstance(each, nn.Linear | SplitLinear) or is_conv1d(each)
        }


def _new_layer(tuner: Any, config: Any, adapter: str, target: nn.Module, **options: Any) -> nn.Module:
    """PEFT wraps an nn.Linear of the whole size that has no values, and then ours takes its place."""
    create = type(tuner)._create_new_module
    if not isinstance(target, ColumnLinear | RowLinear):
        return create(config, adapter, target, **options)
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal") or config.use_dora:
        raise ValueError("DoRA, and init_lora_weights that read the weight, need the whole matrix: use plain LoRA.")
    whole = nn.Linear(target.in_features, target.out_features, device="meta")
    whole.weight = nn.Parameter(target.weight.new_zeros(()).expand(whole.weight.shape))
    config.fan_in_fan_out = False
    layer = create(config, adapter, whole, **options)
    layer.base_layer = target
    return layer


@eager
def _forward(layer: Any, x: Tensor) -> Tensor:
    """y = base(x) + scale * dropout(x) @ A^T @ B^T. The stage multiplies by whichever of the two is split like base."""
    base = layer.base_layer
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    names = [] if layer.disable_adapters or layer.merged else [n for n in layer.active_adapters if n in layer.lora_A]
    updates = [_update(layer, name, real_input(x)) for name in names]
    y = base(x)
    return sum(updates, y).to(y.dtype)


def _update(layer: Any, name: str, x: Tensor) -> Tensor:
    base, a, b = layer.base_layer, layer.lora_A[name].weight, layer.lora_B[name].weight
    stage, place = base.stage, base.place("weight")
    if name in layer.lora_variant or layer.lora_B[name].bias is not None:
        raise ValueError(f"the adapter {name!r} is a variant of LoRA, or has lora_bias. minitp splits only plain LoRA.")
    if name not in layer.checked_adapters:
        check_same_values([a, b], stage.group, f"the LoRA adapter {name!r}")
        layer.checked_adapters.add(name)

    def summed(weight: Tensor, is_partial: bool = True) -> Tensor:
        return SumGradients.apply(weight, stage.group_for_collectives) if is_partial else weight

    def share_of(weight: Tensor, dim: int) -> Tensor:
        return Place(dim, *place[1:]).take(summed(weight)).T

    splits_outputs = base.splits_outputs
    is_split = stage.splits_tokens or not splits_outputs
    if not is_split:
        randomness.join(stage.group)
    with randomness.forked(stage.group, is_split):
        x = base.tokens_first(layer.lora_dropout[name](x.to(a.dtype)))
    if splits_outputs:
        low, share = x @ summed(a, stage.splits_tokens).T, share_of(b, 0)
        y = stage.row(low, share) if isinstance(base, RowLinear) else stage.column(low, [share])[0]
    else:
        y = stage.row(x, share_of(a, 1)) @ summed(b, stage.splits_tokens).T
    return layer.scaling[name] * base.tokens_back(y)


def _delta_weight(layer: Any, name: str) -> Tensor:
    """This rank's shard of it."""
    base, whole = layer.base_layer, layer.scaling[name] * layer.lora_B[name].weight @ layer.lora_A[name].weight
    return base.place("weight").take(whole.T if base.is_transposed else whole)


@torch.no_grad()
def _merge(layer: Any, *args: Any, **kwargs: Any) -> None:
    if layer.lora_variant:
        raise ValueError("minitp merges only plain LoRA.")
    type(layer).merge(layer, *args, **kwargs)
