"""The paced link: one rule for when received bytes may be used, shared by every transport."""

import math
import threading
import time
from numbers import Real

import torch

from .errors import RankError

_REMEMBERED = 16


class Link:
    """The wire into one rank. It carries one transfer at a time, and each takes bytes / bandwidth."""

    def __init__(self, bandwidth: float | None, timeout: float) -> None:
        self.bandwidth = bandwidth
        self._timeout = timeout
        self._busy: list[tuple[float, float]] = []  # the latest stretches, in order
        self._lock = threading.Lock()  # the copier and the compute thread share the wire

    def reserve(self, nbytes: int, ready: float) -> tuple[float, float]:
        """Queue a transfer that both ends were ready for at `ready`. Returns when it starts and when it is due.

        We may hear of a peer's later push before its earlier one, since they come over different sockets. So a
        transfer takes the wire's free time from `ready` on, also where that lies before another's.
        """
        if self.bandwidth is None:
            return ready, ready
        left, now, taken = self.seconds_for(nbytes), ready, []
        with self._lock:
            for begin, end in [*self._busy, (math.inf, math.inf)]:
                if begin > now:
                    taken.append((now, min(begin, now + left)))
                    if now + left <= begin:
                        break
                    left -= begin - now
                now = max(now, end)
            self._busy = sorted(self._busy + taken)
            if len(self._busy) > _REMEMBERED:  # what is forgotten counts as busy
                self._busy[: -_REMEMBERED + 1] = [(0.0, self._busy[-_REMEMBERED][1])]
        return taken[0][0], taken[-1][1]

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
