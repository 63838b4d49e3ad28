"""Choose the executor for a group, and run a schedule on it."""

from collections.abc import Callable

from ..ranks import Group
from .cpu._executor import CpuExecutor, name_of


def run(group: Group, schedule: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """Execute `schedule(dev, *args, **kwargs)`. Every rank calls this with the same schedule.

    The group counts it under the schedule's name, with the bytes that it pulled.
    """
    group._agree(f"p2p.run({name_of(schedule)})")
    executor(group).run(schedule, *args, **kwargs)


def why_unavailable(group: Group) -> str | None:
    """Why this group has no symmetric memory, if it has none. The answer is the same on every rank."""
    if group._roll_call.mesh is None:
        return "the ranks are on several hosts"
    if group.device.type != "cpu":
        return "the P2P layer has no executor for GPUs"
    return None


def executor(group: Group) -> CpuExecutor:
    if group._executor is None:
        if reason := why_unavailable(group):
            raise RuntimeError(f"schedules cannot run on this group: {reason}.")
        group._executor = CpuExecutor(group)
    return group._executor
