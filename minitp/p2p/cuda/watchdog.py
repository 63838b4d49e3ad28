"""Name the peer that a kernel gave up waiting for.

Such a kernel marks a table in host memory, and half a second later raises a fault. The fault says only "unspecified
launch failure", at some later CUDA call, and NCCL may then abort the process. So a thread watches the table.
"""

import ctypes
import sys
import threading

from ...ranks.errors import name_ranks
from .gpu import Gpu
from .launchers import TABLE_BYTES, late_peers

_EMPTY = bytes(TABLE_BYTES)


class Watch:
    def __init__(self, gpu: Gpu, rank: int, timeout: float) -> None:
        self._rank, self.timeout = rank, timeout
        self.table = gpu.allocate_on_host(TABLE_BYTES)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="minitp watch", daemon=True)
        self._thread.start()

    def failure(self) -> str | None:
        table = _EMPTY if self._closing.is_set() else ctypes.string_at(self.table, TABLE_BYTES)
        if table == _EMPTY:
            return None
        late = late_peers(table)
        return (
            f"the GPU of rank {self._rank} waited more than {self.timeout:g} s for "
            f"{name_ranks(sorted({peer for peer, _ in late}))}, which did not reach {late[0][1]}. If it is only slow, "
            "pass a larger `timeout`."
        )

    def stop(self) -> None:
        self._closing.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closing.wait(0.1):
            if failure := self.failure():
                print(f"minitp: {failure}", file=sys.stderr, flush=True)
                return
