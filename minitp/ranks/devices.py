"""Which hardware the ranks get, and how to describe it."""

import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .link import check_bandwidth, check_positive

if TYPE_CHECKING:
    from .group import Group

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LONGEST_TIMEOUT = 7 * 24 * 3600


def choose_device(
    size: int, device: str, link_bandwidth: float | None, timeout: float, distinct_gpus: Callable[[], int] | None = None
) -> torch.device:
    """Check the options of `launch` and `init`, and settle "auto", saying why. Does not initialise CUDA.

    `distinct_gpus` counts the ranks' GPUs, where each process may see different ones.
    """
    if sys.platform == "win32":
        raise RuntimeError("minitp's ranks need Unix sockets and shared memory. On Windows, run it under WSL.")
    check_positive("timeout", timeout, "seconds")
    if timeout > _LONGEST_TIMEOUT:
        raise ValueError(f"timeout is in seconds, and at most {_LONGEST_TIMEOUT} (a week), not {timeout:g}.")
    name = str(device)
    if name not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}.")

    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "cuda" and not gpus:
        raise ValueError(f"device='cuda' needs a GPU, but torch {torch.__version__} finds none: use device='cpu'.")
    if gpus and distinct_gpus is not None:
        gpus = distinct_gpus()
    why = None
    if name == "auto":
        name, why = automatic_choice(size, gpus, link_bandwidth)
    elif name == "cuda" and gpus < size:
        why = f"they take turns on {gpus} GPU{'s' * (gpus != 1)}, so their results count and their timings do not"
    check_bandwidth(link_bandwidth, torch.device(name))
    if why:
        say(f"{size} {'GPU' if name == 'cuda' else 'CPU'} rank{'s' * (size != 1)}: {why}.")
    return torch.device(name)


def device_setting() -> str:
    """The learner's choice for the lessons and the grader."""
    return os.environ.get("MINITP_DEVICE") or "auto"


def check_device_option(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"--device must be auto, cpu or cuda, not {device!r}.")


def automatic_choice(size: int, gpus: int, link_bandwidth: float | None = None) -> tuple[str, str]:
    """The device that "auto" stands for, and why."""
    if gpus < size:
        return "cpu", f"found {gpus} GPU{'s' * (gpus != 1)}, and each rank would need its own"
    if link_bandwidth is not None:
        return "cpu", "link_bandwidth paces CPU ranks only"
    return "cuda", "there is a GPU for each"


def gpu_identity(gpu: torch.device | int) -> str:
    """An index will not do: under some launchers every process sees its own GPU as number 0."""
    return str(torch.cuda.get_device_properties(gpu).uuid)


@cache
def give_autograd_a_context(gpu: torch.device) -> None:
    """Backward runs on a thread of its own, and torch warns if cuBLAS is the first to use CUDA there."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, device=gpu, requires_grad=True)
        torch.autograd.grad(x * x, x, x.detach())


def half_dtype(group: "Group") -> torch.dtype:
    """bfloat16, unless some rank's GPU only emulates it. torch's own check counts emulation, so says yes on a T4."""
    if not group.transport.on_gpu:
        return torch.bfloat16
    oldest = min(group.control.agree("the choice of a dtype", torch.cuda.get_device_properties(group.device).major))
    return torch.bfloat16 if oldest >= 8 else torch.float16


def say(message: str) -> None:
    """A notice. It keeps out of a script's standard output, but a notebook would paint standard error red."""
    print(f"minitp: {message}", file=sys.stdout if "ipykernel" in sys.modules else sys.stderr, flush=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_hardware(group: "Group") -> str:
    """Every rank calls this."""
    if not group.transport.on_gpu:
        return describe_processor()
    gpus = len(set(group.control.share("the description of the hardware", gpu_identity(group.device))))
    sharing = f", shared by {group.size} ranks that take turns" if gpus < group.size else ""
    return f"{gpus} x {torch.cuda.get_device_properties(group.device).name}{sharing}"


def describe_processor() -> str:
    processor = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{processor}, {cores()} CPU core{'s' * (cores() != 1)}"
