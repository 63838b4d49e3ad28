"""Machines that are not a healthy NVSwitch box: no peer access, lying drivers, old GPUs, shared GPUs, dead peers."""

import atexit
import os
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import minitp
from minitp import p2p
from minitp._doctor import checks
from minitp._doctor.jobs import expect_time_out
from minitp.p2p._run import why_unavailable
from minitp.p2p.cuda import _gpu, _probe
from minitp.ranks._backend import Meeting
from minitp.ranks._devices import choose_device, describe_hardware
from tests.stand_in import installed


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ("no peer access", "rank 1 could not map .* CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"),
        ("wrong copies", "rank 1 could not read .* copy engine: the data from rank 2 arrived wrong"),
        ("wrong loads", "rank 1 could not read .* from a kernel: the data from rank 2 arrived wrong"),
        ("lost flags", "ranks 0, 2 could not receive a peer's signal: the flag from rank 1 never arrived"),
        ("switched off", "MINITP_P2P is 0"),
        ("no NVRTC", "rank 1 could not load minitp's kernels: pip install"),
    ],
)
def test_one_bad_gpu_makes_all_ranks_fall_back_and_say_why(stand_in, broken, reason):
    def run(group, driver):
        nvrtc = mock.Mock(side_effect=ImportError("pip install")) if driver.broken == "no NVRTC" else _gpu.nvrtc
        with (
            warnings.catch_warnings(record=True) as said,
            mock.patch.object(_gpu, "nvrtc", nvrtc),
            mock.patch.dict(os.environ, {"MINITP_P2P": str(int(driver.broken != "switched off"))}),
            group.count() as traffic,
        ):
            warnings.simplefilter("always")
            checks.fused_ops(group, 1)
        with pytest.raises(RuntimeError, match=reason):
            p2p.run(group, lambda dev: None)
        return why_unavailable(group), set(traffic.calls), {str(warning.message) for warning in said}

    (why, calls, said), *others = stand_in(3, run, by_rank={1: {"broken": broken}})
    assert said == {f"minitp: `async` uses the `ring` stage's transport, because {why}."}
    assert others == [(why, {"shift"}, set())] * 2
    assert calls == {"shift"}


def test_a_t4_gets_float16_and_its_own_machine_code(stand_in, tmp_path, capsys):
    minitp.save_model(minitp.load_model("builtin", minitp.init(device="cpu"), dtype=torch.bfloat16), tmp_path)

    def run(group, driver):
        models = [minitp.load_model(tmp_path, group, dtype=dtype) for dtype in (None, torch.bfloat16)]
        logits = models[0](torch.tensor([[1, 2, 3]]))
        return [next(model.parameters()).dtype for model in models], bool(logits.isfinite().all())

    assert stand_in(2, run, by_rank={1: {"capability": (7, 5)}}) == [([torch.float16, torch.bfloat16], True)] * 2
    assert capsys.readouterr().err.count("as float16") == 1
    assert stand_in(2, run)[0][0] == [torch.bfloat16] * 2


def test_timings_of_ranks_that_share_a_gpu_are_labelled(stand_in):
    def run(group, driver):
        return describe_hardware(group)

    assert stand_in(2, run) == ["2 x stand-in"] * 2
    assert stand_in(2, run, uuid="the same") == ["1 x stand-in, shared by 2 ranks that take turns"] * 2


@pytest.mark.parametrize(("uuids", "backend", "auto"), [("AB", "nccl", "cuda"), ("AA", "gloo", "cpu")])
def test_gpus_are_told_apart_by_uuid_when_each_process_sees_only_a_gpu_0(pool, tmp_path, uuids, backend, auto):
    def run(group):
        properties = SimpleNamespace(uuid=uuids[group.rank])
        cuda = {"device_count": lambda: 1, "get_device_properties": lambda gpu: properties, "set_device": mock.Mock()}
        with mock.patch.multiple(torch.cuda, **cuda), mock.patch.object(dist, "init_process_group") as start:
            meeting = Meeting(lambda _: dist.FileStore(str(tmp_path / "store"), -1), group.rank, 2, group.rank, 60)
            chosen = choose_device(2, "auto", None, 60, lambda: meeting.distinct_gpus)
            meeting.start_backend(on_gpus=True)
        return start.call_args.args[0], chosen.type, cuda["set_device"].call_args.args

    assert pool(2).run(run) == [(backend, auto, (0,))] * 2


def keep_installed(group, folder, **options):
    group.stand_in = installed(group, folder, **options)
    group.driver = group.stand_in.__enter__()


def test_a_link_that_stalls_is_an_error_and_the_next_run_falls_back(stand_in_folder):
    def stall(group):
        keep_installed(group, stand_in_folder, broken="stuck copies")
        with mock.patch.object(_probe, "_PATIENCE", 0.2):
            why_unavailable(group)

    with minitp.launch(2, device="cpu") as ranks:
        with pytest.raises(minitp.RankError, match=r"never finished.*The next ranks.run.*MINITP_P2P=0"):
            ranks.run(stall)
        assert all("never finished" in reason for reason in ranks.run(why_unavailable))


def test_a_process_does_not_exit_before_its_last_barrier(stand_in):
    def run(group, driver):
        with mock.patch.object(atexit, "register") as register:
            p2p.run(group, lambda dev: None)
        checks._stall(group, 0.3)
        p2p.run(group, lambda dev: dev.main.barrier())
        register.call_args.args[0]()
        return driver.current_stream.is_idle()

    assert stand_in(2, run) == [True, True]


def test_a_kernel_that_times_out_names_its_peer_and_the_next_run_works(stand_in_folder):
    with minitp.launch(2, device="cpu") as ranks:
        ranks.run(keep_installed, stand_in_folder)
        line = expect_time_out(ranks)
        assert "the GPU of rank 0 waited more than 1 s for rank 1, which did not reach barrier 1 of its stream" in line
        assert ranks.run(lambda group: group.rank) == [0, 1]


def test_closing_the_ranks_unmaps_before_it_frees(stand_in_folder, tmp_path):
    def prepare(group):
        keep_installed(group, stand_in_folder)
        checks.fused_ops(group, 1)
        real_close, driver = group._executor.close, group.driver

        def close():
            real_close()
            (tmp_path / str(group.rank)).write_text(repr((driver.memory.live, driver.complaints)))

        group._executor.close = close

    with minitp.launch(2, device="cpu") as ranks:
        ranks.run(prepare)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["({}, [])"] * 2
