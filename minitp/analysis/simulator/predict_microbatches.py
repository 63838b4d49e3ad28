"""`minitp predict --model --microbatches`: the real scheduler, on the projections of a model's layers.

Microbatches overlap across ops, so whole layers are recorded. The work between the projections costs what it does in
`stage_model.py`, and is recorded as a pass over memory that lasts as long.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...model.interleaved import cut
from ...ranks import Group
from ...stages import Stage
from ...stages.fused import FusedStage
from ...stages.microbatches import Scheduler, Turns
from .stage_model import ATTENTION_BACKWARD, Cost, Job, StageModel


class MicrobatchModel(StageModel):
    def __init__(self, job: Job, make_stage: Callable[[Group], Stage], count: int) -> None:
        super().__init__(job, make_stage)
        seq = self._tokens // job.batch
        dim, lengths = cut(seq, job.batch, count, job.size)
        self._rows = [length * (seq if dim else job.batch) for length in lengths]
        ends = [sum(lengths[: index + 1]) for index in range(len(lengths))]
        # A later range of a sequence's tokens attends to more keys.
        pairs = [self._pairs(end) - self._pairs(end - length) for end, length in zip(ends, lengths, strict=True)]
        self._attention_shares = [each / sum(shares) for shares in [lengths if dim else pairs] for each in shares]
        self._play = cache(self._play_layers)

    def _layer(self) -> tuple[Cost, Cost]:
        """What a second layer adds. But a checkpoint runs alone, so with recomputation each starts and ends idle."""
        if self._job.recompute:
            return self._play(1, False, False), self._play(1, False, True)
        forward, step = (self._play(2, True, each) + -1 * self._play(1, True, each) for each in (False, True))
        return forward, step

    def _embedding_and_head(self) -> tuple[Cost, Cost]:
        if self._job.recompute:
            return self._play(0, True, False), self._play(0, True, True)
        forward, step = self._layer()
        return self._play(1, True, False) + -1 * forward, self._play(1, True, True) + -1 * step

    def _play_layers(self, layers: int, has_ends: bool, backward: bool) -> Cost:
        return self._simulate(partial(self._run, layers=layers, has_ends=has_ends, backward=backward))

    def _run(self, group: Group, layers: int, has_ends: bool, backward: bool) -> object:
        stage, dim, (query, key_value, hidden, vocab) = self._make_stage(group), self._job.model.dim, self._inner
        assert isinstance(stage, FusedStage)
        scheduler, new = Scheduler(stage), partial(torch.empty, dtype=self._dtype, requires_grad=backward)
        passes = {name: cost.gpu for name, cost in self._passes().items()}
        leaves = [new(rows if has_ends else rows // group.size, dim) for rows in self._rows]

        @cache
        def weights(layer: int) -> list[Tensor]:
            """Made when the first microbatch gets to the layer, which is when their gradients are due."""
            block = [(query, dim), *[(key_value, dim)] * 2, (dim, query), *[(hidden, dim)] * 2, (dim, hidden)]
            made = [new(shape) for shape in (block if layer < layers else [(vocab, dim)])]
            leaves.extend(made)
            return [*map(scheduler.defer, made)]

        def microbatch(x: Tensor, attention_share: float) -> Turns[Tensor]:
            share = len(x) * (1 if has_ends else group.size) / self._tokens

            def work(name: str, *xs: Tensor, attention: float = 0.0) -> Tensor:
                seconds = share * passes[name] + attention, 2 * share * passes[name] + ATTENTION_BACKWARD * attention
                return _Work.apply([round(1e9 * self._job.machine.memory_gb_per_s * each) for each in seconds], *xs)

            def columns(x: Tensor, matrices: list[Tensor]) -> Turns[tuple[Tensor, ...]]:
                shard = work("norm", x)
                return scheduler.linear(
                    (yield from scheduler.gather(shard)), matrices, shard if stage.regather else None
                )

            x = (yield from scheduler.scatter(work("lookup", x))) if has_ends else x
            for layer in range(layers):
                q, k, v, o, gate, up, down = weights(layer)
                attend = partial(work, "rope", attention=attention_share * self._attention().gpu)
                for first, mix, last in (([q, k, v], attend, o), ([gate, up], partial(work, "swiglu"), down)):
                    ys = yield from columns(x, first)
                    yield
                    x = yield from scheduler.scatter(*scheduler.linear(mix(*ys), [last]))
            return work("loss", *(yield from columns(x, weights(layers)))) if has_ends else x

        outs = scheduler.interleave([*map(microbatch, leaves.copy(), self._attention_shares)])
        return backward and torch.autograd.grad(outs, leaves, [torch.empty_like(out) for out in outs])


class _Work(torch.autograd.Function):
    """One kernel in each pass, which writes as many bytes as `nbytes` says. The result has the first input's shape."""

    @staticmethod
    def forward(ctx: Any, nbytes: list[int], *xs: Tensor) -> Tensor:
        ctx.nbytes, ctx.shapes = nbytes[1], [x.shape for x in xs]
        xs[0].new_zeros(nbytes[0], dtype=torch.uint8)
        return torch.empty_like(xs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        torch.zeros(ctx.nbytes, dtype=torch.uint8)
        return None, *map(grad.new_empty, ctx.shapes)
