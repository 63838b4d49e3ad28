"""A strict stand-in for a GPU, so that the CUDA executor's real Python can run on CPU ranks.

cuda-bindings is the real one, and calls a `libcuda.so.1` that leads to `driver.py`. NVRTC is the real one. Kernels run
from their own source, built for the host. Streams are threads, so whatever is not ordered really runs out of order.
Tensors say that they are on the GPU, so minitp takes a GPU's branches.
"""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import minitp
from minitp import p2p
from minitp.p2p.cuda import executor
from minitp.p2p.cuda.watchdog import Watch
from minitp.ranks.devices import give_autograd_a_context

from .driver import Driver
from .fake_torch import patched_torch, start_nccl


@contextmanager
def installed(folder, index, **options):
    """Give this process GPU number `index`. The options are those of `Driver`."""
    os.environ["TRITON_INTERPRET"] = "1"
    give_autograd_a_context.cache_clear()
    driver = Driver(folder, index, **options)
    with driver.loaded(), patched_torch(driver):
        yield driver


def on_stand_in(world, folder, fn, *args, by_rank=None, nccl_p2p_disable="1", **options):
    """Call fn(group, driver, *args) on a new group, then tear down, and check that all was used by the rules.

    The group has NCCL, unless the ranks are given one `uuid`.
    """
    options |= (by_rank or {}).get(world.rank, {})
    watches = []

    def new_watch(*args):
        watches.append(Watch(*args))
        return watches[-1]

    with (
        mock.patch.object(executor, "Watch", new_watch),
        mock.patch.dict(os.environ, NCCL_P2P_DISABLE=nccl_p2p_disable),
        installed(folder, world.rank, **options) as driver,
    ):
        if "uuid" not in options:
            start_nccl(driver)
        group = minitp.Group(world.process_group, driver.device, timeout=60)
        try:
            result = fn(group, driver, *args)
            group.control.settle()
            driver.current_stream.drain()
            result = copy.deepcopy(result)
            assert driver.is_idle(), "main did not join"
            p2p.release(group)
        except BaseException as error:
            group.control.abort()
            error.add_note(f"the stand-in's complaints: {driver.complaints}")
            raise
        finally:
            for watch in watches:  # they would outlive this driver
                watch.stop()
        assert not driver.complaints, driver.complaints
        assert not driver.memory.leaks() or driver.may_leak, driver.memory.leaks()
    return result
