"""The launcher's handle on one worker: its process, its pipe and its printed output."""

import codecs
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import wait

from .channel import Channel
from .devices import LOOPBACK
from .fork_server import ForkedProcess, ForkServer
from .messages import Accepted, Connect, Leave, Reply, Run

_BOOT = """import sys
_, descriptor, parent, folder, *sys.path = sys.argv
from minitp.ranks.worker import main
main(int(descriptor), int(parent), folder)"""

_DEFAULTS = {
    # glibc would hand each large tensor back to the system, and the next one would page-fault all over again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20),
    "PYTHONFAULTHANDLER": "1",  # a crash prints the Python line it happened on
}
_FIXED = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,  # by interface, so that the machine's own name need not resolve
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "PYTHONIOENCODING": "utf-8",
    "PYTHONUNBUFFERED": "1",  # what a rank printed just before it died is the most useful thing it printed
    "MPLBACKEND": "agg",
}
_LEAST_PATIENCE = 1.0  # seconds to read a request: a shorter `timeout` is meant for collectives


def rank_environment(changes: dict[str, str] | None = None) -> dict[str, str]:
    return _DEFAULTS | dict(os.environ) | (changes or {}) | _FIXED


class Printout:
    """One of a worker's output streams. It is a nameless file, so that printing never blocks and survives a crash."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (it lives as long as the worker)
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self) -> str:
        """What was printed since the last call."""
        descriptor = self.file.fileno()
        data = os.pread(descriptor, os.fstat(descriptor).st_size - self._position, self._position)
        self._position += len(data)
        return self._decoder.decode(data)


class Worker:
    def __init__(self, folder: str, source: dict[str, str] | ForkServer, timeout: float) -> None:
        """`source` is the environment of a fresh interpreter, or the server to fork from."""
        self.stdout, self.stderr = Printout(), Printout()
        self._patience, self._is_frozen = max(timeout, _LEAST_PATIENCE), False
        self._accept_by = float("inf")
        ours, theirs = socket.socketpair()
        ours.settimeout(self._patience)
        self.channel = Channel(ours)
        self.process: subprocess.Popen[bytes] | ForkedProcess
        with theirs:
            if isinstance(source, ForkServer):
                descriptors = [each.fileno() for each in (theirs, self.stdout.file, self.stderr.file)]
                self.process = source.fork(descriptors, folder)
                return
            # A fresh interpreter, because a fork breaks CUDA. Its own session, so that Ctrl-C reaches only us.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), folder, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self.stdout.file,
                stderr=self.stderr.file,
                pass_fds=[theirs.fileno()],
                env=source,
                start_new_session=True,
            )

    def send(self, request: Connect | Run | Leave) -> bool:
        """False if the worker is dead or frozen, which `reply` then reports."""
        try:
            self.channel.send(request)
        except OSError as error:
            self._is_frozen = isinstance(error, TimeoutError)
            self.kill()
            return False
        self._accept_by = time.monotonic() + self._patience
        return True

    def reply(self) -> Reply | None:
        """The worker's answer if it is in, or why there will be none. Does not wait for a function to return."""
        try:
            while wait([self.channel.socket], 0):
                if not isinstance(message := self.channel.receive(), Accepted):
                    return message
                self._accept_by = float("inf")
            if self.is_alive():
                if time.monotonic() > self._accept_by:
                    raise TimeoutError
                return None
        except TimeoutError:
            self._is_frozen = True
        except OSError:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)
        self.kill()
        return Reply(error=self._cause_of_death(), timed_out=self._is_frozen, in_step=False)

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def forward_output(self) -> None:
        for printout, stream in ((self.stdout, sys.stdout), (self.stderr, sys.stderr)):
            if text := printout.take():
                print(text, end="", file=stream, flush=True)

    def kill(self) -> None:
        if self.process.returncode is None:  # until it is reaped, the id cannot be anyone else's
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.process.pid, signal.SIGKILL)  # a new fork may not lead its own group yet
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def close(self) -> None:
        self.kill()
        self.channel.socket.close()
        self.stdout.file.close()
        self.stderr.file.close()

    def _cause_of_death(self) -> str:
        if self._is_frozen:
            return f"its process did not respond within {self._patience:g} s, as if suspended, and had to be ended."
        code = self.process.returncode or 0
        if code >= 0:
            return f"its process exited with code {code}."
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return f"its process was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
