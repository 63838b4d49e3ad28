"""Stop ranks that run too long, print too much or take too much memory, and keep a little of what they printed."""

import io
import mmap
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...ranks.process import Worker

_MOST_OUTPUT = 2**20  # bytes, from all ranks in one check
_MOST_MEMORY = 2**30  # bytes that a rank may grow by
_KEPT = 20_000  # characters


class Watchdog:
    """`cause` is set if it had to end the workers. Each then prints the line that it had reached, as it dies."""

    def __init__(self, workers: Sequence[Worker], seconds: float) -> None:
        self.cause: str | None = None
        self._workers, self._seconds = list(workers), seconds
        self._deadline = time.monotonic() + seconds
        self._printed_before, self._memory_before = self._printed(), self._memory()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while self.cause is None:
            if self._done.wait(0.05):
                return
            with suppress(ValueError, OSError):  # the launcher has closed the workers
                self.cause = self._excess()
        self._signal(signal.SIGABRT)
        if not self._done.wait(1):
            self._signal(signal.SIGKILL)

    def _excess(self) -> str | None:
        if self._printed() - self._printed_before > _MOST_OUTPUT:
            return "It was stopped after printing more than 1 MiB. Is there a print in an endless loop?"
        if self._memory() - self._memory_before > _MOST_MEMORY:
            return "It was stopped after taking more than 1 GiB of memory. Does something grow without end?"
        if time.monotonic() > self._deadline:
            return f"It was stopped at the time limit of {self._seconds:g} s. Is there an endless loop, or a deadlock?"
        return None

    def _printed(self) -> int:
        files = [printout.file for worker in self._workers for printout in (worker.stdout, worker.stderr)]
        return sum(os.fstat(file.fileno()).st_size for file in files)

    def _memory(self) -> int:
        """The most that any worker holds. Only Linux says."""
        pages = [0]
        for worker in self._workers:
            with suppress(OSError):
                pages.append(int(Path(f"/proc/{worker.process.pid}/statm").read_text().split()[1]))
        return max(pages) * mmap.PAGESIZE

    def _signal(self, number: int) -> None:
        for worker in self._workers:
            if worker.process.returncode is None:  # until it is reaped, the id cannot be anyone else's
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.process.pid, number)


class Excerpt(io.StringIO):
    """A stream that keeps its first or its last characters."""

    def __init__(self, keep_end: bool) -> None:
        super().__init__()
        self.text, self._keep_end = "", keep_end

    def write(self, text: str) -> int:
        self.text = (self.text + text[-_KEPT:])[-_KEPT:] if self._keep_end else (self.text + text[:_KEPT])[:_KEPT]
        return len(text)
