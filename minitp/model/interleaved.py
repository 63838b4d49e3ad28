"""The Llama's forward pass as microbatches: `llama.py`'s layers, with a turn for the others at every transfer."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ..stages.autograd import autocast
from ..stages.fused import FusedStage
from ..stages.microbatches import Scheduler, Turns
from .cache import EarlierTokens
from .layers import ColumnLinear, RMSNorm, RowLinear
from .layout import Split
from .loss import loss_terms, token_losses
from .step_parameters import StepParameters

if TYPE_CHECKING:
    from .llama import Block, Llama

Mix = Callable[..., Tensor]  # what lies between a sub-block's projections: attention, or the activation


def cut(seq: int, batch: int, count: int, size: int) -> tuple[int, list[int]]:
    """The dimension of [seq, batch] to cut, and the microbatches' lengths along it. There may be fewer than `count`.

    With too few sequences, each gets a range of every sequence's tokens, which the ranks can share out evenly.
    """
    dim, unit, units = (1, 1, batch) if batch >= min(count, seq // size) else (0, size, seq // size)
    return dim, [unit * len(span) for span in Split.even(units, min(count, units)).spans]


class Interleaved:
    """One forward pass on `tokens` [seq, batch], whose length the ranks divide."""

    def __init__(self, model: "Llama", tokens: Tensor, count: int) -> None:
        assert isinstance(model.stage, FusedStage)
        self.decoder, self.head, self.stage, self.tokens = model.model, model.lm_head, model.stage, tokens
        self.dim, self.lengths = cut(tokens.shape[0], tokens.shape[1], count, self.stage.group.size)
        self.scheduler = Scheduler(self.stage)
        self.parameters = StepParameters(
            [*([x] for x in self.decoder.layers), [self.decoder.norm, self.head]], self.scheduler
        )
        cos, sin = self.decoder.rotation(0, len(tokens), self.decoder.embed_tokens.weight.dtype)
        starts = accumulate(self.lengths, initial=0)
        self.rotations = [
            (cos, sin) if self.dim else (cos[start : start + length], sin[start : start + length])
            for start, length in zip(starts, self.lengths, strict=False)
        ]
        self.masks: dict[object, Tensor] = {}

    def logits(self) -> Tensor:
        """[seq, batch, vocab/tp]"""
        return torch.cat(self._run(lambda index, x: self._head(x)), self.dim)

    def summed_loss(self, labels: Tensor) -> Tensor:
        """A sum, and not a mean of means: the microbatches differ in how many of their labels count."""
        pieces = labels.split(self.lengths, self.dim)
        return torch.stack(self._run(lambda index, x: self._loss(x, pieces[index]))).sum()

    def _run(self, finish: Callable[[int, Tensor], Turns[Tensor]]) -> list[Tensor]:
        scheduler, layers = self.scheduler, range(len(self.decoder.layers))
        embedded = list(self.decoder.embed_tokens.look_up(self.tokens).split(self.lengths, self.dim))  # partial
        self.parameters.reach(0)
        if not (self.decoder.recompute and torch.is_grad_enabled()):

            def microbatch(index: int, x: Tensor, cache: EarlierTokens) -> Turns[Tensor]:
                x = yield from scheduler.scatter(x)
                for layer in layers:
                    x = yield from self._block(layer, index, x, cache)
                return (yield from finish(index, x))

            microbatches = [*map(microbatch, range(len(embedded)), embedded, self._caches())]
            del embedded
            return scheduler.interleave(microbatches)

        # A checkpoint runs again by itself, so the microbatches meet after every block.
        xs = scheduler.interleave([scheduler.scatter(embedded.pop(0)) for _ in self.lengths])
        with set_checkpoint_early_stop(False):  # which would leave transfers in flight
            for layer in layers:
                self.parameters.reach(layer)
                xs = checkpoint(partial(self._block_of_all, layer), *xs, use_reentrant=False)
        return scheduler.interleave([*map(finish, range(len(xs)), xs)])

    def _block_of_all(self, layer: int, *xs: Tensor) -> list[Tensor]:
        return self.scheduler.interleave([*map(partial(self._block, layer), range(len(xs)), xs, self._caches())])

    def _block(self, layer: int, index: int, x: Tensor, cache: EarlierTokens) -> Turns[Tensor]:
        self.parameters.reach(layer)
        block = cast("Block", self.decoder.layers[layer])
        attention, mlp = block.self_attn, block.mlp
        attend = partial(attention.mix, rotation=self.rotations[index], cache=cache, apply=self._norm)
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        x = yield from self._sub_block(x, block.input_layernorm, qkv, attend, attention.o_proj)
        gate_up = mlp.gate_proj, mlp.up_proj
        return (yield from self._sub_block(x, block.post_attention_layernorm, gate_up, mlp.mix, mlp.down_proj))

    def _sub_block(
        self, x: Tensor, norm: RMSNorm, columns: tuple[ColumnLinear, ...], mix: Mix, row: RowLinear
    ) -> Turns[Tensor]:
        """Three turns: the norm, the column projections, and the rest.

        A microbatch's scatter and its next gather have only a norm between them. The middle `yield` gives another
        microbatch one piece of work for each of the two.
        """
        ys = yield from self._columns(x, norm, columns)  # [seq, batch, N/tp]
        yield
        (partial,) = self.scheduler.linear(mix(*ys), [self.parameters[row, "weight"]])  # [seq, batch, dim]
        return x + self._biased((yield from self.scheduler.scatter(partial)), row)  # [seq/tp, batch, dim]

    def _columns(self, x: Tensor, norm: RMSNorm, columns: tuple[ColumnLinear, ...]) -> Turns[list[Tensor]]:
        shard = autocast(self._norm(norm, x))
        gathered = yield from self.scheduler.gather(shard)
        weights = [self.parameters[column, "weight"] for column in columns]
        ys = self.scheduler.linear(gathered, weights, shard if self.stage.regather else None)
        return [*map(self._biased, ys, columns)]

    def _head(self, x: Tensor) -> Turns[Tensor]:
        self.parameters.reach(len(self.decoder.layers))
        return (yield from self._columns(x, self.decoder.norm, (self.head,)))[0]

    def _loss(self, x: Tensor, labels: Tensor) -> Turns[Tensor]:
        ours = loss_terms((yield from self._head(x)), labels, self.decoder.embed_tokens.words)  # [2, seq, batch, 1]
        arrival = self.stage.start_gather(ours[None])
        yield
        terms = [*arrival()]
        terms[self.stage.group.rank] = ours  # all ranks go on alike, so each needs the gradient of its own terms only
        return token_losses(torch.cat(terms, -1), labels).sum()

    def _norm(self, norm: RMSNorm | nn.Identity, x: Tensor) -> Tensor:
        return norm.normalise(x) * self.parameters[norm, "weight"] if isinstance(norm, RMSNorm) else x

    def _biased(self, y: Tensor, linear: ColumnLinear | RowLinear) -> Tensor:
        return y if linear.bias is None else y + self.parameters[linear, "bias"]

    def _caches(self) -> list[EarlierTokens]:
        """Where they are ranges of tokens, each microbatch hands its keys and values on to the next."""
        return EarlierTokens.chain(len(self.lengths), self.dim == 0, self.masks)
