"""`minitp predict --validate`: the simulator beside published measurements, or beside this machine's."""

from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from ...profiling.tables import format_table
from ...ranks import Group
from ...ranks.timing import interleave
from ...stages import all_gather_matmul, matmul_reduce_scatter
from ...stages.async_tp import Async
from ...stages.sequence import Sequence
from .hardware import load_hardware
from .local import Probes
from .predict_op import OPS, op_seconds
from .sizes import MODELS
from .stage_model import Job, StageModel

_GATHER, _SCATTER = OPS
# yifuwang/symm-mem-recipes: N and K, and for M = 4096, 8192 and 16384, cuBLAS alone and NCCL + cuBLAS, in us.
_RECIPES = {
    (1792, 4096): ((105, 230), (194, 416), (391, 819)),
    (3584, 8192): ((403, 652), (828, 1291), (1672, 2541)),
    (6656, 16384): ((1558, 2077), (2879, 3847), (5842, 7801)),
}
# Source, op, M, K, N, and the blocking and PyTorch's async op, in us. These do not say which H100 they used.
_OPS = (
    ("kraken 19", _SCATTER, 512, 14336, 4096, 134, 614),
    ("kraken 19", _SCATTER, 1024, 14336, 4096, 224, 667),
    ("kraken 19", _SCATTER, 2048, 14336, 4096, 423, 755),
    ("kraken 2", _GATHER, 1024, 4096, 6656, 142, 277),
    ("kraken 2", _GATHER, 1024, 16384, 6656, 514, 1167),
    ("kraken 2", _GATHER, 2048, 4096, 6656, 273, 310),
    ("kraken 2", _GATHER, 2048, 16384, 6656, 953, 1333),
    ("kraken 2", _GATHER, 4096, 4096, 6656, 514, 456),
    ("kraken 2", _GATHER, 4096, 16384, 6656, 1810, 1633),
    ("PyTorch 143160", _GATHER, 2048, 8192, 3584, 301, 354),
)
# The async-TP post: forward, blocking and async; then a step, from its tokens per second and GPU. In ms.
_POST = {
    "llama3-8b": (880, 678, 12288e3 / 4494, 12288e3 / 4854),
    "llama3-70b": (5629, 4724, 12288e3 / 608, 12288e3 / 659),
}
_SWEEP = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Row:
    source: str
    case: str
    unit: str
    names: tuple[str, ...]
    actual: tuple[float, ...]
    modelled: tuple[float, ...]
    fitted: tuple[bool, ...] = (False, False)

    @property
    def errors(self) -> list[float]:
        return [ours / theirs - 1 for ours, theirs in zip(self.modelled, self.actual, strict=True)]


def published_rows() -> list[Row]:
    machine, rows, one_chunk = load_hardware("h100-hbm2e"), [], partial(Async, chunks=1)
    for name, times in _POST.items():
        job = Job(MODELS[name], machine, 8, batch=12, seq=8192, recompute=name == "llama3-70b", gpus=64)
        results = [StageModel(job, stage).predict() for stage in (Sequence, one_chunk)]
        for what, published in (("forward", times[:2]), ("step", times[2:])):
            ours = tuple(result[f"{what}_ms"] for result in results)
            rows.append(Row("post", f"{name} {what}", "ms", ("blocking", "async"), published, ours))
    for (n, k), by_m in _RECIPES.items():
        for m, published in zip((4096, 8192, 16384), by_m, strict=True):
            ours = tuple(1e6 * op_seconds(_GATHER, (m, k, n), machine, 8, stage) for stage in (None, Sequence))
            rows.append(
                Row("recipes", f"gather {m},{k},{n}", "us", ("matmul", "blocking"), published, ours, (True, True))
            )
    for source, op, m, k, n, *pair in _OPS:
        ours = tuple(1e6 * op_seconds(op, (m, k, n), machine, 8, stage) for stage in (Sequence, one_chunk))
        case = f"{'gather' if op == _GATHER else 'scatter'} {m},{k},{n}"
        fitted = False, (m, k) in ((512, 14336), (2048, 16384))
        rows.append(Row(source, case, "us", ("blocking", "async"), tuple(pair), ours, fitted))
    return rows


def published_table(rows: list[Row]) -> str:
    lines = ["| Source | Case | | Published | Modelled | Error | | Published | Modelled | Error |", "|---" * 10 + "|"]
    for row in rows:
        cells = [row.source, f"{row.case}, {row.unit}"]
        for name, actual, ours, error, fitted in zip(
            row.names, row.actual, row.modelled, row.errors, row.fitted, strict=True
        ):
            verdict = f"**{error:+.0%}**" if abs(error) > 0.15 else f"{error:+.0%}"
            cells += [name, f"{actual:.0f}" + " †" * fitted, f"{ours:.0f}", verdict]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def local_sweep(group: Group, seconds: float, width: int = 1024) -> tuple[str, list[Row]]:
    """Both ops over a sweep of chunk counts, with the transfer as long as the matmul, and with no pacing.

    The probes that describe the machine run in the same rounds, because its speed drifts.
    """
    probes, m = Probes(group), 2 * width - 2 * width % group.size
    x, weight = torch.randn(m, width), torch.randn(width, width)
    shard = x[: m // group.size].clone()
    matmul = median(interleave(group, {"matmul": lambda: x @ weight}, seconds / 50)["matmul"])
    pace = (group.size - 1) * shard.nbytes / matmul

    def run(op: str, chunks: int, bandwidth: float | None) -> None:
        group.link_bandwidth = bandwidth
        if op == _GATHER:
            all_gather_matmul(shard, [weight], group, chunks=chunks)
        else:
            matmul_reduce_scatter(x, weight, group, chunks=chunks)
        group.link_bandwidth = None

    cases = {
        (op, n, bandwidth): partial(run, op, n, bandwidth) for op in OPS for n in _SWEEP for bandwidth in (pace, None)
    }
    samples = interleave(group, probes.variants | {str(case): call for case, call in cases.items()}, seconds)
    times = {name: median(each) for name, each in samples.items()}
    machines, rows = [probes.hardware(times, bandwidth) for bandwidth in (pace, None)], []
    for op in OPS:
        for n in _SWEEP:
            actual = tuple(1e3 * times[str((op, n, bandwidth))] for bandwidth in (pace, None))
            stage = partial(Async, chunks=n)
            ours = tuple(1e3 * op_seconds(op, (m, width, width), machine, group.size, stage) for machine in machines)
            rows.append(Row("", f"{op}, chunks={n}", "ms", ("paced", "unpaced"), actual, ours))
    return f"float32 [{m},{width}] @ [{width},{width}] on {group.size} ranks of {machines[0].name}", rows


def local_table(title: str, rows: list[Row]) -> str:
    header = ["ms", "measured on a paced link", "modelled", "error", "measured, unpaced", "modelled", "error"]
    cells = []
    for row in rows:
        pairs = zip(row.actual, row.modelled, row.errors, strict=True)
        cells.append([row.case, *(text for a, b, error in pairs for text in (f"{a:.1f}", f"{b:.1f}", f"{error:+.0%}"))])
    errors = [abs(error) for row in rows for error in row.errors]
    summary = f"The error is {median(errors):.0%} at the median, and {max(errors):.0%} at worst."
    return "\n".join([title, format_table(header, cells), summary])
