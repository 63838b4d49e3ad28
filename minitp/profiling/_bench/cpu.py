"""The cases for CPU ranks: the fused ops and the whole model, mostly on a paced link."""

from collections.abc import Callable
from functools import partial

import torch

from ...model import load_model
from ...ranks import Group
from ...stages import STAGES, Stage, all_gather_matmul, matmul_reduce_scatter
from ...stages.ring import Ring
from ...stages.sequence import Sequence
from .baselines import BlockingP2P, SilentGroup
from .timing import BLOCKING, FLOOR, P2P_BLOCKING, Case, Record, Variants, compare, path_of

_WIDTH = 1024


def _case(
    group: Group, share: float, make: Callable[[Group], Variants], transfer_ratio: float | None, seconds: float
) -> Record:
    record = compare(group, make(group), transfer_ratio, share * seconds)
    return record | {"notes": [path_of(record)]}


def _op(group: Group, op: str, rows: int) -> Variants:
    generator = torch.Generator().manual_seed(group.rank)
    x, weight = torch.randn(rows, _WIDTH, generator=generator), torch.randn(_WIDTH, _WIDTH, generator=generator)
    shard = x[: rows // group.size].clone()
    stages = {BLOCKING: Sequence(group), P2P_BLOCKING: BlockingP2P(group), "ring": Ring(group)}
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
    stages |= {P2P_BLOCKING: BlockingP2P(group)} | {name: name for name in STAGES[3:]}
    return {FLOOR: step(SilentGroup(group), "sequence")} | {name: step(group, stage) for name, stage in stages.items()}


def cases(size: int) -> list[Case]:
    found = []
    for rows, ratio, seconds in ((2048, 1.0, 36.0), (2048, None, 10.0), (32, None, 2.0)):
        rows -= rows % size
        for op in ("all_gather_matmul", "matmul_reduce_scatter"):
            shape = f"float32 [{rows},{_WIDTH}] @ [{_WIDTH},{_WIDTH}]"
            make = partial(_op, op=op, rows=rows)
            found.append(Case(op, shape, partial(_case, make=make, transfer_ratio=ratio, seconds=seconds)))
    for name, backward, seconds in (("forward", False, 20.0), ("forward + backward", True, 40.0)):
        shape = "float32 builtin model, 512 tokens"
        make = partial(_model, backward=backward, seq=512)
        found.append(Case(name, shape, partial(_case, make=make, transfer_ratio=0.5, seconds=seconds)))
    return found
