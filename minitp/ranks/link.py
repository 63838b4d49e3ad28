"""The paced link: one rule for when received bytes may be used, shared by every transport."""

import math
import threading
import time
from numbers import Real

import torch

from .errors import RankError


class Link:
    """The wire into one rank. It carries one transfer at a time, and each takes bytes / bandwidth."""

    def __init__(self, bandwidth: float | None, timeout: float) -> None:
        self.bandwidth = bandwidth
        self._timeout = timeout
        self._free_at = 0.0
        self._lock = threading.Lock()  # the copier and the compute thread share the wire

    def reserve(self, nbytes: int, ready: float) -> tuple[float, float]:
        """Queue a transfer that both ends were ready for at `ready`. Returns when it starts and when it is due."""
        if self.bandwidth is None:
            return ready, ready
        duration = self.seconds_for(nbytes)
        with self._lock:
            start = max(ready, self._free_at)
            self._free_at = start + duration
        return start, start + duration

    def seconds_for(self, nbytes: int) -> float:
        duration = nbytes / (self.bandwidth or math.inf)
        if duration > self._timeout:
            raise RankError(
                f"{nbytes:,} bytes at link_bandwidth={self.bandwidth:g} would take {duration:,.0f} s, more than the "
                f"time-out of {self._timeout:g} s. The unit is bytes per second: 100e6 is 100 MB/s."
            )
        return duration


def sleep_until(due: float) -> None:
    while (left := due - time.monotonic()) > 0:
        time.sleep(left)


def check_positive(name: str, value: object, unit: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number of {unit}, not {value!r}.")


def check_bandwidth(bandwidth: float | None, device: torch.device) -> None:
    if bandwidth is None:
        return
    check_positive("link_bandwidth", bandwidth, "bytes per second")
    if device.type != "cpu":
        raise ValueError("link_bandwidth paces CPU ranks; GPUs have a real link. Drop it, or pass device='cpu'.")
