"""What `launch` and its worker processes say to each other."""

from dataclasses import dataclass


@dataclass
class Connect:
    """Meet the other ranks, in a fresh process group."""

    store_path: str
    rank: int
    size: int
    device: str
    threads: int
    timeout: float
    no_p2p: str | None  # what earlier processes found out about the GPUs, at the cost of their lives


@dataclass
class Run:
    call: bytes  # (fn, args, kwargs), pickled
    link_bandwidth: float | None
    cell_sources: dict[str, list[str]]
    import_path: list[str]
    folder: str


class Leave:
    """Let go of what is shared with the other ranks. The process is about to be ended."""


@dataclass
class Reply:
    result: bytes = b""
    error: str | None = None  # a traceback
    knock_on: bool = False  # the error only follows from another rank's
    timed_out: bool = False  # the error is that another rank never came
    no_p2p: str | None = None
    in_step: bool = True  # the group is fit for another run
