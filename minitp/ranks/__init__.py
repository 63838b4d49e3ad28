"""Ranks: the processes that share a model, and the collectives between them."""

from .errors import RankError
from .group import Group
from .launcher import Ranks, launch
from .monitor import Traffic
from .torchrun import init

__all__ = ["Group", "RankError", "Ranks", "Traffic", "init", "launch"]
