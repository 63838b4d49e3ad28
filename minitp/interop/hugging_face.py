"""What transformers' own models need, once their linears are split. minitp does not import transformers."""

import sys
from typing import Any

from torch import nn

from ..ranks.eager import eager


def is_stock_attention(module: nn.Module) -> bool:
    return any(
        base.__module__.startswith("transformers.") and "Attention" in base.__name__ for base in type(module).__mro__
    )


@eager
def show_whole_length(size: int, dim: int, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A pre-hook. Attention takes the sequence's length from its input, which has only this rank's tokens.

    So it gets a tensor of the whole shape that has no values, and the column layers take the shard from that.
    """
    shard = args[0] if args else kwargs["hidden_states"]
    shape = list(shard.shape)
    shape[dim] *= size
    stand_in = shard.detach().new_empty(shape, device="meta")
    stand_in.minitp_tokens = shard
    return ((stand_in, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stand_in})


def refuse_to_collect(name: str, part: str) -> None:
    """transformers collects these with hooks on the layers, and would hand shards out as if they were whole."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if capturing is not None and name in (capturing._active_collector.get() or ()):
        raise ValueError(f"output_{name}=True would give only this rank's {part}. Turn it off, or use stage='naive'.")
