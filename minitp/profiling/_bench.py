"""The cases of `minitp bench`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..model import load_model
from ..ranks import Group, launch
from ..ranks._devices import cores, describe_hardware
from ..stages import STAGES, Stage, all_gather_matmul, matmul_reduce_scatter
from ..stages.ring import Ring
from ..stages.sequence import Sequence
from ._baselines import BlockingP2P, SilentGroup
from ._tables import format_table
from ._timing import BLOCKING, FLOOR, Variants, compare

FORMAT = 1
_P2P_BLOCKING = "p2p, blocking"
_WIDTH = 1024
_QUICK_SHARE = 1 / 6


@dataclass(frozen=True)
class Case:
    name: str
    shape: str
    variants: Callable[[Group], Variants]
    transfer_ratio: float | None  # the time that the paced link needs, over the floor's time
    seconds: float


def _op(group: Group, op: str, rows: int) -> Variants:
    generator = torch.Generator().manual_seed(group.rank)
    x, weight = torch.randn(rows, _WIDTH, generator=generator), torch.randn(_WIDTH, _WIDTH, generator=generator)
    shard = x[: rows // group.size].clone()
    stages = {BLOCKING: Sequence(group), _P2P_BLOCKING: BlockingP2P(group), "ring": Ring(group)}
    variants: dict[str, Callable[[], object]] = {FLOOR: lambda: x @ weight}
    if op == "all_gather_matmul":
        variants |= {name: partial(stage.column, shard, [weight]) for name, stage in stages.items()}
        return variants | {"async": partial(all_gather_matmul, shard, [weight], group)}
    variants |= {name: partial(stage.row, x, weight) for name, stage in stages.items()}
    return variants | {"async": partial(matmul_reduce_scatter, x, weight, group)}


def _model(group: Group, backward: bool, seq: int) -> Variants:
    tokens, labels = torch.randint(256, (2, 1, seq), generator=torch.Generator().manual_seed(0))

    def step(group: Group, stage: str | Stage) -> Callable[[], None]:
        model = load_model("builtin", group, stage)

        def call() -> None:
            with torch.set_grad_enabled(backward):
                loss = model.loss(tokens, labels)
            if backward:
                loss.backward()
                model.zero_grad()

        return call

    stages: dict[str, str | Stage] = {name: name for name in STAGES[:3]}
    stages |= {_P2P_BLOCKING: BlockingP2P(group)} | {name: name for name in STAGES[3:]}
    return {FLOOR: step(SilentGroup(group), "sequence")} | {name: step(group, stage) for name, stage in stages.items()}


def cases(size: int) -> list[Case]:
    found = []
    for rows, ratio, seconds in ((2048, 1.0, 36.0), (2048, None, 10.0), (32, None, 2.0)):
        rows -= rows % size
        for op in ("all_gather_matmul", "matmul_reduce_scatter"):
            shape = f"float32 [{rows},{_WIDTH}] @ [{_WIDTH},{_WIDTH}]"
            found.append(Case(op, shape, partial(_op, op=op, rows=rows), ratio, seconds))
    for name, backward, seconds in (("forward", False, 20.0), ("forward + backward", True, 40.0)):
        shape = "float32 builtin model, 512 tokens"
        found.append(Case(name, shape, partial(_model, backward=backward, seq=512), 0.5, seconds))
    return found


def _measure(group: Group, case: Case, share: float) -> dict[str, Any]:
    record = compare(group, case.variants(group), case.transfer_ratio, share * case.seconds)
    return {"name": case.name, "shape": case.shape, "hardware": describe_hardware(group.device)} | record


def run_benchmark(size: int, quick: bool, on_case: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """The whole report. `on_case` gets each case's record as soon as it is measured."""
    report: dict[str, Any] = {
        "format": FORMAT,
        "torch": str(torch.__version__),
        "ranks": size,
        "ranks_share_cores": size > cores(),
        "cases": [],
    }
    with launch(size, device="cpu") as ranks:
        for case in cases(size):
            report["cases"].append(ranks.run(_measure, case, _QUICK_SHARE if quick else 1.0)[0])
            on_case(report["cases"][-1])
    return report


def format_case(case: dict[str, Any]) -> str:
    rows = []
    for name, result in case["results"].items():
        efficiency = result["overlap_efficiency"]
        rows.append(
            [
                name,
                f"{result['median_ms']:.2f}",
                f"{result['q1_ms']:.2f} - {result['q3_ms']:.2f}",
                f"{result['over_floor']:.2f}x",
                "-" if efficiency is None or name == FLOOR else f"{efficiency:.2f}",
                f"{result['bytes']:,}",
            ]
        )
    pace = ""
    if case["link_bandwidth"] is not None:
        pace = f" ({case['link_bandwidth'] / 1e6:.0f} MB/s: {BLOCKING}'s bytes take {case['transfer_ms']:.1f} ms)"
    overlapped = {"gather_and_multiply", "multiply_and_scatter"} & case["results"]["async"]["calls"].keys()
    return "\n".join(
        [
            f"{case['name']}: {case['shape']}",
            f"{case['kind']}{pace}; {case['hardware']}; {case['rounds']} rounds",
            format_table(["", "median ms", "quartiles", "over floor", "overlap eff.", "bytes received"], rows),
            f"async took the {'overlapped' if overlapped else 'blocking'} path.",
        ]
    )
