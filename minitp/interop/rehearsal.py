"""Run a user's modules, split or unsharded, so that nothing is left of it: no hook runs, and no state changes."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from .. import torch_internals
from ..model import lora, randomness
from ..model.first_backward import FirstBackward
from ..ranks import Group
from ..shards import Shard
from ..shards.tensor import is_dtensor, whole
from .comparison import Run, floats_in
from .from_linear import ColumnLinear, _FromLinear

_DROPOUT_RATES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}  # the place of `dropout_p`


@dataclass
class Ours:
    """A forward hook that is a part of the split computation, and so runs in a rehearsal too."""

    hook: Callable[..., Any]
    is_after: bool = False

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)


class _Whole(Shard):
    """A parameter of the unsharded side. It is gathered where it is used."""

    def to_local(self) -> Tensor:
        return self.full_tensor()


@contextmanager
def rehearsing(
    modules: dict[str, nn.Module], is_split: bool, cast: Callable[..., Tensor], group: Group
) -> Iterator[tuple[Run, dict[str, Tensor]]]:
    """Meanwhile each module works on a copy of its attributes. It gives a Run, and the parameters' copies."""
    run, leaves, copies = Run([], {}, {}), dict[str, Tensor](), dict[int, Any]()
    modules = {name: each for name, each in modules.items() if not isinstance(each, torch.jit.ScriptModule)}
    names = {id(x): path for name, each in modules.items() for path, x in each.named_parameters(name, recurse=False)}
    originals = {name: vars(module) for name, module in modules.items()}
    for layer in modules.values():
        if isinstance(layer, ColumnLinear) and not is_split:
            copies[id(layer.parts)] = layer.whole_parts  # wherever the user has kept this list

    def duplicate(name: str, value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, Tensor):
            is_parameter = isinstance(value, nn.Parameter)
            copies[id(value)] = _leaf(value, is_split, cast) if is_parameter else cast(value.detach()).clone()
            leaves.update({names.get(id(value), name): copies[id(value)]} if is_parameter else {})
        elif isinstance(value, list | dict):
            copies[id(value)] = twin = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if (new := duplicate(name, item)) is not item:
                    twin[key] = new
        return copies.get(id(value), copy.copy(value) if isinstance(value, set) else value)

    generators = {torch.default_generator, randomness.generator_of(group) or torch.default_generator}
    states = [each.get_state() for each in generators], random.getstate(), numpy.random.get_state()
    try:
        for name, module in modules.items():
            module.__dict__ = {key: duplicate(key, value) for key, value in originals[name].items()}
            _prepare(module, is_split)
            torch_internals.replace_call(module, partial(_call, name, module, is_split, run))
        with _NoRandomness(generators):
            yield run, {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        run.gradients |= {name: leaf.grad for name, leaf in leaves.items()}
        for name, module in modules.items():
            run.buffers |= dict(module.named_buffers(name, recurse=False))
    finally:
        for name, module in modules.items():
            module.__dict__ = originals[name]
        randomness.join(group)
        for generator, state in zip(generators, states[0], strict=True):
            generator.set_state(state)
        random.setstate(states[1])
        numpy.random.set_state(states[2])


def _leaf(parameter: Tensor, is_split: bool, cast: Callable[..., Tensor]) -> Tensor:
    """Frozen parameters get gradients too, since they may be trained later. What FSDP has cut is gathered."""
    values = whole(parameter.local if isinstance(parameter, Shard) else parameter).detach()
    values = cast(values, is_dtensor(parameter)).clone()
    leaf: Any = nn.Parameter(
        Shard(values, parameter.sharding) if isinstance(parameter, Shard) else values, values.is_floating_point()
    )
    if isinstance(leaf, Shard) and not is_split:
        leaf.__class__ = _Whole
    return leaf


def _prepare(module: Any, is_split: bool) -> None:
    if isinstance(module, _FromLinear):
        module._originals, module._first_backward = {}, FirstBackward()
        if not is_split:  # under a checkpoint, so that only one layer's whole weight exists at a time
            vars(module)["forward"] = partial(
                checkpoint, _linear, module, use_reentrant=False, preserve_rng_state=False
            )
    elif lora.is_lora(module) and not is_split:
        vars(module).pop("forward", None)
    elif (inner := torch_internals.uncompiled(module)) is not module:
        vars(module)["forward"] = inner


def _linear(layer: _FromLinear, x: Tensor) -> Tensor:
    weight, bias = (each.full_tensor() if isinstance(each, Shard) else each for each in (layer.weight, layer.bias))
    return F.linear(x, weight.T if layer.is_transposed else weight, bias)


def _call(name: str, module: nn.Module, is_split: bool, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    for hook in torch_internals.forward_hooks(module):
        if type(hook).__module__.startswith("torch.nn.utils."):  # pruning and the weight norms make the weight in one
            hook(module, args)
    hooks = [hook for hook in torch_internals.forward_hooks(module) if is_split and isinstance(hook, Ours)]
    for hook in (hook for hook in hooks if not hook.is_after):
        args, kwargs = hook(module, args, kwargs) or (args, kwargs)
    result = module.forward(*args, **kwargs)
    for hook in (hook for hook in hooks if hook.is_after):
        hook(module, args, kwargs, result)
    for y in floats_in(result)[:1]:
        run.modules.setdefault(name, (module, y.detach()))
    return result


class _NoRandomness(TorchFunctionMode):
    """A rank cannot draw its share of the unsharded side's numbers. So dropout is off, and any other draw is 0.5."""

    def __init__(self, generators: set[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__deepcopy__":  # of an argument such as a KV cache. torch would copy only a leaf.
            return args[0].detach().clone()
        if name == "register_hook":
            return func(args[0], lambda grad: None)
        if "dropout" in name:
            return args[0]
        if (place := _DROPOUT_RATES.get(name)) is not None:
            kwargs.pop("dropout_p", None)
            args = (*args[:place], 0.0, *args[place + 1 :]) if len(args) > place else args
        if name == "__get__":
            return func(*args)
        kwargs.pop("generator", None)
        before = [generator.get_state() for generator in self._generators]
        result = func(*args, **kwargs)
        if not all(map(torch.equal, before, (generator.get_state() for generator in self._generators))):
            torch_internals.tree_map_only(Tensor, lambda x: x.detach().fill_(0.5), result)
        return result
