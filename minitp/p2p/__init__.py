"""Peer-to-peer transfers through symmetric memory.

A schedule is a function `schedule(dev, *args)` that enqueues work on `dev`'s streams. `run` executes one.
"""

from . import schedules
from .runtime import release, run
from .streams import Device, Remote, Stream, Symmetric, split

__all__ = ["Device", "Remote", "Stream", "Symmetric", "release", "run", "schedules", "split"]
