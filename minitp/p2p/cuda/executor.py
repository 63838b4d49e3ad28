"""The life of a GPU rank's P2P layer: set-up, one schedule after another, and teardown."""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress

import torch

from ...ranks import Group, RankError
from ...ranks.group import check_is_group
from ..chunks import Costs
from ..executor import Executor, Unavailable, name_of
from ..pairing import pair_up
from ..runtime import executor
from .arena import PAGE, Arena, Workspace, together
from .device import CudaDevice
from .gpu import DriverError, Gpu, Stream
from .launchers import MOST_RANKS, Flags
from .probe import PROBE_BYTES, Probe
from .watchdog import Watch

_SCHEDULE_KERNELS = ("signal_peer", "wait_for_peer", "barrier", "peer_copy", "reduce")
_HALF_FLOPS_PER_SM = {7: 1e12, 8: 2e12, 9: 5e12}  # roughly, by compute capability; newer ones count as 10e12


class CudaExecutor(Executor):
    def __init__(self, group: Group) -> None:
        if group.size > MOST_RANKS:
            raise Unavailable(f"minitp's kernels serve up to {MOST_RANKS} ranks, and this group has {group.size}")
        if any(group.control.agree("the start of the P2P layer", vote=int(os.environ.get("MINITP_P2P") == "0"))):
            raise Unavailable("MINITP_P2P is 0")
        self._group = group
        self._last_main: Stream | None = None
        together(group, "load minitp's kernels", self._load)
        with self.gpu.current():
            self._connect()
        self.workspace = Workspace(group, self.gpu)
        atexit.register(self._linger)

    def costs(self, dtype: torch.dtype) -> Costs:
        """The link is measured. The rest are estimates, which have not been tuned on a GPU."""
        half = self.gpu.sms * _HALF_FLOPS_PER_SM.get(self.gpu.capability[0], 10e12)
        flops = half if dtype.itemsize == 2 else half / 12
        return Costs(flops, memory_bandwidth=half / 300, link_bandwidth=self._link_bandwidth, piece_overhead=10e-6)

    def run(self, schedule: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        def enqueue(dev: CudaDevice) -> None:
            """On a GPU, a mismatch would not fail where it is made, but as wrong numbers in some later schedule."""
            dev.syncs = []
            schedule(dev, *args, **kwargs)
            self._group.control.agree(f"{name_of(schedule)} with {', '.join(dev.layout) or 'no symmetric memory'}")
            pair_up(self._group.control, name_of(schedule), dev, dev.syncs)

        self._run(name_of(schedule), enqueue)

    def run_agreed(self, schedule: Callable[..., None], /, *args: object) -> None:
        self._run(name_of(schedule), lambda dev: schedule(dev, *args))

    run_blocking = run_agreed

    def _run(self, name: str, enqueue: Callable[[CudaDevice], None]) -> None:
        group = self._group
        dev = CudaDevice(group.rank, group.size, self.gpu, self.workspace, self.flags)
        try:
            self._check_can_launch()
            with self.gpu.current():
                with torch.no_grad():
                    enqueue(dev)
                self._follow_last_schedule()
                dev.launch(labelled=group.monitor.spans is not None)
                self.workspace.keep(1)
        except BaseException:
            group.control.abort()
            raise
        finally:
            dev.release()
        group.monitor.count_schedule(name, dev.pulled, dev.symmetric_bytes)

    def set_timeout(self, seconds: float) -> None:
        self.watch.timeout, self.flags.team.timeout_ns = seconds, round(seconds * 1e9)

    def failure(self) -> str | None:
        return self.watch.failure()

    def close(self) -> None:
        atexit.unregister(self._linger)
        with self.gpu.current():
            self.workspace.keep(0)
            self._tables.free()
            self.watch.stop()
            self.gpu.free_on_host(self.watch.table)

    def _linger(self) -> None:
        """At exit, stay until the last schedule's closing barrier: until then, peers may be reading our memory.

        This involves no other host. One that has more to do must not keep us here, nor take our exit for a mismatch.
        """
        if self._last_main is not None and self._group.control.in_step and not self.failure():
            with suppress(DriverError), self.gpu.current():
                self.gpu.finishes(self._last_main, self._group.control.timeout)

    def _load(self) -> None:
        self.gpu = Gpu(self._group.device)
        with self.gpu.current():
            for kernel in _SCHEDULE_KERNELS:
                self.gpu.load(kernel)

    def _connect(self) -> None:
        group, gpu, timeout = self._group, self.gpu, self._group.control.timeout
        self._tables = Arena(group, gpu, PAGE)  # apart from the workspace, so that growing that loses no flag
        self._tables.local.zero_()
        gpu.synchronize()
        group.control.agree("the clearing of the flags")  # or a late rank would wipe out an early peer's signal

        self.watch = Watch(gpu, group.rank, timeout)
        self.flags = Flags(group.rank, self._tables.addresses, self.watch.table, timeout)
        held, probe = [self._tables], None
        try:
            held.append(Arena(group, gpu, PROBE_BYTES))
            probe = Probe(group, gpu, held[-1], self.flags, self._tables.local)
            self._link_bandwidth = probe.run()
        except Unavailable as reason:
            self.watch.stop()
            if probe is not None:
                self._note_faulty_link(str(reason), probe.spoilt_the_gpu)
            for arena in held:
                arena.free()
            raise
        held[-1].free()

    def _note_faulty_link(self, reason: str, spoilt_the_gpu: bool) -> None:
        """Raises unless these processes can go on over NCCL."""
        group = self._group
        group.transport.no_p2p = group.transport.faulty_link = reason
        nccl_uses_it = group.transport.has_nccl and os.environ.get("NCCL_P2P_DISABLE") != "1"
        # After a stuck transfer, every synchronisation, and every kernel yet to be loaded, would wait for it or fail.
        if any(group.control.agree("the end of the probe", vote=int(spoilt_the_gpu or nccl_uses_it))):
            group.control.abort()
            raise RankError(
                f"{reason}. These processes cannot go on, and NCCL must not use that link either. The next ranks.run "
                "starts new ones that avoid it. Under torchrun, set MINITP_P2P=0 and NCCL_P2P_DISABLE=1 for that."
            ) from None

    def _check_can_launch(self) -> None:
        if failure := self.failure():
            raise RankError(failure)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot capture minitp's schedules: each replay needs new epochs.")

    def _follow_last_schedule(self) -> None:
        """They share the workspace, also when the caller has changed streams in between."""
        main = self.gpu.streams()[0]
        if self._last_main is not None and self._last_main.cuda_stream != main.cuda_stream:
            self.gpu.order(self._last_main, main)
        self._last_main = main


def cuda_executor(group: Group, what: str) -> CudaExecutor:
    check_is_group(group)
    if not group.transport.on_gpu:
        raise ValueError(
            f"{what} needs GPU ranks, and these are on the CPU. check_on_host runs a kernel without a GPU."
        )
    found = executor(group)
    assert isinstance(found, CudaExecutor)
    return found
