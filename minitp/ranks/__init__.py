"""Ranks: the processes that share a model, and the collectives between them."""

from ._errors import RankError
from ._init import init
from ._launch import Ranks, launch
from ._ledger import Traffic
from .group import Group

__all__ = ["Group", "RankError", "Ranks", "Traffic", "init", "launch"]
