"""A CPU rank's timeline: torch's operators on the calling thread, and what the group noted of the rest."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

from ..ranks.monitor import Span


def cpu_spans(
    rank: int,
    events: Iterable[Any],
    when: Callable[[Any], float],
    noted: list[Span],
    switches: list[tuple[float, str | None]],
) -> list[Span]:
    def span_of(event: Any) -> Span:
        start, name = when(event), event.name().removeprefix("aten::")
        before = bisect_left(switches, start + event.duration_ns() / 2e9, key=lambda switch: switch[0])
        return Span(
            rank,
            (before and switches[before - 1][1]) or "main",
            "compute",
            name,
            start,
            start + event.duration_ns() / 1e9,
        )

    operators = [span_of(event) for event in events if event.name().startswith("aten::")]
    return noted + _not_noted(_outermost(operators), noted)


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
