"""What a stage has to say for the model to run on it.

In shape comments, `[seq/tp, batch, dim]` is split over the ranks, and `partial` has not yet been summed over them.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from ..ranks import Group

__all__ = ["Stage"]


class Stage(ABC):
    """A sub-block of a transformer is `row(f(column(x)))`, where f is attention or an activation."""

    splits_features = True
    """Between `column` and `row`, does a rank hold only its own heads or hidden units?"""
    splits_tokens = False
    """Between `row` and the next `column`, does a rank hold only its own slice of the sequence?"""

    def __init__(self, group: Group) -> None:
        self.group = group

    @property
    def group_for_collectives(self) -> Group:
        """For the model's other collectives: those of the embedding, the loss and the norms' gradients."""
        return self.group

    @abstractmethod
    def column(self, x: Tensor, weights: list[Tensor]) -> list[Tensor]:
        """Project into a sub-block: x @ each weight. A weight is this rank's [K, N/tp]."""

    @abstractmethod
    def row(self, x: Tensor, weight: Tensor) -> Tensor:
        """Project out of a sub-block. The weight is this rank's [K/tp, N]; without `splits_features`, [K, N/tp]."""
