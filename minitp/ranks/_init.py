"""A Group for a process that something else started, such as torchrun."""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from ._devices import LOOPBACK, choose_device
from ._mesh import START_UP_TIMEOUT
from .group import Group


def init(
    process_group: dist.ProcessGroup | None = None,
    *,
    device: str = "auto",
    link_bandwidth: float | None = None,
    timeout: float = 60,
) -> Group:
    """This process's Group: all of torchrun's ranks, or those of `process_group`. Every member calls it.

    Outside torchrun it is a group of one, which gives the unsplit model. Where torch.distributed is already
    running, "auto" follows its backend. The options are those of `launch`.
    """
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(
            f"expected a ProcessGroup that this rank belongs to, not {process_group!r}. "
            "For a DeviceMesh, pass mesh['tp'].get_group()."
        )
    if dist.is_initialized():
        process_group = process_group or dist.group.WORLD
        if device == "auto":
            device = "cuda" if "nccl" in dist.get_backend_config(process_group) else "cpu"
        chosen = choose_device(1, device, link_bandwidth, timeout)
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        chosen = choose_device(on_this_host, device, link_bandwidth, timeout)
        if on_this_host == size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK)
        process_group = start_backend(chosen, int(os.environ.get("LOCAL_RANK", 0)), timeout)
        atexit.register(stop_backend)
    else:
        chosen = choose_device(1, device, link_bandwidth, timeout)

    if chosen.type == "cuda":
        chosen = torch.device("cuda", torch.cuda.current_device())
    group = Group(process_group, chosen, timeout)
    group.link_bandwidth = link_bandwidth
    return group


def start_backend(
    device: torch.device, gpu: int, timeout: float, store: dist.Store | None = None, rank: int = -1, size: int = -1
) -> dist.ProcessGroup:
    """Start gloo or NCCL. Without a store, the rank and size come from torchrun's environment."""
    if device.type == "cuda":
        torch.cuda.set_device(gpu)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=max(timeout, START_UP_TIMEOUT)),
        device_id=torch.device("cuda", gpu) if device.type == "cuda" else None,
    )
    world = dist.group.WORLD
    assert world is not None
    world.set_timeout(timedelta(seconds=timeout))
    return world


def stop_backend() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
