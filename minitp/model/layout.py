"""Which rank holds which heads, hidden units and words. Nothing has to divide evenly."""

from dataclasses import dataclass
from itertools import pairwise

from ..stages import Stage
from .config import Config


@dataclass(frozen=True)
class Split:
    """The indices of one dimension that each rank holds. Neighbours overlap only where they share a KV head."""

    spans: tuple[range, ...]

    @staticmethod
    def even(total: int, size: int) -> "Split":
        """As evenly as possible. With fewer items than ranks, some ranks hold none."""
        each, extra = divmod(total, size)
        cuts = [rank * each + min(rank, extra) for rank in range(size + 1)]
        return Split(tuple(range(start, stop) for start, stop in pairwise(cuts)))

    def times(self, width: int) -> "Split":
        """From heads to their features."""
        return Split(tuple(range(span.start * width, span.stop * width) for span in self.spans))

    @property
    def total(self) -> int:
        return self.spans[-1].stop

    def moved(self, by: int) -> list[range]:
        return [range(span.start + by, span.stop + by) for span in self.spans]


@dataclass(frozen=True)
class Layout:
    query: Split
    key_value: Split
    hidden: Split
    vocab: Split
    kv_of_head: list[int]  # for each query head that this rank attends with, which of its KV heads that uses


def check_rank_count(config: Config, size: int) -> None:
    if size > config.heads:
        raise ValueError(f"{size} ranks, but only {config.heads} attention heads: use at most {config.heads}.")


def lay_out(config: Config, stage: Stage) -> Layout:
    rank, size = stage.group.rank, stage.group.size
    check_rank_count(config, size)
    per_kv = config.heads // config.kv_heads
    if stage.splits_features:
        # Shard by whole query heads. A rank takes every KV head that one of them needs, so some are held twice.
        heads = Split.even(config.heads, size)
        kv_heads = Split(tuple(range(span[0] // per_kv, span[-1] // per_kv + 1) for span in heads.spans))
        query, key_value = heads.times(config.head_dim), kv_heads.times(config.head_dim)
        kv_of_head = [head // per_kv - kv_heads.spans[rank].start for head in heads.spans[rank]]
    else:  # the projections are gathered before attention, so they can be cut anywhere
        query = Split.even(config.heads * config.head_dim, size)
        key_value = Split.even(config.kv_heads * config.head_dim, size)
        kv_of_head = [head // per_kv for head in range(config.heads)]
    return Layout(query, key_value, Split.even(config.hidden, size), Split.even(config.vocab, size), kv_of_head)
