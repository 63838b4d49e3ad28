"""The launcher's handle on one worker: its process, its pipe and its printed output."""

import codecs
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection

from ._devices import LOOPBACK
from ._messages import Connect, Leave, Reply, Run

_BOOT = """import sys
_, descriptor, parent, folder, *sys.path = sys.argv
from minitp.ranks._worker import main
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
_SEND_TIMEOUT = 60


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
    def __init__(self, folder: str, environment: dict[str, str]) -> None:
        self.stdout, self.stderr = Printout(), Printout()
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_TIMEOUT, 0))
        with theirs:
            # A fresh interpreter, because a fork breaks CUDA. Its own session, so that Ctrl-C reaches only us.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), folder, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self.stdout.file,
                stderr=self.stderr.file,
                pass_fds=[theirs.fileno()],
                env=_DEFAULTS | environment | _FIXED,
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())

    def send(self, request: Connect | Run | Leave) -> None:
        try:
            self.connection.send(request)
        except OSError:  # dead or frozen: `reply` will report it
            self.kill()

    def reply(self) -> Reply | None:
        """The worker's answer if it is in, or the cause of its death. Does not wait."""
        if self.connection.poll():
            with suppress(EOFError, OSError):
                return self.connection.recv()
        elif self.is_alive():
            return None
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        self.kill()
        return Reply(error=self._cause_of_death(), in_step=False)

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def forward_output(self) -> None:
        for printout, stream in ((self.stdout, sys.stdout), (self.stderr, sys.stderr)):
            if text := printout.take():
                print(text, end="", file=stream, flush=True)

    def kill(self) -> None:
        if self.process.returncode is None:  # until it is reaped, the id cannot be anyone else's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def close(self) -> None:
        self.kill()
        self.connection.close()
        self.stdout.file.close()
        self.stderr.file.close()

    def _cause_of_death(self) -> str:
        code = self.process.returncode
        if code >= 0:
            return f"its process exited with code {code}."
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return f"its process was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
