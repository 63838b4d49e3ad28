"""Profile a function on every rank.

torch.profiler sees the operators and allocations of the calling thread. It cannot see the copier's thread, the paced
link or a wait for a peer, so the group notes those itself. A marker puts the two on one clock.
"""

import os
import pickle
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch.autograd import profiler

from ..ranks import Group, Ranks
from ..ranks._devices import describe_hardware
from ..ranks._ledger import Span
from ._trace import RankSummary, Trace, kind_of_number

_MARKER = "minitp clock"


def profile(where: Ranks | Group, fn: Callable[..., object], /, *args: Any, warmup: int = 1) -> Trace:
    """Profile `fn(group, *args)` on all ranks, after `warmup` calls that are not recorded.

    `where` is what `minitp.launch` returned. To leave set-up out of the profile, or under torchrun, call this on
    every rank with its group instead; each then gets the whole trace.
    """
    if not isinstance(where, Ranks | Group):
        raise TypeError(f"profile takes launched ranks or a group, and then a function; not a {type(where).__name__}.")
    if where.device.type != "cpu":
        raise ValueError("profile records CPU ranks only: on GPUs it would time the launches, and not the kernels.")
    if isinstance(where, Ranks):
        return where.run(profile, fn, *args, warmup=warmup)[0]
    if where._ledger.spans is not None:
        raise RuntimeError("this group is being profiled already.")
    for _ in range(warmup):
        fn(where, *args)
    began, spans, summary = _record(where, lambda: fn(where, *args))
    return _merge(where, began, spans, summary)


def _record(group: Group, call: Callable[[], object]) -> tuple[float, list[Span], RankSummary]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop on standard error
    noted: list[Span] = []
    ledger = group._ledger
    with profiler.profile(profile_memory=True, use_kineto=True) as recording:
        group._agree("profile")  # start together: the profiler takes each rank a different time to start
        for _ in range(2):  # the first marker is slow
            with profiler.record_function(_MARKER):
                began = time.monotonic()
        ledger.spans, ledger.symmetric_bytes, ledger.unseen_frees = noted, 0, []
        try:
            with group.count() as traffic:
                call()
        finally:
            ledger.spans = None
        ended = time.monotonic()

    assert recording.kineto_results is not None
    events = sorted(recording.kineto_results.events(), key=lambda event: (event.start_ns(), -event.duration_ns()))
    marker = [event for event in events if event.name() == _MARKER][-1]
    origin = marker.start_ns() + marker.duration_ns() // 2

    def when(event: Any) -> float:
        return began + (event.start_ns() - origin) / 1e9

    def span_of(event: Any) -> Span:
        start, name = when(event), event.name().removeprefix("aten::")
        return Span(group.rank, "main", "compute", name, start, start + event.duration_ns() / 1e9)

    on_this_thread = (event for event in events if event.start_thread_id() == marker.start_thread_id())
    operators = [span_of(event) for event in on_this_thread if event.name().startswith("aten::")]
    spans = _one_at_a_time(noted + _not_noted(_outermost(operators), noted))
    changes = [(when(event), event.nbytes()) for event in events if event.name() == "[memory]"]
    changes += [(moment, -nbytes) for moment, nbytes in ledger.unseen_frees]
    peak = max(accumulate((nbytes for _, nbytes in sorted(changes)), initial=0))
    summary = RankSummary(ended - began, dict(traffic.calls), traffic.bytes, peak, ledger.symmetric_bytes)
    return began, spans, summary


def _outermost(operators: list[Span]) -> list[Span]:
    """`matmul`, and not the `mm` inside it as well."""
    kept: list[Span] = []
    for span in operators:
        if not kept or span.start >= kept[-1].end:
            kept.append(span)
    return kept


def _not_noted(operators: list[Span], noted: list[Span]) -> list[Span]:
    """Drop those that the group has covered: a stream's matmuls, and the copies inside a collective."""
    covered = [span for span in noted if span.activity == "compute" or (span.lane, span.activity) == ("main", "wait")]
    covered.sort(key=lambda span: span.start)
    starts, reach = [span.start for span in covered], list(accumulate((span.end for span in covered), max))

    def is_covered(moment: float) -> bool:
        before = bisect_left(starts, moment)
        return before > 0 and moment <= reach[before - 1]

    return [span for span in operators if not is_covered((span.start + span.end) / 2)]


def _one_at_a_time(spans: list[Span]) -> list[Span]:
    """Trim overlaps within a lane. They come from the two clocks, and from unpaced sends that share the link."""
    reached: dict[str, float] = {}
    trimmed = []
    for span in sorted(spans, key=lambda span: span.start):
        start = max(span.start, reached.get(span.lane, span.start))
        reached[span.lane] = max(start, span.end)
        trimmed.append(replace(span, start=start, end=reached[span.lane]))
    return trimmed


def _merge(group: Group, began: float, spans: list[Span], summary: RankSummary) -> Trace:
    mine = torch.frombuffer(bytearray(pickle.dumps((began, spans, summary))), dtype=torch.uint8)
    bandwidth, group.link_bandwidth = group.link_bandwidth, None  # the trace itself is no part of the experiment
    try:
        records = [pickle.loads(piece.numpy().tobytes()) for piece in group._all_gather_uneven(mine, 0)]
    finally:
        group.link_bandwidth = bandwidth

    first = min(began for began, _, _ in records)
    merged, summaries = [], []
    for began, spans, summary in records:
        zero = first if group._roll_call.mesh is not None else began  # hosts do not share a clock
        merged += [replace(span, start=max(0.0, span.start - zero), end=max(0.0, span.end - zero)) for span in spans]
        summaries.append(replace(summary, end=began - zero + summary.end))
    return Trace(merged, summaries, kind_of_number(bandwidth), describe_hardware(group.device), bandwidth)
