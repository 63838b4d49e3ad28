"""Stage 3. An all-reduce is a reduce-scatter and then an all-gather. Do the norm and the residual between the two.

From Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models" (2022).
"""

from torch import Tensor

from .collectives import GatherTokens, ScatterTokens
from .stage import Stage

__all__ = ["Sequence"]


class Sequence(Stage):
    """The same bytes as `megatron`, but outside the sub-blocks a rank holds only its slice of the tokens."""

    splits_tokens = True

    def column(self, x: Tensor, weights: list[Tensor]) -> list[Tensor]:
        x = GatherTokens.apply(x, self.group)  # [seq/tp, batch, K] -> [seq, batch, K]
        return [x @ weight for weight in weights]  # [seq, batch, N/tp]

    def row(self, x: Tensor, weight: Tensor) -> Tensor:
        return ScatterTokens.apply(x @ weight, self.group)  # [seq, batch, N] partial -> [seq/tp, batch, N]
