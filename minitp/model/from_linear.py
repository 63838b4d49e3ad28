"""Tensor parallelism for a model of your own: the two layers that replace its `nn.Linear`s.

Shapes are those of the stages that split the sequence, which also need `minitp.split_sequence`.
"""

import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from ..ranks import Group
from ..ranks.eager import eager
from ..ranks.errors import describe
from ..ranks.group import check_is_group
from ..stages import Stage, resolve_stage
from ..stages.autograd import autocast
from . import layers
from .layout import Split


class _FromLinear(layers.SplitLayer):
    """What both layers add to the Llama's: their values come from an `nn.Linear`, and tokens may lie along any dim."""

    _token_dim: int | None = None  # `split_sequence` sets it

    def _copy_share(self, linear: nn.Linear) -> None:
        group = self.stage.group
        for name in ("weight", "bias") if linear.bias is not None else ("weight",):
            whole = getattr(linear, name)
            share = whole.detach()
            if name in self.splits:
                dim, split = self.splits[name]
                span, order = split.spans[group.rank], torch.arange(split.total) if self._rows is None else self._rows
                share = share.index_select(dim, order[span.start : span.stop].to(whole.device))
            setattr(self, name, nn.Parameter(share.to(group.device, copy=True), whole.requires_grad))

    @eager
    def forward(self, x: Tensor) -> Tensor:
        name, group = type(self).__name__, self.stage.group
        group.check_tensor(x)
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(
                f"this rank's {name} takes {self.weight.shape[1]} features, but got {describe(x)}. A RowLinear takes "
                "what comes from ColumnLinears, and needs the same `heads` as they have."
            )
        if self.stage.splits_tokens and self._token_dim is None:
            raise RuntimeError(
                f"this {name}'s stage splits the sequence. Call minitp.split_sequence on the module that holds it, "
                "or use stage='megatron'."
            )
        dim = self._token_dim or 0
        y = super().forward(x.movedim(dim, 0))  # a stage wants the tokens first
        return autocast(y).movedim(0, dim).contiguous()  # the dtype and layout that nn.Linear gives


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
        parts = [linear.out_features] if parts is None else parts
        is_widths = isinstance(parts, Sequence) and all(isinstance(width, int) and width > 0 for width in parts)
        if not is_widths or sum(parts) != linear.out_features:
            raise ValueError(f"parts must be a list of widths that add up to {linear.out_features}, not {parts!r}.")
        splits = [_split(width, heads, stage) for width in parts]
        widths = [sum(len(split.spans[rank]) for split in splits) for rank in range(group.size)]
        outputs = Split(tuple(range(start, stop) for start, stop in pairwise([0, *accumulate(widths)])))
        super().__init__(stage, linear.in_features, outputs, linear.bias is not None)
        self.parts = [len(split.spans[group.rank]) for split in splits] if stage.splits_features else list(parts)
        if stage.splits_features and len(parts) > 1:  # rank 0's share of every part, then rank 1's, and so on
            rows = torch.arange(linear.out_features).split(list(parts))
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
        super().__init__(stage, _split(linear.in_features, heads, stage), linear.out_features, linear.bias is not None)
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
    if not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward:
        raise TypeError(f"expected a plain nn.Linear, not a {type(linear).__name__}.")
    check_is_group(group)
    _check_same_values(list(linear.parameters()), group, f"{call} of {describe(linear.weight)}")
    return resolve_stage(stage, group)


def _check_same_values(parameters: list[nn.Parameter], group: Group, call: str) -> None:
    """Ranks that each drew their own random weights would otherwise train on in silence, as no one model."""
    checksum = 0
    for parameter in parameters:
        if parameter.is_meta:
            raise ValueError("a parameter is on the meta device, and has no values to copy. Load the weights first.")
        checksum = zlib.crc32(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    group.control.agree(
        f"{call}, with checksum {checksum:08x} (all ranks need the same weights: seed them, or load them)"
    )
