"""Tensor parallelism for a model of your own: the two layers that replace its `nn.Linear`s.

Shapes are those of the stages that split the sequence, which also need `minitp.split_sequence`.
"""

import sys
from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..model import layers, randomness
from ..model.layout import Split
from ..model.replicated import name_call
from ..ranks import Group
from ..ranks.eager import eager
from ..ranks.errors import describe
from ..ranks.group import check_is_group
from ..stages import Stage, resolve_stage
from ..stages.autograd import autocast
from . import hugging_face
from .agreement import check_replicated, check_same_values
from .conversion import WeightShard, check_convertible, is_conv1d, is_in_a_parent
from .lora import is_lora

_numbers: "WeakKeyDictionary[Group, count[int]]" = WeakKeyDictionary()


class _FromLinear(layers.SplitLinear):
    """What both layers add to the Llama's: their values come from an `nn.Linear`, and tokens may lie along any dim."""

    _token_dim: int | None = None  # `split_sequence` sets it
    _forks = False  # and this, under `megatron`: dropout between a column and a row layer differs by rank

    def __new__(cls, linear: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Given PEFT's LoRA layer, it splits the linear inside, and returns the LoRA layer."""
        if not is_lora(linear):
            return super().__new__(cls)
        linear.base_layer = cls(linear.base_layer, *args, **kwargs)
        return linear

    def _copy_share(self, linear: Any) -> None:
        group = self.stage.group
        if is_conv1d(linear):
            dim, split = self.splits["weight"]
            self.is_transposed, self.splits["weight"] = True, (1 - dim, split)
        for name in ("weight", "bias") if linear.bias is not None else ("weight",):
            whole = getattr(linear, name)
            share = self.place(name).take(whole.detach()) if name in self.splits else whole.detach()
            own = share.to("meta" if whole.is_meta else group.device, copy=True, memory_format=torch.contiguous_format)
            setattr(self, name, nn.Parameter(own, whole.requires_grad))
        self._label = f"converted layer number {next(_numbers.setdefault(group, count(1)))}, a {type(self).__name__}"
        self.register_state_dict_pre_hook(hugging_face.refuse_save_pretrained)

    def __getattr__(self, name: str) -> Any:
        found: Any = super().__getattr__(name)
        is_watched = name == "weight" and not torch.compiler.is_compiling() and self.stage.group.size > 1
        return found.as_subclass(WeightShard) if is_watched and is_in_a_parent(sys._getframe(1), self) else found

    def tokens_first(self, x: Tensor) -> Tensor:
        return x.movedim(self._token_dim or 0, 0)

    def tokens_back(self, y: Tensor) -> Tensor:
        return autocast(y).movedim(0, self._token_dim or 0).contiguous()  # the dtype and layout that nn.Linear gives

    @eager
    def forward(self, x: Tensor) -> Tensor:
        stage, x = self.stage, hugging_face.real_input(x)
        self._check(x)
        is_column = isinstance(self, ColumnLinear)
        if is_column and not stage.splits_tokens:
            check_replicated(x, stage.group, f"the input of {self._label}")
        else:
            name_call(stage.group, self._label)
        if self._forks and not is_column:
            randomness.join(stage.group)
        y = self.tokens_back(super().forward(self.tokens_first(x)))
        if self._forks and is_column:
            randomness.fork(stage.group)
        return y

    def _check(self, x: Tensor) -> None:
        name, group = type(self).__name__, self.stage.group
        group.check_tensor(x)
        if self.weight.is_meta and group.transport.has_values:
            raise ValueError(f"this {name} is on the meta device. Call to_empty, and load the weights, first.")
        if x.shape[-1:] != (features := self.weight.shape[not self.is_transposed],):
            raise ValueError(
                f"this rank's {name} takes {features} features, but got {describe(x)}. A RowLinear takes "
                "what comes from ColumnLinears, and needs the same `heads` as they have."
            )
        if self.stage.splits_tokens and self._token_dim is None:
            raise RuntimeError(
                f"this {name}'s stage splits the sequence. Call minitp.split_sequence on the module that holds it, "
                "or use stage='megatron'."
            )
        if self.stage.splits_features and group.size > 1:
            hugging_face.refuse_to_collect("attentions", "heads")
        if self.stage.splits_tokens and group.size > 1:
            hugging_face.refuse_to_collect("hidden_states", "tokens")


class ColumnLinear(_FromLinear, layers.ColumnLinear):
    """This rank's share of `linear`'s outputs: [..., seq/tp, inputs] -> [..., seq, outputs/tp]. Every rank makes it.

    `heads` is the number of equal blocks of outputs that must not be cut. `parts` lists the widths of the projections
    that a fused linear holds, such as gate and up. Each is split by itself, and `self.parts` has this rank's widths.
    """

    def __init__(
        self,
        linear: nn.Linear,
        group: Group,
        stage: str | Stage = "async",
        *,
        heads: int | None = None,
        parts: Sequence[int] | None = None,
    ) -> None:
        stage = _checked_stage(linear, group, stage, f"ColumnLinear(heads={heads}, parts={parts})")
        inputs, total = _features(linear)
        parts = [total] if parts is None else parts
        is_widths = isinstance(parts, Sequence) and all(isinstance(width, int) and width > 0 for width in parts)
        if not is_widths or sum(parts) != total:
            raise ValueError(f"parts must be a list of widths that add up to {total}, not {parts!r}.")
        splits = [_split(width, heads, stage) for width in parts]
        widths = [sum(len(split.spans[rank]) for split in splits) for rank in range(group.size)]
        outputs = Split(tuple(range(start, stop) for start, stop in pairwise([0, *accumulate(widths)])))
        super().__init__(stage, inputs, outputs, linear.bias is not None)
        self.parts = [len(split.spans[group.rank]) for split in splits] if stage.splits_features else list(parts)
        if stage.splits_features and len(parts) > 1:  # rank 0's share of every part, then rank 1's, and so on
            rows = torch.arange(total, device="cpu").split(list(parts))
            shares = [part.split([len(span) for span in split.spans]) for part, split in zip(rows, splits, strict=True)]
            self._rows = torch.cat([part[rank] for rank in range(group.size) for part in shares])
        self._copy_share(linear)


class RowLinear(_FromLinear, layers.RowLinear):
    """This rank's share of `linear`'s inputs: [..., seq, inputs/tp] -> [..., seq/tp, outputs]. Every rank makes it.

    `heads` must be that of the ColumnLinears before it.
    """

    def __init__(
        self, linear: nn.Linear, group: Group, stage: str | Stage = "async", *, heads: int | None = None
    ) -> None:
        stage = _checked_stage(linear, group, stage, f"RowLinear(heads={heads})")
        inputs, outputs = _features(linear)
        super().__init__(stage, _split(inputs, heads, stage), outputs, linear.bias is not None)
        self.heads = 0 if heads is None else len(Split.even(heads, group.size).spans[group.rank])
        self._copy_share(linear)


def _split(width: int, heads: int | None, stage: Stage) -> Split:
    size = stage.group.size
    if heads is not None and (not isinstance(heads, int) or heads < 1 or width % heads):
        raise ValueError(f"heads must be a whole number that divides the {width} features, not {heads!r}.")
    if heads is None or not stage.splits_features:
        return Split.even(width, size)
    if heads < size:
        raise ValueError(f"{size} ranks, but only {heads} head{'s' * (heads != 1)} to shard: use at most {heads}.")
    return Split.even(heads, size).times(width // heads)


def _checked_stage(linear: nn.Linear, group: Group, stage: str | Stage, call: str) -> Stage:
    check_convertible(linear)
    check_is_group(group)
    check_same_values(linear.parameters(), group, f"{call} of {describe(linear.weight)}")
    return resolve_stage(stage, group)


def _features(linear: nn.Linear) -> tuple[int, int]:
    """Its inputs and outputs."""
    rows, columns = linear.weight.shape
    return (rows, columns) if is_conv1d(linear) else (columns, rows)
