"""Time whole training steps of one model, in several configurations and beside the floor."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..bench.baselines import without_transfers
from ..bench.timing import FLOOR
from ..model import load_model
from ..model.llama import Llama
from ..ranks import Group, Ranks
from ..ranks.timing import interleave
from ..shards import Shard
from .measure import rounds


def time_steps(
    ranks: Ranks, source: str | os.PathLike[str], tokens: Tensor, options: Mapping[str, Mapping[str, Any]]
) -> dict[str, list[float]]:
    """The seconds of five forward and backward passes in float32, for the floor and for each set of `options`.

    Those are `load_model`'s keywords. The models take turns, after a warm-up.
    """

    def run(group: Group) -> dict[str, list[float]]:
        floor = load_model(source, without_transfers(group), "sequence", torch.float32)
        steps = {FLOOR: partial(_step, floor, tokens)}
        for name, keywords in options.items():
            model = load_model(source, group, dtype=torch.float32, **keywords)
            if model.stage.splits_features:  # it has the floor's shards, and one copy of them is enough
                same: Any
                for parameter, same in zip(model.parameters(), floor.parameters(), strict=True):
                    parameter.data = (
                        Shard(same.local, parameter.sharding) if isinstance(parameter, Shard) else same.data
                    )
            steps[name] = partial(_step, model, tokens)
        return {name: times[1:] for name, times in interleave(group, steps, rounds=1 + rounds(5)).items()}

    return ranks.run(run)[0]


def _step(model: Llama, tokens: Tensor) -> None:
    model(tokens, tokens).backward()
    model.zero_grad()
