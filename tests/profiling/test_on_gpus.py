"""The profiler's and the benchmark's GPU code, on made-up events and on the stand-in."""

import json
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

import minitp
from minitp import bench, course
from minitp.bench import gpus, one_gpu
from minitp.bench.timing import Case
from minitp.profiling.gpu_spans import DeviceEvent, gpu_spans


def test_kernels_and_copies_are_sorted_into_lanes():
    lanes, launched = ["main", "copier"], Counter(signal_peer=2)
    events = [
        DeviceEvent("a mark", 7, -1, 0),
        DeviceEvent("signal_peer", 7, 0, 0.1),
        DeviceEvent("signal_peer", 7, 0.9, 1),
        DeviceEvent("void at::native::(anonymous namespace)::silu_kernel<float>(int, at::Array<char*, 2>)", 7, 1, 2),
        DeviceEvent("Memcpy DtoD (Device -> Device)", 7, 2, 3),
        DeviceEvent("minitp: pull from rank 1, 64 bytes", 7, 3, 4, is_label=True),
        DeviceEvent("Memcpy DtoD (Device -> Device)", 7, 3, 4),
        DeviceEvent("Memcpy PtoP (Device -> Device)", 21, 4, 5),
        DeviceEvent("nccl:all_gather", 30, 5, 6, is_label=True),
        DeviceEvent("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", 30, 5, 6),
        DeviceEvent("a_users_kernel", 40, 6, 7),
        DeviceEvent("a mark", 21, 9, 10),
        DeviceEvent("a mark", 7, 8, 9),
    ]
    assert [(s.lane, s.activity, s.name, s.bytes) for s in gpu_spans(0, events, lanes, launched)] == [
        ("main", "wait", "wait", 0),
        ("main", "compute", "silu_kernel", 0),
        ("main", "compute", "Memcpy DtoD", 0),
        ("main", "transfer", "pull from rank 1", 64),
        ("copier", "transfer", "Memcpy PtoP", 0),
        ("link", "transfer", "ncclDevKernel_AllGather_RING_LL", 0),
        ("stream 40", "compute", "a_users_kernel", 0),
    ]
    assert gpu_spans(0, events, lanes, launched)[0].start == 0  # a wait lasts from its first mark
    for incomplete in ([], events[:-1], events[1:], events[:1] + events[2:]):
        with pytest.raises(RuntimeError, match=r"lost some or all.*CUPTI"):
            gpu_spans(0, incomplete, lanes, launched)


def test_a_gpu_trace_holds_every_pull(stand_in, tmp_path):
    def run(group, driver):
        x, weight = course.values(group, group.rank, 8, 3), course.values(group, 9, 3, 2)
        return minitp.profile(group, lambda group: minitp.all_gather_matmul(x, [weight], group, chunks=2))

    trace = stand_in(3, run)[0]
    pulls = [
        (span.lane, span.name, span.bytes) for span in trace.spans if (span.rank, span.activity) == (2, "transfer")
    ]
    assert pulls == [("copier", f"pull from rank {peer}", 96) for peer in (0, 0, 1, 1)]
    assert (trace.bytes, trace.kind, trace.hardware) == (384, "measured", "3 x stand-in")
    trace.save(tmp_path / "trace.json")
    assert len(minitp.Trace.load(tmp_path / "trace.json").spans) == len(trace.spans)


def test_a_profiler_that_drops_kernels_gives_the_whole_trace_or_an_error(stand_in):
    def run(group, driver, drops):
        x, weight = course.values(group, group.rank, 8, 3), course.values(group, 9, 3, 2)
        driver.profiler_drops = drops
        trace = minitp.profile(group, lambda group: minitp.all_gather_matmul(x, [weight], group, chunks=2))
        return Counter((span.rank, span.lane, span.name) for span in trace.spans)

    assert stand_in(2, run, lambda number, event: number < 100) == stand_in(2, run, lambda number, event: False)
    for drops in (lambda number, event: number < 257, lambda number, event: event.name == "signal_peer"):
        with pytest.raises(minitp.RankError, match="lost some or all"):
            stand_in(2, run, drops)


@pytest.mark.parametrize(
    ("found", "options", "expected"),
    [
        (0, ("auto", None), ("cpu", 2, "all_gather_matmul")),
        (1, ("auto", None), ("cuda", 1, "overlap")),
        (1, ("auto", 2), ("cpu", 2, "all_gather_matmul")),
        (8, ("cpu", None), ("cpu", 2, "all_gather_matmul")),
        (16, ("auto", None), ("cuda", 8, "all_gather_matmul")),
        (8, ("cuda", 1), ("cuda", 1, "overlap")),
    ],
)
def test_the_cases_follow_the_machine(monkeypatch, found, options, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: found)
    device, size, cases = bench.plan(*options, quick=True, flag_gemm=False)
    assert (device, size, cases[0].name.partition(",")[0]) == expected


def test_ranks_that_would_share_a_gpu_are_not_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="found 1 GPU for 2 ranks"):
        bench.plan("cuda", 2, quick=True, flag_gemm=False)


def test_the_shapes_are_llama_3_8bs():
    shapes = [case.measure.keywords["shape"] for case in gpus.cases(8, quick=True, flag_gemm=False)]
    assert shapes == [(8192, 4096, 768), (8192, 512, 4096), (8192, 4096, 3584), (8192, 1792, 4096)]


def measure(group, driver, function, pytorch=None, **options):
    with (
        mock.patch.object(gpus, "_pytorch", pytorch or gpus._pytorch),
        mock.patch("minitp.ranks.timing._GPU_CALLS", 2),
    ):
        record = bench.measure(group, Case("a case", "[small]", partial(function, **options)), 0.0)
    return json.loads(json.dumps(record)), bench.format_case(record)


def pytorchs_fallback(group, op, *args):
    from torch.distributed import _symmetric_memory

    return getattr(_symmetric_memory, f"_{op}_fallback")(*args, group.process_group.group_name)


@pytest.mark.parametrize("op", ["all_gather_matmul", "matmul_reduce_scatter"])
def test_several_gpus_beside_nccl_and_pytorch(stand_in, op):
    run = partial(measure, function=gpus.measure_op, op=op, shape=(16, 24, 8), flag_gemm=True)
    record, text = stand_in(2, partial(run, pytorch=pytorchs_fallback), capability=(7, 5))[0]
    names = ["no communication", gpus.NCCL, "p2p, blocking", "ring", gpus.PYTORCH, "async"]
    assert list(record["results"]) == names + [gpus.FLAG_GEMM] * (op == "all_gather_matmul")
    assert (record["kind"], record["shape"], record["results"][gpus.NCCL]["bytes"]) == (
        "measured",
        "float16 [small]",
        None,
    )
    assert "async's speed over PyTorch's is" in text

    record, text = stand_in(2, run, broken="no peer access")[0]
    assert list(record["results"]) == ["no communication", gpus.NCCL, "ring", "async"]
    assert "async fell back" in text


def test_a_variant_that_cannot_run_is_left_out_and_a_wrong_one_is_an_error(stand_in):
    run = partial(measure, function=gpus.measure_op, op="matmul_reduce_scatter", shape=(16, 24, 8), flag_gemm=False)
    assert "PyTorch symm_mem is left out: NotImplementedError" in stand_in(2, run)[0][1]
    assert "is left out: its barrier needs atomics" in stand_in(2, run, by_rank={1: {"broken": "no atomics"}})[0][1]
    with pytest.raises(minitp.RankError, match="give different results"):
        stand_in(2, partial(run, pytorch=lambda *args: 2 * pytorchs_fallback(*args)))


@pytest.mark.parametrize("case", one_gpu.cases(), ids=lambda case: case.measure.func.__name__)
def test_one_gpu(stand_in, case):
    small = {"shape": (32, 16, 8)} if "shape" in case.measure.keywords else {"nbytes": 4096}
    ((record, text),) = stand_in(1, partial(measure, function=case.measure.func, **small))
    assert (record["kind"], record["hardware"], record["rounds"]) == ("measured", "1 x stand-in", 3)
    assert len(record["results"]) >= 4
    assert all(name in text and result["median_ms"] > 0 for name, result in record["results"].items())


def test_the_pipelined_and_the_serial_pulls_from_the_host_do_the_same_work(stand_in):
    def run(group, driver):
        work = {}

        def once(group, share, variants):
            for name, call in variants.items():
                driver.synchronize()
                driver.log.clear()
                call()
                driver.synchronize()
                work[name] = sum(event.name == "Memcpy HtoD" for event in driver.log)
            return {"results": {name: {"median_ms": 1.0} for name in variants}, "notes": []}

        with mock.patch.object(one_gpu, "_time", once):
            one_gpu.pulls_from_host(group, 0.0, (32, 16, 8))
        return list(work.values())

    assert stand_in(1, run) == [[0, 7, 7, 7, 14, 28]]
