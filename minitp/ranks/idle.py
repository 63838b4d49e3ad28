"""Give back what an open notebook is not using."""

import threading
from collections.abc import Callable

IDLE_SECONDS = 120.0


class IdleTimer:
    """A lock. `on_idle` is called, with the lock held, once nobody has taken it for IDLE_SECONDS."""

    def __init__(self, on_idle: Callable[[], None]) -> None:
        self._on_idle, self._lock = on_idle, threading.RLock()
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        try:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = threading.Timer(IDLE_SECONDS, self._expire)
            self._timer.daemon = True
            self._timer.start()
        finally:
            self._lock.release()

    def _expire(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():  # or it was taken again as this timer ran out
                self._on_idle()
