"""Find out whether the GPUs really reach each other's memory, before any kernel spins on it.

The driver's own answer is not enough: behind some IOMMUs and PCIe switches it says yes, and then delivers wrong data
or none. So each way in which minitp crosses the link is tried with data that can be checked.
"""

import time

import torch
from torch import Tensor

from ...ranks import Group
from . import launchers
from .arena import Arena, together
from .gpu import Gpu

PROBE_BYTES = 16 * 2**20
_PATTERN_BYTES = 2**18
_PATIENCE = 10.0  # seconds
_TIMED_COPIES = 8


class Probe:
    def __init__(self, group: Group, gpu: Gpu, arena: Arena, tables: Arena, late: int) -> None:
        self._group, self._gpu, self._arena, self._tables = group, gpu, arena, tables
        self._flags = launchers.Flags(group.rank, tables.addresses, late, group.control.timeout)
        self._stream = gpu.side_streams[-1]
        self._peers = [(group.rank + step) % group.size for step in range(1, group.size)]
        self.spoilt_the_gpu = False  # a transfer is stuck, or has faulted

    def run(self) -> float:
        """Raises Unavailable on all ranks, or returns the bytes per second that this rank could pull."""
        for what, step in (
            ("write a test pattern", self._write_pattern),
            ("read a peer's memory with the copy engine", lambda: self._read_patterns(by_kernel=False)),
            ("read a peer's memory from a kernel", lambda: self._read_patterns(by_kernel=True)),
            ("write to a peer's memory from a kernel and a stream", self._signal),
            ("receive a peer's signal", self._receive),
            ("time a copy from a peer", self._time_copies),
        ):
            together(self._group, what, step)
        return self._bandwidth

    def _write_pattern(self) -> None:
        self._arena.local[:_PATTERN_BYTES].copy_(_pattern(self._group.rank))
        self._gpu.synchronize()

    def _read_patterns(self, by_kernel: bool) -> None:
        landing = self._arena.local[_PATTERN_BYTES : 2 * _PATTERN_BYTES]
        for peer in self._peers:
            landing.zero_()
            self._gpu.synchronize()
            copy = landing.data_ptr(), self._arena.addresses[peer], _PATTERN_BYTES
            if by_kernel:
                self._gpu.launch(self._stream, launchers.peer_copy(*copy))
            else:
                self._gpu.copy(self._stream, *copy)
            self._finish()
            if not torch.equal(landing.cpu(), _pattern(peer)):
                raise RuntimeError(f"the data from rank {peer} arrived wrong (an IOMMU or PCIe ACS can cause this)")

    def _signal(self) -> None:
        for peer in self._peers:
            self._gpu.launch(self._stream, self._flags.signal(0, peer))
            self._gpu.submit(self._stream, self._gpu.batch([("write", self._second_slot(peer, self._group.rank), 1)]))
        self._finish()

    def _receive(self) -> None:
        slots = self._tables.local.view(torch.int64)[: 2 * launchers.MOST_RANKS].cpu().view(2, -1)
        for peer in self._peers:
            if slots[:, peer].tolist() != [1, 1]:
                raise RuntimeError(f"the flag from rank {peer} never arrived")
            self._gpu.launch(self._stream, self._flags.wait(peer, 0))  # which cannot spin now
            self._gpu.submit(self._stream, self._gpu.batch([("equal", self._second_slot(self._group.rank, peer), 1)]))
        self._finish()

    def _second_slot(self, reader: int, writer: int) -> int:
        return self._tables.addresses[reader] + 8 * (launchers.MOST_RANKS + writer)

    def _time_copies(self) -> None:
        half, source = PROBE_BYTES // 2, self._arena.addresses[(self._group.rank + 1) % self._group.size]
        start = time.perf_counter()
        for _ in range(_TIMED_COPIES):
            self._gpu.copy(self._stream, self._arena.local.data_ptr() + half, source, half)
        self._finish()
        self._bandwidth = _TIMED_COPIES * half / (time.perf_counter() - start)

    def _finish(self) -> None:
        self.spoilt_the_gpu = True
        if not self._gpu.finishes(self._stream, min(_PATIENCE, self._group.control.timeout / 2)):
            raise RuntimeError("the transfer never finished")
        self.spoilt_the_gpu = False


def _pattern(rank: int) -> Tensor:
    """Never zero, different on each rank, and with a prime period, so that a shifted copy differs too."""
    return ((torch.arange(_PATTERN_BYTES, device="cpu") * (rank + 1)) % 251 + 1).to(torch.uint8)
