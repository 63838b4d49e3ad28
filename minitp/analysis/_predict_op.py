"""`minitp predict --op`: one fused op, blocking and overlapped."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..profiling._tables import format_table
from ..ranks import Group
from ..stages import Stage
from ..stages.async_tp import Async
from ..stages.sequence import Sequence as SequenceStage
from ._hardware import Hardware
from ._record import Call, record
from ._simulator import Simulation, check_size

OPS = ("all-gather-matmul", "matmul-reduce-scatter")
CHUNKS = (1, 2, 4, 8)
Shape = tuple[int, int, int]


def dtype_of(machine: Hardware) -> torch.dtype:
    return torch.float32 if machine.processor == "cpu" else torch.bfloat16


def play(fn: Callable[[Group], object], machine: Hardware, size: int, host_is_ahead: bool = False) -> Simulation:
    return Simulation(record(Call(fn, (), {}, machine._costs), size, alike=True), machine, host_is_ahead)


def op_seconds(op: str, shape: Shape, machine: Hardware, size: int, stage: Callable[[Group], Stage] | None) -> float:
    """Without a stage, the matmul alone."""
    return _play_op(op, shape, machine, size, stage).trace().time


def _play_op(op: str, shape: Shape, machine: Hardware, size: int, stage: Callable[[Group], Stage] | None) -> Simulation:
    (m, k, n), dtype = shape, dtype_of(machine)

    def run(group: Group) -> object:
        x, weight = torch.empty(m, k, dtype=dtype), torch.empty(k, n, dtype=dtype)
        if stage is None:
            return x @ weight
        return stage(group).column(x[: m // size], [weight]) if op == OPS[0] else stage(group).row(x, weight)

    return play(run, machine, size)


def predict_op(op: str, shape: Shape, machine: Hardware, size: int, chunks: int | None) -> dict[str, Any]:
    if op not in OPS:
        raise ValueError(f"--op must be {' or '.join(OPS)}, not {op!r}.")
    check_size(machine, size)
    if shape[0] % size:
        raise ValueError(f"M is {shape[0]}, which {size} ranks cannot share evenly: use {shape[0] + -shape[0] % size}.")

    def microseconds(stage: Callable[[Group], Stage] | None) -> float:
        return 1e6 * op_seconds(op, shape, machine, size, stage)

    runs = {n: _play_op(op, shape, machine, size, partial(Async, chunks=n)) for n in ([chunks] if chunks else CHUNKS)}
    by_chunks = {n: 1e6 * run.trace().time for n, run in runs.items()}
    best, matmul, blocking = min(by_chunks, key=by_chunks.__getitem__), microseconds(None), microseconds(SequenceStage)
    return {
        "kind": "modelled",
        "hardware": machine.name,
        "ranks": size,
        "op": op,
        "shape": list(shape),
        "dtype": str(dtype_of(machine)).removeprefix("torch."),
        "chunks": best,
        "matmul_us": matmul,
        "blocking_us": blocking,
        "async_us": by_chunks[best],
        "overlap_efficiency": 1 - (by_chunks[best] - matmul) / (blocking - matmul) if blocking > matmul else 0.0,
        "host_bound": 1e6 * runs[best].host_seconds > 0.9 * by_chunks[best],
    }


def format_ops(results: Sequence[dict[str, Any]]) -> str:
    rows = [
        [
            ",".join(map(str, result["shape"])),
            *(f"{result[key]:,.0f}" for key in ("matmul_us", "blocking_us", "async_us")),
            str(result["chunks"]),
            f"{result['blocking_us'] / result['async_us']:.2f}x",
            f"{result['overlap_efficiency']:.2f}",
            ("async wins" if result["async_us"] < result["blocking_us"] else "async loses")
            + " *" * result["host_bound"],
        ]
        for result in results
    ]
    header = ["M,K,N", "matmul us", "blocking us", "async us", "chunks", "speed-up", "overlap eff.", ""]
    title = "{op}, {dtype}: {kind}, on {ranks} x {hardware}".format(**results[0])
    note = "\n* The GPU waits for the host's launches. In a model, the host can get ahead during longer kernels."
    return f"{title}\n{format_table(header, rows)}" + note * any(result["host_bound"] for result in results)
