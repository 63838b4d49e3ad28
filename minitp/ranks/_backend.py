"""Start and stop torch.distributed: NCCL where every rank has a GPU of its own, and gloo otherwise."""

from collections.abc import Callable
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist

from ._devices import gpu_identity
from ._mesh import START_UP_TIMEOUT
from ._post import StorePost


class Meeting:
    """One rank, before there is a process group. It opens the store and touches CUDA only when it has to."""

    def __init__(
        self, open_store: Callable[[timedelta], dist.Store], rank: int, size: int, local_rank: int, timeout: float
    ) -> None:
        self._open_store, self._rank, self._size, self._local_rank = open_store, rank, size, local_rank
        self._timeout, self._patience = timeout, max(timeout, START_UP_TIMEOUT)

    @cached_property
    def _store(self) -> dist.Store:
        return self._open_store(timedelta(seconds=self._patience))

    @property
    def gpu(self) -> int:
        return self._local_rank % torch.cuda.device_count()

    @cached_property
    def distinct_gpus(self) -> int:
        post, mine = StorePost(self._store, self._rank, self._size, self._patience), gpu_identity(self.gpu)
        post.post(mine, "the count of GPUs")
        return len({mine, *post.collect("the count of GPUs").values()})

    def start_backend(self, on_gpus: bool) -> dist.ProcessGroup:
        if on_gpus:
            torch.cuda.set_device(self.gpu)
        nccl = on_gpus and self.distinct_gpus == self._size
        dist.init_process_group(
            "nccl" if nccl else "gloo",
            store=self._store,
            rank=self._rank,
            world_size=self._size,
            timeout=timedelta(seconds=self._patience),
            device_id=torch.device("cuda", self.gpu) if nccl else None,
        )
        world = dist.group.WORLD
        assert world is not None
        world.set_timeout(timedelta(seconds=self._timeout))
        return world


def torchrun_store(patience: timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=patience))
    return dist.PrefixStore("minitp", store)


def stop_backend() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
