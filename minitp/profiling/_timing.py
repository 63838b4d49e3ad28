"""Time several ways of doing one thing, fairly, on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping
from statistics import median, quantiles
from typing import Any

from ..ranks import Group
from ._trace import kind_of_number

FLOOR, BLOCKING = "no communication", "sequence"
_FEWEST_ROUNDS = 3
_RECENT = 5

Variants = Mapping[str, Callable[[], object]]


def compare(group: Group, variants: Variants, transfer_ratio: float | None, seconds: float) -> dict[str, Any]:
    """Run the variants in turn, round after round, for about `seconds`. Every rank gets the same record.

    Each round times FLOOR first. With a `transfer_ratio` it then paces the link so that BLOCKING's bytes take that
    many times as long as FLOOR's recent median, which keeps the ratio true when the machine speeds up or slows down.
    """
    original, group.link_bandwidth = group.link_bandwidth, None
    try:
        traffic = {}
        for name, call in variants.items():  # also the warm-up
            with group.count() as traffic[name]:
                call()
        moved = max(group._agree("the benchmark", vote=traffic[BLOCKING].bytes))

        samples: dict[str, list[float]] = {name: [] for name in variants}
        others, paces = [name for name in variants if name != FLOOR], []
        while len(samples[FLOOR]) < _FEWEST_ROUNDS or sum(map(sum, samples.values())) < seconds:
            samples[FLOOR].append(slowest_rank(group, variants[FLOOR]))
            if transfer_ratio is not None:
                paces.append(moved / (transfer_ratio * median(samples[FLOOR][-_RECENT:])))
                group.link_bandwidth = paces[-1]
            others.append(others.pop(0))  # no variant always runs nearest to the floor
            for name in others:
                with group.count() as traffic[name]:
                    samples[name].append(slowest_rank(group, variants[name]))
    finally:
        group.link_bandwidth = original

    bandwidth = median(paces) if paces else None
    floor, blocking = median(samples[FLOOR]), median(samples[BLOCKING])
    results = {}
    for name, times in samples.items():
        low, middle, high = quantiles(times, n=4, method="inclusive")
        results[name] = {
            "median_ms": 1e3 * middle,
            "q1_ms": 1e3 * low,
            "q3_ms": 1e3 * high,
            "over_floor": middle / floor,
            "overlap_efficiency": 1 - (middle - floor) / (blocking - floor) if blocking > floor else None,
            "bytes": traffic[name].bytes,
            "calls": dict(traffic[name].calls),
        }
    return {
        "kind": kind_of_number(bandwidth),
        "link_bandwidth": bandwidth,
        "transfer_ms": None if bandwidth is None else 1e3 * moved / bandwidth,
        "rounds": len(samples[FLOOR]),
        "results": results,
    }


def slowest_rank(group: Group, call: Callable[[], object]) -> float:
    """The seconds that the call takes, when all ranks start it together."""
    group._agree("the start of a timing")
    start = time.perf_counter_ns()
    call()
    return max(group._agree("the end of a timing", vote=time.perf_counter_ns() - start)) / 1e9
