"""`minitp predict --model`: a Llama's forward pass and training step, in every stage.

Each projection is the stage's real code, recorded and simulated once. The work between the projections, which no stage
overlaps, is counted from its FLOPs or bytes. The layers are alike, so the rest is addition.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...ranks import Group
from ...stages import BY_NAME, Stage
from ...stages.async_tp import Async
from .hardware import Hardware, load_hardware
from .predict_op import CHUNKS, check_counts, dtype_of, play
from .simulation import Machine, check_size
from .sizes import Sizes, load_sizes

_ATTENTION_BACKWARD = 2.5  # times the forward's FLOPs, since FlashAttention computes the scores again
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


class StageModel:
    """The rank that holds the most."""

    def __init__(self, job: Job, make_stage: Callable[[Group], Stage]) -> None:
        model, size = job.model, job.size
        self._job, self._make_stage, self._dtype = job, make_stage, dtype_of(job.machine)
        self._stage = stage = make_stage(Group(None, torch.device("cpu"), timeout=1))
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

    def _layer(self) -> tuple[Cost, Cost]:
        """Forward, and forward with backward."""
        job, dim, tokens, (query, key_value, hidden, _) = self._job, self._job.model.dim, self._tokens, self._inner
        projections = [
            self._projection("column", dim, [self._query, self._key_value, self._key_value]),
            self._projection("row", query, [dim]),
            self._projection("column", dim, [self._hidden, self._hidden]),
            self._projection("row", hidden, [dim]),
        ]
        reach = min(job.seq, job.model.window or job.seq)
        keys = reach * (1 - reach / job.seq / 2)  # that a token attends to, on average
        attention = self._kernel(4 * tokens * keys * query / (1e12 * job.machine.attention_tflops))
        # Each as one fused kernel: two residual adds with their norms, RoPE, and SwiGLU. Backward moves twice as much.
        passes = 2 * self._pass(4 * self._own_tokens * dim) + self._pass(2 * tokens * (query + key_value))
        passes += self._pass(3 * tokens * hidden)
        forward = sum((forward for forward, _ in projections), attention + passes)
        return forward, sum((step for _, step in projections), (1 + _ATTENTION_BACKWARD) * attention + 3 * passes)

    def _embedding_and_head(self) -> tuple[Cost, Cost]:
        dim, tokens, splits_tokens = self._job.model.dim, self._tokens, self._stage.splits_tokens
        head, head_step = self._projection("column", dim, [self._vocab])

        def sum_embeddings(group: Group) -> object:
            partial = torch.empty(tokens, dim, dtype=self._dtype)
            return group.reduce_scatter(partial) if splits_tokens else group.all_reduce(partial)

        # The lookup, the last norm, and the loss, which reads the logits twice.
        passes = (
            self._pass(2 * tokens * dim)
            + self._pass(2 * self._own_tokens * dim)
            + self._pass(2 * tokens * self._inner[3])
        )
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
        layer = 2 * residual + tokens * (2 * dim + 2 * query + 2 * key_value + 3 * hidden)
        kept = job.model.layers * residual + layer if job.recompute else job.model.layers * layer
        activations = (kept + residual + tokens * (dim + 2 * vocab)) * self._dtype.itemsize
        return round(_STATE_BYTES * self._own_state() + activations + self._workspace)


def predict_model(
    model: str,
    *,
    batch: int,
    seq: int,
    hardware: Machine = "h100",
    ranks: int = 8,
    chunks: int | None = None,
    recompute: bool = False,
    gpus: int | None = None,
    price: float | None = None,
) -> dict[str, dict[str, Any]]:
    """What `minitp predict --model --json` gives."""
    check_counts({"batch": batch, "seq": seq, "chunks": chunks, "gpus": gpus}, ranks)
    job = Job(load_sizes(os.fspath(model)), load_hardware(hardware), ranks, batch, seq, recompute, gpus)
    return predict_job(job, chunks, price)


def predict_job(job: Job, chunks: int | None, price: float | None) -> dict[str, dict[str, Any]]:
    """By stage. `async` has `chunks`, or the count that gives the fastest step. `price` is for one GPU and hour."""
    check_size(job.machine, job.size)
    if job.size > job.model.heads:
        raise ValueError(
            f"{job.size} ranks, but only {job.model.heads} attention heads: use at most {job.model.heads}."
        )
    if job.gpus is not None and job.gpus % job.size:
        raise ValueError(f"{job.gpus} GPUs do not make whole groups of {job.size} ranks.")
    if price is not None and (job.gpus is None or not 0 < price < math.inf):
        raise ValueError("--price is a positive number of dollars for one GPU and hour, and needs --gpus.")

    results = {name: StageModel(job, stage).predict() for name, stage in BY_NAME.items() if name != "async"}
    tried: dict[int, dict[str, Any]] = {}
    for count in CHUNKS:  # the time has one minimum: more pieces hide more, until they cost more than that
        tried[count] = StageModel(job, partial(Async, chunks=count)).predict()
        if count > 1 and tried[count]["step_ms"] >= tried[count // 2]["step_ms"]:
            break
    if chunks is not None and chunks not in tried:
        tried[chunks] = StageModel(job, partial(Async, chunks=chunks)).predict()
    best = min(tried, key=lambda count: tried[count]["step_ms"])
    steps = {str(count): tried[count]["step_ms"] for count in sorted(tried)}
    results["async"] = tried[chunks or best] | {
        "chunks": chunks or best,
        "best_chunks": best,
        "step_ms_by_chunks": steps,
    }

    for result in results.values():
        result |= {"kind": "modelled", "hardware": job.machine.name, "ranks": job.size}
        result["fits"] = result["memory_bytes"] <= 2**30 * job.machine.memory_gb
        if price is not None and job.gpus is not None:  # the rent for what `sequence` trains in a day
            rent = 24 * job.gpus * price
            result["dollars_per_day"] = rent * result["step_ms"] / results["sequence"]["step_ms"]
            result["dollars_saved_per_day"] = rent - result["dollars_per_day"]
    return results
