"""The CUDA executor's real Python, across processes, over the stand-in driver."""

import threading
import weakref
from unittest import mock

import psutil
import pytest
import torch
from torch.testing import assert_close

import minitp
from minitp import course, p2p
from minitp.doctor import checks
from minitp.p2p import cuda, schedules
from minitp.p2p.cuda.gpu import Gpu
from tests.helpers import PATIENCE, values


def ones(group, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=group.device)


def run_check(group, driver, check, scale=1):
    p2p.run(group, schedules.all_gather, ones(group, group.size, 1), ones(group, 1))
    driver.mode.everywhere = check is checks.no_host_sync
    check(group, scale)
    return driver.calls


@pytest.mark.parametrize("check", checks.CHECKS, ids=lambda check: check.__name__)
def test_the_checks_that_real_gpus_run(stand_in, check):
    for calls in stand_in(3, run_check, check):
        assert calls["cuLaunchKernel"] + calls["cuStreamBatchMemOp"] > 12  # the set-up and one gather make 12


@pytest.mark.parametrize("size", [1, 2])
def test_other_rank_counts(stand_in, size):
    def run(group, driver):
        checks.collectives(group, 1)
        checks.fused_ops(group, 1)
        return driver.calls["cuLaunchKernel"]

    assert all(stand_in(size, run))


@pytest.mark.parametrize("slow", [0, 1, 2, 3])
def test_any_stream_of_one_rank_may_lag(stand_in, slow):
    assert stand_in(3, run_check, checks.fused_ops, by_rank={1: {"slow": [slow]}})


def test_no_schedule_deadlocks_when_all_streams_share_a_hardware_queue(stand_in):
    for check in (checks.fused_ops, checks.flag_gemm):
        assert stand_in(3, run_check, check, one_queue=True)


def test_the_stand_in_catches_an_executor_that_forgets_to_order_streams(stand_in):
    def run(group, driver):
        checks.fused_ops(group, 1)
        real, copier = Gpu.order, driver.streams[48]

        def order(gpu, first, then):
            if first is not copier or then is driver.current_stream:
                real(gpu, first, then)

        copier._delay = 0.3
        x, weight = course.values(group, group.rank, 4, 3), course.values(group, 9, 3, 2)
        with mock.patch.object(Gpu, "order", order):
            return bool(minitp.all_gather_matmul(x, [weight], group, chunks=1)[0].isnan().any())

    assert any(stand_in(2, run))


def test_the_stand_in_holds_a_dropped_tensor_only_while_a_stream_may_use_it(stand_in):
    def run(group, driver):
        def survives_more_allocations():
            for _ in range(2):
                torch.empty(2**26, dtype=torch.uint8, device=group.device)
            return storage() is not None

        x, gate = ones(group, 3), threading.Event()
        storage = weakref.ref(x.untyped_storage())
        in_use = survives_more_allocations()
        driver.current_stream.enqueue(None, gate.wait)
        del x
        in_flight = survives_more_allocations()
        gate.set()
        driver.synchronize()
        return in_use, in_flight, survives_more_allocations()

    assert stand_in(1, run) == [(True, True, False)]


def test_the_stand_in_keeps_no_memory_of_a_finished_test(stand_in):
    """Or this file's ranks would grow by gigabytes."""

    def run(group, driver):
        p2p.run(group, lambda dev: dev.symmetric([2**27], torch.uint8))
        ones(group, 2**27, dtype=torch.uint8)
        return psutil.Process().memory_info().rss

    sizes = [stand_in(1, run)[0] for _ in range(5)]
    assert sizes[-1] - sizes[1] < 2**27


def test_an_op_waits_for_nothing_and_pulls_with_the_copy_engine(stand_in):
    def run(group, driver):
        x, weight = course.values(group, group.rank, 8, 3), course.values(group, 9, 3, 2)
        minitp.all_gather_matmul(x, [weight], group, chunks=2)
        driver.synchronize()
        driver.log.clear()
        waits = driver.host_waits
        with group.count() as traffic:
            minitp.all_gather_matmul(x, [weight], group, chunks=2)
        waits = driver.host_waits - waits
        driver.synchronize()
        names = [
            [e.name.partition("<")[0].split("::")[-1] for e in driver.log if e.stream == s] for s in driver.streams
        ]
        return waits, traffic.bytes, names

    main = ["copy_", "mm", "copy_"]  # and no kernel for a barrier
    assert stand_in(3, run) == [(0, 2 * 8 * 3 * 8, [main, ["mm"] * 2, ["mm"] * 2, ["Memcpy DtoD"] * 4, []])] * 3


def test_a_thread_without_a_context_and_a_change_of_stream(stand_in):
    """As autograd's threads are. The second op must wait for the first, whose stream is slow."""

    def run(group, driver):
        xs, outs = course.values(group, 0, 2, 2, 5), ones(group, 2, 2, 5, dtype=torch.float64)
        p2p.run(group, schedules.all_gather, outs[0], xs[0, group.rank])
        other = driver.new_stream()

        def second():
            with type(driver.mode)(driver).on_this_thread() as mode, torch.cuda.stream(other):
                mode.everywhere = True
                p2p.run(group, schedules.all_gather, outs[1], xs[1, group.rank])

        thread = threading.Thread(target=second)
        thread.start()
        thread.join(PATIENCE)
        driver.synchronize()
        return outs

    for outs in stand_in(2, run, slow=[0]):
        assert torch.equal(outs, values(0, 2, 2, 5))


def test_the_workspace_grows_in_the_middle_of_a_schedule_and_stays_bounded(stand_in):
    def two_buffers(dev, outs, xs):
        for out, x in zip(outs, xs, strict=True):
            schedules.all_gather(dev, out, x)

    def run(group, driver):
        sizes = []
        for lengths in ((10, 300_000), (10, 10), (2_000_000, 10), (10, 10)):
            xs = [course.values(group, length, group.size, length) for length in lengths]
            outs = [torch.empty_like(x) for x in xs]
            p2p.run(group, two_buffers, outs, [x[group.rank] for x in xs])
            assert_close(outs, xs)
            sizes.append(sum(nbytes for kind, nbytes in driver.memory.leaks() if kind == "device") / 2**20)
        return sizes

    assert stand_in(2, run, by_rank={1: {"slow": [0]}}) == [[6, 6, 18, 18]] * 2  # 2 MiB of them are the flags'


def test_too_little_gpu_memory_on_one_rank_is_named_on_all(stand_in):
    def run(group, driver):
        x = ones(group, 10 * 2**20)
        with pytest.raises(MemoryError, match=r"rank 1 could not allocate 50,331,648 bytes.*OUT_OF_MEMORY.*'ring'"):
            p2p.run(group, schedules.all_reduce, x, x)
        group.control.in_step, group.control.agree, driver.may_leak = True, lambda call, vote=0: [vote], True
        group.transport.executor.watch.stop()
        group.transport.executor = None
        return driver.memory.leaks()

    assert stand_in(2, run, by_rank={1: {"most_bytes": 2**25}}) == [[("device", 2**21), ("imported", 2**21)]] * 2


def test_other_dtypes_and_strides_are_reduced_by_torch(stand_in):
    def run(group, driver):
        parts = torch.arange(24, device=group.device).view(2, 3, 4)
        outs = ones(group, 3, 4, dtype=torch.int64), ones(group, 4, 3).T
        p2p.run(group, lambda dev: [dev.main.reduce(out, parts.to(out.dtype)) for out in outs[:1]])
        halves = parts.float()
        p2p.run(group, lambda dev: dev.main.reduce(outs[1], halves))
        return outs

    ((integers, strided),) = stand_in(1, run)
    assert integers.tolist() == strided.tolist() == torch.arange(24).view(2, 3, 4).sum(0).tolist()


def test_a_changed_kernel_runs_and_its_bytes_are_counted(stand_in):
    def run(group, driver):
        doubled = cuda.kernel_source("one_shot_all_reduce").replace("length, 1.0", "length, 2.0")
        with group.count() as traffic:
            small = cuda.all_reduce(course.values(group, group.rank, 6, 2).T, group, doubled)
            large = cuda.all_reduce(course.values(group, group.rank, 60_000), group)
        return small, large, traffic.bytes_by_op

    for small, large, nbytes in stand_in(3, run):
        assert_close(small, 2 * sum(values(rank, 6, 2) for rank in range(3)).T)
        assert_close(large, sum(values(rank, 60_000) for rank in range(3)))
        assert nbytes == {"one_shot_all_reduce": 2 * 96, "two_shot_all_reduce": 640_000}


def capturing(group, driver):
    p2p.run(group, lambda dev: None)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        p2p.run(group, lambda dev: dev.symmetric([4], torch.float32))


def schedule(enqueue):
    return lambda group, driver: p2p.run(group, enqueue)


def pulling_private_memory(group, driver):
    p2p.run(group, lambda dev: dev.main.pull(ones(group, 2), p2p.Remote(1 - dev.rank, ones(group, 2))))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (schedule(lambda dev: dev.main.wait(1 - dev.rank, dev.main)), "of rank 1, which sends it none"),
        (schedule(lambda dev: (dev.main.signal(1 - dev.rank), dev.main.wait(1 - dev.rank, dev.copier))), "never end"),
        (schedule(lambda dev: dev.rank and dev.copier.barrier()), "`copier` of rank 1 waits for rank 0 at a barrier"),
        (schedule(lambda dev: dev.symmetric([4 + dev.rank], torch.float32)), r"rank 1: .*dev.symmetric\(\[5\]"),
        (schedule(lambda dev: dev.main.reduce(torch.ones(2), torch.ones(2, 2))), "cannot use a tensor on cpu"),
        (pulling_private_memory, "from dev.symmetric in this same schedule"),
        (capturing, "cannot grow in a CUDA graph. Run the same step once"),
        (lambda group, _: cuda.all_reduce(ones(group, 2 + group.rank), group), r"one_shot_all_reduce\(float32\[3\]"),
        (lambda group, _: cuda.all_reduce(ones(group, 2), group, cuda.kernel_source("barrier")), "not barrier"),
    ],
)
def test_mistakes_are_named_before_anything_is_launched(stand_in, mistake, message):
    with pytest.raises(minitp.RankError, match=message):
        stand_in(2, mistake)


def test_all_reduce_on_cpu_ranks_points_to_the_host_runner(alone):
    with pytest.raises(ValueError, match=r"needs GPU ranks.*check_on_host"):
        cuda.all_reduce(torch.ones(2), alone)
