"""`minitp predict --model`: a Llama's forward pass and training step, in every stage."""

import math
import os
from dataclasses import replace
from typing import Any

from ...model.microbatches import cut
from ...model.planning import COUNTS, Microbatches, check_microbatches
from ...stages import BY_NAME
from ...stages.async_tp import Async
from .hardware import load_hardware
from .job import RECOMPUTE, Job, Recompute
from .predict_microbatches import MicrobatchModel
from .predict_op import CHUNKS, check_counts
from .pytorch_pass import PyTorchPass
from .simulation import Machine, check_size
from .sizes import load_sizes
from .stage_model import StageModel
from .step import predict_step

MOST_MICROBATCHES = 8  # that are modelled


def predict_model(
    model: str,
    *,
    batch: int,
    seq: int,
    hardware: Machine = "h100",
    ranks: int = 8,
    chunks: int | None = None,
    recompute: bool | Recompute = False,
    gpus: int | None = None,
    price: float | None = None,
    microbatches: Microbatches = 1,
    regather: bool = False,
) -> dict[str, dict[str, Any]]:
    """What `minitp predict --model --json` gives."""
    check_counts({"batch": batch, "seq": seq, "chunks": chunks, "gpus": gpus}, ranks)
    if isinstance(recompute, str) and recompute not in RECOMPUTE:
        raise ValueError(f"recompute must be True, False, or one of {', '.join(RECOMPUTE)}; not {recompute!r}.")
    how: Recompute = recompute if isinstance(recompute, str) else "full" if recompute else "none"
    job = Job(load_sizes(os.fspath(model)), load_hardware(hardware), ranks, batch, seq, how, gpus, regather)
    return predict_job(job, chunks, price, microbatches)


def predict_job(
    job: Job, chunks: int | None, price: float | None, microbatches: Microbatches
) -> dict[str, dict[str, Any]]:
    """By stage. `async` has `chunks`, or the count that gives the fastest step. `price` is for one GPU and hour."""
    check_microbatches(microbatches)
    if microbatches != "auto" and microbatches > MOST_MICROBATCHES:
        raise ValueError(f"at most {MOST_MICROBATCHES} microbatches are modelled, not {microbatches}.")
    if microbatches != 1 and job.recompute == "selective":
        raise ValueError("microbatches are modelled with full recomputation or none, and not with selective.")
    check_size(job.machine, job.size)
    if job.size > job.model.heads:
        raise ValueError(
            f"{job.size} ranks, but only {job.model.heads} attention heads: use at most {job.model.heads}."
        )
    if job.gpus is not None and job.gpus % job.size:
        raise ValueError(f"{job.gpus} GPUs do not make whole groups of {job.size} ranks.")
    if price is not None and (job.gpus is None or not 0 < price < math.inf):
        raise ValueError("--price is a positive number of dollars for one GPU and hour, and needs --gpus.")

    results = {name: predict_step(StageModel(job, stage)) for name, stage in BY_NAME.items() if name != "async"}
    tried: dict[int, dict[str, Any]] = {}
    for count in CHUNKS:  # the time has one minimum: more pieces hide more, until they cost more than that
        tried[count] = predict_step(StageModel(job, Async, count))
        if count > 1 and tried[count]["step_ms"] >= tried[count // 2]["step_ms"]:
            break
    if chunks is not None and chunks not in tried:
        tried[chunks] = predict_step(StageModel(job, Async, chunks))
    best = min(tried, key=lambda count: tried[count]["step_ms"])
    steps = {str(count): tried[count]["step_ms"] for count in sorted(tried)}
    results["async"] = tried[chunks or best] | {
        "chunks": chunks or best,
        "best_chunks": best,
        "step_ms_by_chunks": steps,
    }
    results["async"] |= _in_microbatches(job, microbatches, results["async"])
    results["async"]["pytorch"] = predict_step(StageModel(replace(job, regather=False), PyTorchPass))

    for result in results.values():
        result |= {"kind": "modelled", "hardware": job.machine.name, "ranks": job.size}
        if price is not None and job.gpus is not None:  # the rent for what `sequence` trains in a day
            rent = 24 * job.gpus * price
            result["dollars_per_day"] = rent * result["step_ms"] / results["sequence"]["step_ms"]
            result["dollars_saved_per_day"] = rent - result["dollars_per_day"]
    return results


def _in_microbatches(job: Job, microbatches: Microbatches, whole: dict[str, Any]) -> dict[str, Any]:
    """What changes in `whole`, the result for `async`. A small batch may give fewer microbatches than asked for."""
    asked = COUNTS if microbatches == "auto" else [microbatches]
    counts = {len(cut(job.seq + -job.seq % job.size, job.batch, count, job.size)[1]) for count in asked}
    tried = {1: whole} | {count: predict_step(MicrobatchModel(job, count)) for count in sorted(counts - {1})}
    best = min(sorted(counts), key=lambda count: tried[count]["step_ms"])
    steps = {str(count): result["step_ms"] for count, result in tried.items()}
    return tried[best] | {"microbatches": best, "step_ms_by_microbatches": steps}
