"""Run schedules on a CPU rank."""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from ...ranks import Group
from ..chunks import Costs
from ..executor import Executor, name_of
from ..pairing import pair_up
from ..streams import Device
from .devices import CpuDevice, DirectDevice, QueuedDevice
from .engines import Engines, Queue, Wakeup
from .signals import Signals
from .workspace import Workspace


class CpuExecutor(Executor):
    """What lasts from one schedule to the next: the workspace and the copier's thread."""

    def __init__(self, group: Group) -> None:
        assert group.control.sockets is not None
        self._control, self._sockets = group.control, group.control.sockets
        self._link, self._monitor = group.monitor.link, group.monitor
        self.workspace = Workspace(self._sockets)
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="minitp copier")
        self._wakeups = Wakeup(), Wakeup()

    def costs(self, dtype: torch.dtype) -> Costs | None:
        """None on an unpaced link. There a transfer is a copy by the same processor, so no matmul can hide it."""
        if self._link.bandwidth is None:
            return None
        flops = _matmul_flops(dtype, torch.get_num_threads())
        return Costs(flops, memory_bandwidth=10e9, link_bandwidth=self._link.bandwidth, piece_overhead=200e-6)

    def run(self, schedule: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        dev = QueuedDevice(self._sockets.rank, self._sockets.size, self.workspace, self._control.agree)

        def enqueue(_: Device) -> None:
            schedule(dev, *args, **kwargs)
            pair_up(self._control, name_of(schedule), dev, dev.syncs)

        self._run(dev, self._signals(schedule), enqueue)

    def run_agreed(self, schedule: Callable[..., None], /, *args: object) -> None:
        dev = QueuedDevice(self._sockets.rank, self._sockets.size, self.workspace, agree=None)
        self._run(dev, self._signals(schedule), lambda dev: schedule(dev, *args))

    def run_blocking(self, schedule: Callable[..., None], /, *args: object) -> None:
        signals = self._signals(schedule)
        dev = DirectDevice(self._sockets.rank, self._sockets.size, self.workspace, signals, self._link, self._monitor)
        self._run(dev, signals, lambda dev: schedule(dev, *args))

    def close(self) -> None:
        self._copier.shutdown()  # the memory goes when the last rank has dropped its mapping

    def _signals(self, schedule: Callable[..., None]) -> Signals:
        return Signals(self._sockets, name_of(schedule))

    def _run(self, dev: CpuDevice, signals: Signals, enqueue: Callable[[Device], None]) -> None:
        try:
            with torch.no_grad():
                enqueue(dev)
            self._monitor.count_schedule(signals.name, dev.pulled, dev.symmetric_bytes)
            if isinstance(dev, QueuedDevice):
                self._execute(dev.queues, signals)
        except BaseException:
            self._control.abort()  # peers must not wait for signals that will never come
            raise
        finally:
            dev.release()

    def _execute(self, queues: list[Queue], signals: Signals) -> None:
        engines = Engines(signals, self._link, self._monitor, self._sockets.timeout)
        *compute, copier = queues
        copying = self._copier.submit(engines.serve, [copier], self._wakeups[1]) if copier.steps else None
        engines.serve(compute, self._wakeups[0])
        if copying is not None:
            copying.result()
        if engines.failure is not None:
            raise engines.failure


@cache
def _matmul_flops(dtype: torch.dtype, threads: int) -> float:
    """Measured, because it differs a hundredfold between processors and dtypes."""
    a = torch.ones(256, 256, dtype=dtype, device="cpu")
    return 2 * 256**3 / min(timeit.repeat(lambda: a @ a, number=1, repeat=4))
