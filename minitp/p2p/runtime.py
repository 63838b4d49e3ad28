"""Choose the executor for a group, and run a schedule on it."""

from collections.abc import Callable

from ..ranks import Group
from .cpu.executor import CpuExecutor
from .executor import Executor, Unavailable, name_of


def run(group: Group, schedule: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """Execute `schedule(dev, *args, **kwargs)`. Every rank calls this with the same schedule.

    The group counts it under the schedule's name, with the bytes that it pulled. On a GPU it returns once the work is
    enqueued, as torch's operators do, and `dev.main` is torch's current stream.
    """
    group.control.agree(f"p2p.run({name_of(schedule)})")
    executor(group).run(schedule, *args, **kwargs)


def release(group: Group) -> None:
    """Free the group's workspace. Every rank calls this. A later schedule makes a new one."""
    group.control.agree("p2p.release()")
    group.transport.close_executor()


def why_unavailable(group: Group) -> str | None:
    """Why this group has no symmetric memory, if it has none. Every rank calls this, and gets the same answer."""
    if group.transport.executor is None and group.transport.no_p2p is None:
        try:
            group.transport.executor = _start(group)
        except Unavailable as reason:
            group.transport.no_p2p = str(reason)
    return group.transport.no_p2p


def executor(group: Group) -> Executor:
    if reason := why_unavailable(group):
        raise RuntimeError(
            f"schedules cannot run on this group, because {reason}. The `ring` stage works without them, and "
            "CPU ranks run any schedule."
        )
    return group.transport.executor


def _start(group: Group) -> Executor:
    if group.control.sockets is None:
        raise Unavailable("the ranks are on several hosts")
    if not group.transport.on_gpu:
        return CpuExecutor(group)
    from .cuda.executor import CudaExecutor

    return CudaExecutor(group)
