import gc
import os
import resource

import psutil
import pytest
import torch

import minitp
from minitp import p2p
from minitp.p2p.cpu import workspace
from minitp.p2p.runtime import executor


def gather(group, rows):
    return minitp.all_gather_matmul(torch.ones(rows, 256), [torch.ones(256, 1)], group)[0]  # 1 KiB a row


def test_it_is_reused_and_follows_the_largest_op(pool):
    def run(world):
        group, sizes, descriptors = minitp.init(world.process_group), [], []
        gc.collect()
        for rows in [10, 1000, 10, 5000, 10, *[5000] * 20]:
            gather(group, rows)
            sizes.append(executor(group).leases[0].arenas[-1].nbytes / 2**20)
            descriptors.append(len(os.listdir("/dev/fd")))
        return sizes, descriptors

    for sizes, descriptors in pool(2).run(run):
        assert sizes == [1, 1, 1] + [6] * 22
        assert max(descriptors) == descriptors[0]  # outgrown arenas were let go


def test_it_can_grow_in_the_middle_of_a_schedule(pool):
    def schedule(dev, small, large):
        buffers = [dev.symmetric_like(small), dev.symmetric_like(large)]
        for buffer, value in zip(buffers, (10, 20), strict=True):
            dev.main.copy(buffer.local, torch.full_like(buffer.local, value + dev.rank))
        dev.main.barrier()
        for buffer, out in zip(buffers, (small, large), strict=True):
            dev.main.pull(out, buffer.on(1 - dev.rank))
        dev.main.barrier()

    def run(world):
        small, large = torch.zeros(3), torch.zeros(2**20)
        p2p.run(minitp.init(world.process_group), schedule, small, large)
        return small.unique().tolist(), large.unique().tolist()

    assert pool(2).run(run) == [([11], [21]), ([10], [20])]


def test_dropping_buffers_on_one_rank_does_not_communicate(pool):
    def run(world):
        group, kept = minitp.init(world.process_group), []
        p2p.run(group, lambda dev: kept.append(dev.symmetric([8], torch.float32)))
        if world.rank == 0:
            del group
            kept.clear()
            gc.collect()
        return world.all_reduce(torch.tensor(1)).item()

    assert pool(2).run(run) == [2, 2]


def test_memory_that_the_system_refuses_is_an_error_with_a_remedy(pool):
    def run(world):
        group, limits = minitp.init(world.process_group), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 * 2**20, limits[1]))  # as small as a container's /dev/shm
        try:
            p2p.run(group, lambda dev: dev.symmetric([100 * 2**20], torch.uint8))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(minitp.RankError, match=r"needs 134,217,728 bytes of shared memory.*refused.*stage='ring'"):
        pool(2).run(run)
    assert pool(2).run(lambda group: len(gather(group, 3))) == [6, 6]


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="only Linux enforces a limit on addresses")
def test_running_out_of_memory_while_it_grows_gives_the_sizes_and_the_remedy(pool):
    def run(world):
        group, limits = minitp.init(world.process_group), resource.getrlimit(resource.RLIMIT_AS)
        gather(group, 3)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20, limits[1]))
        try:
            p2p.run(group, lambda dev: dev.symmetric([100 * 2**20], torch.uint8))
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)

    with pytest.raises(minitp.RankError, match=r"MemoryError.*134,217,728 bytes.*beside the 1,048,576.*stage='ring'"):
        pool(2).run(run)


@pytest.mark.skipif(not os.path.exists("/proc/meminfo"), reason="only Linux says how much memory is free")
def test_more_than_is_free_is_refused_before_it_is_touched(pool):
    with pytest.raises(minitp.RankError, match=r"only [\d,]+ bytes are free"):
        pool(2).run(p2p.run, lambda dev: dev.symmetric([2**50], torch.uint8))


@pytest.mark.parametrize(("limit", "free"), [("max", 1024_000), ("5000", 3500)])
def test_a_containers_limit_counts(tmp_path, limit, free):
    files = {
        "proc/meminfo": "MemTotal: 2000 kB\nMemAvailable: 1000 kB\n",
        "sys/fs/cgroup/memory.max": f"{limit}\n",
        "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3000\nshmem 500\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert workspace.free_memory(tmp_path) == free


def test_without_linuxs_calls_a_temporary_file_serves(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    with open(workspace._create(3 * 2**20, 1), "rb") as file:
        status = os.fstat(file.fileno())
    assert (status.st_size, status.st_nlink) == (3 * 2**20, 0)
