"""Check a learner's stage, time things, and keep the score."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from .. import profiling
from ..bench.baselines import without_transfers
from ..bench.timing import FLOOR
from ..model import full_gradients, load_model
from ..profiling import Trace
from ..profiling.tables import format_table, noisy
from ..profiling.trace import kind_of_number, label_of
from ..ranks import Group, Ranks
from ..ranks.link import check_positive
from ..ranks.timing import Variants, interleave
from ..stages import STAGES, Stage, resolve_stage
from ..stages.sequence import Sequence
from .busy import TOO_BUSY, busy_note, core_share
from .setup import Size, describe_load

MakeStage = Callable[[Group], Stage]
Prepare = Callable[[Group], Callable[[], object]]
_ATTEMPTS, _MOST_DRIFT = 3, 1.25


def rounds(usual: int) -> int:
    """How often to repeat a measurement. The variable MINITP_ROUNDS lowers that, for a quicker and noisier lesson."""
    most = os.environ.get("MINITP_ROUNDS") or str(usual)
    if not most.isdecimal() or not int(most):
        raise ValueError(f"MINITP_ROUNDS must be a whole number from 1 up, not {most!r}.")
    return min(usual, int(most))


def seconds(
    group: Group, calls: Iterable[Callable[[], object]], pick: Callable[[Iterable[float]], float] = median
) -> list[float]:
    """On every rank: the time that the slowest rank takes for each call. They take turns, after a warm-up."""
    samples = interleave(group, {str(place): call for place, call in enumerate(calls)}, rounds=1 + rounds(9))
    return [pick(times[1:]) for times in samples.values()]


def profile(ranks: Ranks, cases: Mapping[str, Prepare], pace: tuple[str, float] | None = None) -> dict[str, Trace]:
    """Each case takes the group, sets things up, and returns what to profile.

    The cases take turns for a few rounds, and each keeps its fastest trace, because other programs use the machine too.
    With `pace=(name, ratio)`, the link is first paced so that that case's transfers take `ratio` times as long as its
    computing. If the speed of a machine that seems idle changes meanwhile, it all starts again.
    """
    if pace is not None:
        check_positive("the pace's ratio", pace[1], "times the computing")
        if pace[0] not in cases:
            raise ValueError(f"pace names the case {pace[0]!r}, but the cases are {', '.join(map(repr, cases))}.")

    def run(group: Group) -> dict[str, Trace]:
        calls = {name: prepare(group) for name, prepare in cases.items()}
        traces, note = _fastest(group, calls) if pace is None else _paced(group, calls, *pace)
        return {name: replace(trace, hardware=trace.hardware + note) for name, trace in traces.items()}

    traces = ranks.run(run)[0]
    if pace is not None:
        ranks.link_bandwidth = traces[pace[0]].link_bandwidth
    return traces


def _fastest(group: Group, calls: Variants) -> tuple[dict[str, Trace], str]:
    """The traces, and a note if the machine was busy."""
    traces: dict[str, list[Trace]] = {name: [] for name in calls}
    shares = [core_share(group)]
    for call in calls.values():  # the warm-up
        call()
    for _ in range(rounds(4)):
        shares.append(core_share(group))
        for name, call in calls.items():
            traces[name].append(profiling.profile(group, lambda _, call: call(), call, warmup=0))
    fastest = {name: min(each, key=lambda trace: trace.time) for name, each in traces.items()}
    return fastest, busy_note(group, shares)


def _paced(group: Group, calls: Variants, name: str, ratio: float) -> tuple[dict[str, Trace], str]:
    group.link_bandwidth = None
    yardstick = _fastest(group, {name: calls[name]})[0][name]
    if not (yardstick.bytes and yardstick.compute_time):
        raise ValueError(f"the link cannot be paced by {name!r}, which has to both receive and compute something.")
    for _ in range(_ATTEMPTS):
        group.link_bandwidth = yardstick.bytes / (ratio * yardstick.compute_time)
        traces, note = _fastest(group, calls)
        if note or 1 / _MOST_DRIFT < traces[name].compute_time / yardstick.compute_time < _MOST_DRIFT:
            return traces, note
        yardstick = traces[name]
    return traces, TOO_BUSY.format("its speed keeps changing")


def label(ranks: Ranks) -> str:
    """What kind of number these ranks give, and on what hardware. A second line says if that is too busy."""
    return label_of(kind_of_number(ranks.link_bandwidth), ranks.link_bandwidth, ranks.run(describe_load)[0])


def check_stage(ranks: Ranks, make_stage: MakeStage) -> None:
    """Run the built-in Llama on a stage, in float64, and compare its loss and gradients with the unsplit ones."""

    def run(group: Group) -> tuple[int, int]:
        tokens, labels = torch.randint(256, (2, 2, 8), generator=torch.Generator().manual_seed(0))
        results = []
        for on, stage in ((Group(None, group.device, timeout=60), "megatron"), (group, make_stage(group))):
            model = load_model("builtin", on, stage, torch.float64)
            with on.count() as traffic:
                loss = model.loss(tokens, labels)
                loss.backward()
            results.append({"loss": loss, **full_gradients(model)})
        assert_close(results[1], results[0])
        return len(results[0]) - 1, traffic.bytes

    gradients, nbytes = ranks.run(run)[0]
    print(f"The loss and all {gradients} gradients equal the unsplit Llama's. A rank received {nbytes:,} bytes.")


def scoreboard(ranks: Ranks, size: Size, yours: Mapping[str, MakeStage]) -> dict[str, Trace]:
    """Profile one MLP sub-block, forward and backward, on your stage and on the library's earlier ones. Prints a table.

    `yours` maps one of `minitp.STAGES` to the class that stands in for it.
    """
    if not yours or not set(yours) <= set(STAGES):
        raise ValueError(f"name your stage as one of {', '.join(STAGES)}, as in {{'naive': MyNaive}}.")
    earlier = STAGES[: max(map(STAGES.index, yours)) + 1]
    stages: dict[str, MakeStage] = {name: yours.get(name) or partial(resolve_stage, name) for name in earlier}
    stages[FLOOR] = lambda group: Sequence(without_transfers(group))
    traces = profile(ranks, {name: partial(_sub_block, size=size, make_stage=stage) for name, stage in stages.items()})
    rows = [
        [
            name + " (yours)" * (name in yours),
            *(noisy(1e3 * each, "ms") for each in (trace.time, trace.exposed_communication)),
            f"{trace.bytes / size.activation_bytes:.1f} A",
        ]
        for name, trace in traces.items()
    ]
    print(format_table(["forward + backward", "time", "exposed comm.", "received"], rows))
    print(f"A is one [tokens, dim] activation.\n{traces[FLOOR].label()}")
    return traces


def _sub_block(group: Group, size: Size, make_stage: MakeStage) -> Callable[[], object]:
    stage, share = make_stage(group), size.hidden // group.size
    x = size.random(group, size.tokens // (group.size if stage.splits_tokens else 1), size.dim)
    down = (share, size.dim) if stage.splits_features else (size.hidden, size.dim // group.size)
    leaves = [x, size.random(group, size.dim, share), size.random(group, *down)]
    grad, (x, up, weight) = torch.ones_like(x), [leaf.requires_grad_() for leaf in leaves]
    return lambda: torch.autograd.grad(stage.row(F.silu(stage.column(x, [up])[0]), weight), leaves, grad)
