"""End a wait that the GPU would never come out of, and name the peer.

A stream memory operation has no time-out, so a thread watches each stream's status word. To release the wait would
hand the caller wrong numbers. So the thread launches a kernel that faults, which ends this process's use of CUDA. The
fault says only "unspecified launch failure", at some later CUDA call, so the cause is printed first.

A kernel that spins has its own time-out. It marks a table in host memory, and faults half a second later.
"""

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress

from ...ranks.control import Control
from ...ranks.errors import RankError, name_ranks
from ...ranks.sockets import LEASES
from ..streams import STREAM_NAMES
from .flags import FRESH, ROW_BYTES, Awaited
from .gpu import DriverError, Gpu
from .launchers import MOST_RANKS, TABLE_BYTES, Flags, late_peers

_EMPTY = bytes(TABLE_BYTES)
_WORDS = LEASES * len(STREAM_NAMES)
_PERIOD, _PATIENCE = 0.1, 10.0  # seconds


class Watch:
    def __init__(self, gpu: Gpu, rank: int, control: Control) -> None:
        self._gpu, self._rank, self._control, self.timeout = gpu, rank, control, control.timeout
        self.table = gpu.allocate_on_host(3 * TABLE_BYTES + 8 * _WORDS)
        self._spare, self.status = self.table + TABLE_BYTES, self.table + 3 * TABLE_BYTES
        self._unread = Flags(0, [self._spare] * 2, self._spare + TABLE_BYTES, timeout=0)
        self.mark = self._unread.signal(2, 1)  # a kernel that does nothing of consequence, and ends at once
        self.awaited: dict[Awaited, int] = {}
        self._stream, self._failure = gpu.new_stream(urgent=True), ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="minitp watch", daemon=True)
        self._thread.start()

    def failure(self) -> str | None:
        table = _EMPTY if self._closing.is_set() else ctypes.string_at(self.table, TABLE_BYTES)
        if table == _EMPTY:
            return self._failure or None
        late = late_peers(table)
        return self._timed_out(sorted({peer for peer, _ in late}), late[0][1])

    def stop(self) -> None:
        self._closing.set()
        self._thread.join()

    def _watch(self) -> None:
        halves = (ctypes.c_uint32 * (2 * _WORDS)).from_address(self.status)  # the wait's place, and FRESH
        since = [time.monotonic()] * _WORDS
        while not self.failure():
            if self._closing.wait(_PERIOD):
                return
            with suppress(RankError):  # the control keeps the cause
                self._control.poll()
            for word in range(_WORDS):
                if not (place := halves[2 * word]) or halves[2 * word + 1] == FRESH >> 32:
                    halves[2 * word + 1], since[word] = 0, time.monotonic()
                elif not self._failure:
                    self._failure = self._why_hopeless([*self.awaited][place - 1], time.monotonic() - since[word])
        print(f"minitp: {self.failure()}", file=sys.stderr, flush=True)
        if self._failure:
            self._fault()

    def _why_hopeless(self, awaited: Awaited, seconds: float) -> str:
        assert self._control.sockets is not None
        if not self._control.in_step:
            return self._control.cause or f"the group failed while the GPU of rank {self._rank} waited for a peer."
        if seconds > self.timeout:
            return self._timed_out(self._absent(awaited), awaited.what)
        if lost := sorted(self._control.sockets.lost):
            return f"{name_ranks(lost)} failed or exited while the GPU of rank {self._rank} waited for {awaited.what}."
        return ""

    def _absent(self, awaited: Awaited) -> list[int]:
        with suppress(DriverError), self._gpu.current():
            self._gpu.copy(self._stream, self._spare, awaited.row, ROW_BYTES)
            self._gpu.finishes(self._stream, 1.0)
        flags = (ctypes.c_uint64 * MOST_RANKS).from_address(self._spare)
        return sorted([peer for peer in awaited.peers if flags[peer] != awaited.value] or awaited.peers)

    def _timed_out(self, peers: list[int], what: str) -> str:
        return (
            f"the GPU of rank {self._rank} waited more than {self.timeout:g} s for {name_ranks(peers)}, which did not "
            f"reach {what}. If it is only slow, pass a larger `timeout`."
        )

    def _fault(self) -> None:
        with suppress(DriverError), self._gpu.current():
            self._gpu.launch(self._stream, self._unread.wait(1, 1))  # for a flag that nobody raises
            if not self._gpu.finishes(self._stream, _PATIENCE):  # it shares a hardware queue with the stuck stream
                os._exit(1)
