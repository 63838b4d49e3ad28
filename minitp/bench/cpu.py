"""The cases for CPU ranks: the fused ops, an MLP made of them, and the whole model."""

from collections.abc import Callable
from functools import partial

from ..ranks import Group
from ..ranks.timing import Variants
from ..stages import STAGES
from . import workloads
from .baselines import Stopwatch, without_transfers
from .timing import BLOCKING, P2P_BLOCKING, PEER, Case, Record, add_memory, compare, path_of

_SEQ, _BATCH = 256, 4
_ALL = (*STAGES[:3], P2P_BLOCKING, *STAGES[3:])


def cases(size: int) -> list[Case]:
    found = []
    for rows, ratio, seconds in ((2048, 1.0, 24.0), (2048, None, 10.0), (32, None, 3.0), (size, None, 3.0)):
        rows -= rows % size
        for op in ("all_gather_matmul", "matmul_reduce_scatter"):
            shape = f"float32 [{rows},{workloads.WIDTH}] @ [{workloads.WIDTH},{workloads.WIDTH}]"
            make = partial(workloads.op, name=op, rows=rows)
            found.append(Case(op, shape, partial(_timed, make=make, transfer_ratio=ratio, seconds=seconds)))

    for tokens, dim, hidden, seconds in ((256, 256, 704, 6.0), (2560, 256, 704, 12.0), (1024, 576, 1536, 24.0)):
        tokens, hidden = tokens - tokens % size, hidden - hidden % size
        shape = f"float32, {tokens} tokens, width {dim}, hidden {hidden}"
        make = partial(workloads.mlp, tokens=tokens, dim=dim, hidden=hidden)
        found.append(Case("SwiGLU MLP, forward + backward", shape, partial(_with_memory, make=make, seconds=seconds)))

    shape = f"float32 builtin model, {_BATCH} x {_SEQ} tokens"
    found.append(Case("training step", shape, _training_step))
    # Backward moves the same bytes as forward, and has twice its matmuls. So there are two ways to call them equal.
    paced: tuple[tuple[str, workloads.Pass, tuple[str, ...], float, float], ...] = (
        ("forward", "forward", _ALL[2:], 1.0, 12.0),
        ("forward + backward", "backward", _ALL, 2.0, 50.0),
        ("forward + backward, slower link", "backward", (BLOCKING, "async"), 3.0, 20.0),
    )
    for title, name, stages, ratio, seconds in paced:
        found.append(
            Case(title, shape, partial(_paced_model, name=name, stages=stages, transfer_ratio=ratio, seconds=seconds))
        )
    return found


def _timed(
    group: Group, share: float, make: Callable[[Group], Variants], transfer_ratio: float | None, seconds: float
) -> Record:
    record = compare(group, make(group), transfer_ratio, share * seconds)
    return record | {"notes": [path_of(record), *record["notes"]]}


def _with_memory(group: Group, share: float, make: Callable[[Group], Variants], seconds: float) -> Record:
    variants = make(group)
    record = compare(group, variants, None, share * seconds)
    add_memory(group, {name: variants[name] for name in (BLOCKING, "async")}, record)
    left_out = [] if PEER in variants else [f"{PEER} cannot split this model's heads over {group.size} ranks."]
    return record | {"notes": [path_of(record), *left_out]}


def _training_step(group: Group, share: float) -> Record:
    make = partial(workloads.model, name="step", stages=(PEER, BLOCKING, "async"), batch=_BATCH, seq=_SEQ)
    return _with_memory(group, share, make, seconds=25.0)


def _paced_model(
    group: Group, share: float, name: workloads.Pass, stages: tuple[str, ...], transfer_ratio: float, seconds: float
) -> Record:
    """All transfers together take `transfer_ratio` times as long as the projections of the forward pass."""
    floor = Stopwatch(without_transfers(group))
    variants = workloads.model(group, name, stages, _BATCH, _SEQ, floor)
    record = compare(group, variants, transfer_ratio, share * seconds, part=floor.lap)
    return record | {"notes": [path_of(record), *record["notes"]]}
