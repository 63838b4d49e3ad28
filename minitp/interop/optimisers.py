"""Make torch's optimisers and its GradScaler safe for split parameters. Optimisers without any are left alone."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..model.layers import SplitLayer, split_parameters
from ..model.state import for_loading, for_saving, is_labelled
from ..ranks.eager import eager

# By name, so that those of other libraries are caught too.
_NOT_ELEMENTWISE = ("muon", "adafactor", "lbfgs", "shampoo", "soap", "lamb", "lars", "galore", "novograd", "prodigy")


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    # GradScaler has no hook, and FSDP's own scaler overrides this same method for the same reason.
    torch.amp.GradScaler._unscale_grads_ = _with_agreement(torch.amp.GradScaler._unscale_grads_)  # type: ignore[method-assign]


def _split_in(optimiser: Optimizer) -> dict[int, tuple[Tensor, SplitLayer, str]]:
    """By their numbers in the optimiser's state dict."""
    split = split_parameters()
    parameters = (parameter for group in optimiser.param_groups for parameter in group["params"]) if split else ()
    return {number: (each, *split[id(each)]) for number, each in enumerate(parameters) if id(each) in split}


@eager
def _before_step(optimiser: Optimizer, args: object, kwargs: object) -> None:
    if not (split := _split_in(optimiser)):
        return
    kind = type(optimiser).__name__
    if any(name in base.__name__.lower() for base in type(optimiser).__mro__ for name in _NOT_ELEMENTWISE):
        raise ValueError(
            f"{kind} looks at a whole matrix, but each rank holds only a shard of one, so its update would be wrong. "
            "Use an optimiser that works element by element, such as AdamW or SGD, for the split parameters."
        )
    if _label_state not in optimiser._optimizer_state_dict_post_hooks.values():
        optimiser.register_state_dict_post_hook(_label_state)
    for parameter, layer, name in split.values():  # what load_state_dict has put there
        state = optimiser.state.get(parameter, {})
        for key in [key for key, x in state.items() if is_labelled(x)]:
            state[key] = for_loading(state[key], parameter, layer.place(name), f"{kind}'s {key}", layer.stage.group)


def _label_state(optimiser: Optimizer, state_dict: dict[str, Any]) -> None:
    for number, (parameter, layer, name) in _split_in(optimiser).items():
        if number in state_dict["state"]:
            state_dict["state"][number] = {
                key: for_saving(x, layer.place(name)) if _is_like(x, parameter) else x
                for key, x in state_dict["state"][number].items()
            }


def _is_like(x: object, parameter: Tensor) -> bool:
    return isinstance(x, Tensor) and x.shape == parameter.shape and not is_labelled(x)


def _with_agreement(unscale: Any) -> Any:
    """An overflow may lie in one rank's shard only. Then all ranks have to skip the step, and lower the scale."""

    @functools.wraps(unscale)
    def agreeing(scaler: object, optimiser: Optimizer, *args: Any, **kwargs: Any) -> Any:
        found = unscale(scaler, optimiser, *args, **kwargs)
        for group in dict.fromkeys(layer.stage.group for _, layer, _ in _split_in(optimiser).values()):
            for overflowed in found.values():
                overflowed.copy_(group.all_reduce(overflowed.to(group.device), "max"))
        return found

    return agreeing
