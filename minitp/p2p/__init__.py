"""Peer-to-peer transfers through symmetric memory.

A schedule is a function `schedule(dev, *args)` that enqueues work on `dev`'s streams. `run` executes one, and
`start` sets one going.
"""

from . import schedules
from .executor import Pending
from .runtime import release, run, start
from .streams import Device, Remote, Stream, Symmetric, split

__all__ = ["Device", "Pending", "Remote", "Stream", "Symmetric", "release", "run", "schedules", "split", "start"]
