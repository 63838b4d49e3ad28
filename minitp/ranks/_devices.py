"""Which hardware the ranks get, and how to describe it."""

import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import torch

from ._link import check_bandwidth, check_positive

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LONGEST_TIMEOUT = 7 * 24 * 3600


def choose_device(size: int, device: str, link_bandwidth: float | None, timeout: float) -> torch.device:
    """Check the options of `launch` and `init`, and settle "auto", saying why. Does not initialise CUDA."""
    if sys.platform == "win32":
        raise RuntimeError("minitp's ranks need Unix sockets and shared memory. On Windows, run it under WSL.")
    check_positive("timeout", timeout, "seconds")
    if timeout > _LONGEST_TIMEOUT:
        raise ValueError(f"timeout is in seconds, and at most {_LONGEST_TIMEOUT} (a week), not {timeout:g}.")
    name = str(device)
    if name not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}.")

    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "cuda" and gpus < size:
        raise ValueError(f"{size} ranks need a GPU each, but there are {gpus}: use fewer ranks, or device='cpu'.")
    why = None
    if name == "auto":
        if gpus < size:
            name, why = "cpu", f"found {gpus} GPU{'s' * (gpus != 1)}, and each rank would need its own"
        elif link_bandwidth is not None:
            name, why = "cpu", "link_bandwidth paces CPU ranks only"
        else:
            name, why = "cuda", "there is a GPU for each"
    check_bandwidth(link_bandwidth, torch.device(name))
    if why:
        say(f"{size} {'GPU' if name == 'cuda' else 'CPU'} rank{'s' * (size != 1)}: {why}.")
    return torch.device(name)


def say(message: str) -> None:
    """A notice. It keeps out of a script's standard output, but a notebook would paint standard error red."""
    print(f"minitp: {message}", file=sys.stdout if "ipykernel" in sys.modules else sys.stderr, flush=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{processor}, {cores()} CPU core{'s' * (cores() != 1)}"
