"""A Llama's forward pass and training step, in one stage.

Each projection is the stage's real code, recorded and simulated once. The work between the projections, which no stage
overlaps, is counted from its FLOPs or bytes. The layers are alike, so the rest is addition.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...ranks import Group
from ...stages import Stage
from ...stages.fused import FusedStage
from .hardware import Hardware
from .predict_op import dtype_of, play
from .sizes import Sizes

ATTENTION_BACKWARD = 2.5  # times the forward's FLOPs, since FlashAttention computes the scores again
_STATE_BYTES = 16  # for each parameter: weights, gradients and AdamW's two moments, in float32
_OPTIMISER_BYTES = 28  # that a step reads and writes for each parameter


@dataclass(frozen=True)
class Cost:
    """In seconds."""

    gpu: float = 0.0
    exposed: float = 0.0
    host: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.gpu + other.gpu, self.exposed + other.exposed, self.host + other.host)

    def __rmul__(self, times: float) -> "Cost":
        return Cost(times * self.gpu, times * self.exposed, times * self.host)

    @property
    def time(self) -> float:
        """The host runs ahead, so it only matters when it is the slower of the two."""
        return max(self.gpu, self.host)


@dataclass(frozen=True)
class Job:
    model: Sizes
    machine: Hardware
    size: int
    batch: int
    seq: int
    recompute: bool = False
    gpus: int | None = None
    regather: bool = False  # in the stages that can


class StageModel:
    """The rank that holds the most."""

    def __init__(self, job: Job, make_stage: Callable[[Group], Stage]) -> None:
        model, size = job.model, job.size
        self._job, self._new_stage, self._dtype = job, make_stage, dtype_of(job.machine)
        self._stage = stage = self._make_stage(Group(None, torch.device("cpu"), timeout=1))
        self._tokens = job.batch * (job.seq + -job.seq % size * stage.splits_tokens)
        self._own_tokens = self._tokens // size if stage.splits_tokens else self._tokens
        self._workspace = 0

        per_kv, heads = model.heads // model.kv_heads, math.ceil(model.heads / size)
        kv_heads = max((first + heads - 1) // per_kv - first // per_kv + 1 for first in range(0, model.heads, heads))
        query, key_value = model.heads * model.head_dim, model.kv_heads * model.head_dim
        self._hidden, self._vocab = math.ceil(model.hidden / size), math.ceil(model.vocab / size)
        if stage.splits_features:
            self._query, self._key_value = heads * model.head_dim, min(kv_heads, model.kv_heads) * model.head_dim
            self._inner = self._query, self._key_value, self._hidden, self._vocab  # the widths between projections
        else:
            self._query, self._key_value = math.ceil(query / size), math.ceil(key_value / size)
            self._inner = query, key_value, model.hidden, model.vocab

    def predict(self) -> dict[str, Any]:
        job, model = self._job, self._job.model
        (layer, layer_step), (ends, ends_step) = self._layer(), self._embedding_and_head()
        forward = model.layers * layer + ends
        step = model.layers * (layer_step + job.recompute * layer) + ends_step
        step += self._pass(_OPTIMISER_BYTES * self._own_state() / self._dtype.itemsize)
        return {
            "forward_ms": 1e3 * forward.time,
            "step_ms": 1e3 * step.time,
            "forward_exposed_ms": 1e3 * forward.exposed,
            "step_exposed_ms": 1e3 * step.exposed,
            "host_bound": forward.host > forward.gpu or step.host > step.gpu,
            "memory_bytes": self._memory(),
        }

    def _make_stage(self, group: Group) -> Stage:
        stage = self._new_stage(group)
        if isinstance(stage, FusedStage):
            stage.regather = self._job.regather
        return stage

    def _layer(self) -> tuple[Cost, Cost]:
        """Forward, and forward with backward."""
        dim, (query, _, hidden, _), each = self._job.model.dim, self._inner, self._passes()
        projections = [
            self._projection("column", dim, [self._query, self._key_value, self._key_value]),
            self._projection("row", query, [dim]),
            self._projection("column", dim, [self._hidden, self._hidden]),
            self._projection("row", hidden, [dim]),
        ]
        attention, passes = self._attention(), 2 * each["norm"] + each["rope"] + each["swiglu"]
        forward = sum((forward for forward, _ in projections), attention + passes)
        return forward, sum((step for _, step in projections), (1 + ATTENTION_BACKWARD) * attention + 3 * passes)

    def _attention(self) -> Cost:
        flops = 4 * self._tokens / self._job.seq * self._pairs(self._job.seq) * self._inner[0]
        return self._kernel(flops / (1e12 * self._job.machine.attention_tflops))

    def _pairs(self, length: int) -> float:
        """Of a query and a key that it attends to, among a sequence's first tokens."""
        reach = min(length, self._job.model.window or length)
        return reach * (length - reach / 2)

    def _passes(self) -> dict[str, Cost]:
        """Each as one fused kernel. Backward moves twice as much."""
        dim, tokens, (query, key_value, hidden, vocab) = self._job.model.dim, self._tokens, self._inner
        elements = {
            "norm": 4 * self._own_tokens * dim,  # with its residual add
            "rope": 2 * tokens * (query + key_value),
            "swiglu": 3 * tokens * hidden,
            "lookup": 2 * tokens * dim,
            "last norm": 2 * self._own_tokens * dim,
            "loss": 2 * tokens * vocab,  # it reads the logits twice
        }
        return {name: self._pass(count) for name, count in elements.items()}

    def _embedding_and_head(self) -> tuple[Cost, Cost]:
        dim, tokens, splits_tokens = self._job.model.dim, self._tokens, self._stage.splits_tokens
        head, head_step = self._projection("column", dim, [self._vocab])

        def sum_embeddings(group: Group) -> object:
            partial = torch.empty(tokens, dim, dtype=self._dtype)
            return group.reduce_scatter(partial) if splits_tokens else group.all_reduce(partial)

        passes = sum((self._passes()[name] for name in ("lookup", "last norm", "loss")), Cost())
        summing = self._simulate(sum_embeddings)
        return head + passes + summing, head_step + 3 * passes + (1 + splits_tokens) * summing

    def _projection(self, kind: str, inputs: int, outputs: list[int]) -> tuple[Cost, Cost]:
        if kind == "row" and not self._stage.splits_features:
            outputs = [math.ceil(width / self._job.size) for width in outputs]

        def run(group: Group, backward: bool) -> object:
            rows, stage = self._own_tokens if kind == "column" else self._tokens, self._make_stage(group)
            x = torch.empty(rows, inputs, dtype=self._dtype, requires_grad=backward)
            weights = [torch.empty(inputs, width, dtype=self._dtype, requires_grad=backward) for width in outputs]
            ys = stage.column(x, weights) if kind == "column" else [stage.row(x, weights[0])]
            return backward and torch.autograd.grad(ys, [x, *weights], [torch.empty_like(y) for y in ys])

        return self._simulate(partial(run, backward=False)), self._simulate(partial(run, backward=True))

    def _simulate(self, fn: Callable[[Group], object]) -> Cost:
        simulation = play(fn, self._job.machine, self._job.size, host_is_ahead=True)
        trace = simulation.trace(ranks=1)
        self._workspace = max(self._workspace, trace.ranks[0].workspace)
        return Cost(trace.time, trace.exposed_communication, simulation.host_seconds)

    def _pass(self, elements: float) -> Cost:
        return self._kernel(elements * self._dtype.itemsize / (1e9 * self._job.machine.memory_gb_per_s))

    def _kernel(self, seconds: float) -> Cost:
        machine = self._job.machine
        return Cost(seconds + 1e-6 * machine.kernel_us, 0.0, 1e-6 * machine.launch_us)

    def _own_state(self) -> float:
        """The parameters whose optimiser state this rank keeps. Data-parallel replicas share that out, as FSDP does."""
        job, model = self._job, self._job.model
        layer = model.dim * (2 * self._query + 2 * self._key_value + 3 * self._hidden + 2)
        parameters = model.layers * layer + (2 - model.tied) * self._vocab * model.dim + model.dim
        return parameters / ((job.gpus or job.size) // job.size)

    def _memory(self) -> int:
        """The optimiser's state, what each layer keeps for backward, the logits and their gradient, the workspace."""
        job, dim, tokens, (query, key_value, hidden, vocab) = self._job, self._job.model.dim, self._tokens, self._inner
        residual = self._own_tokens * dim
        gathered = residual if getattr(self._stage, "regather", False) else tokens * dim
        layer = 2 * residual + 2 * gathered + tokens * (2 * query + 2 * key_value + 3 * hidden)
        kept = job.model.layers * residual + layer if job.recompute else job.model.layers * layer
        activations = (kept + residual + gathered + 2 * tokens * vocab) * self._dtype.itemsize
        return round(_STATE_BYTES * self._own_state() + activations + self._workspace)
