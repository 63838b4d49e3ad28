"""What the releases stored. The files hold `fused` on 2 ranks, after one step of AdamW."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import minitp
from minitp import Shard
from tests.helpers import python
from tests.shards.common import fused, wholes

HERE = Path(__file__).parent


def start(group, seed):
    model = fused(group, seed)
    return model, torch.optim.AdamW(model.parameters(), 0.1)


def step(model, optimiser):
    model(torch.linspace(-1, 1, 24, dtype=torch.float64).view(6, 4).mul(7).sin()).square().sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    return wholes([*model.parameters(), *(state["exp_avg_sq"] for state in optimiser.state.values())])


@pytest.fixture(scope="module")
def second_step():
    unsplit = start(None, 0)
    step(*unsplit)
    return step(*unsplit)


@pytest.fixture(params=["format_1", "format_2", "today"])
def folder(request, pool, tmp_path):
    def write(group):
        step(*(both := start(group, 0)))
        torch.save(
            {"model": both[0].state_dict(), "optimiser": both[1].state_dict()}, tmp_path / f"rank{group.rank}.pt"
        )

    return pool(2).run(write) and tmp_path if request.param == "today" else HERE / request.param


def test_each_ranks_own_file_resumes_the_run(pool, folder, second_step):
    def run(group):
        (model, optimiser), saved = start(group, 1), torch.load(folder / f"rank{group.rank}.pt")
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        found = step(model, optimiser)
        assert isinstance(optimiser.state[model.up.weight]["exp_avg"], Shard)
        return found

    assert_close(pool(2).run(run), [second_step] * 2)


def test_one_ranks_file_on_all_is_refused(pool, folder):
    def run(group):
        (model, optimiser), saved = start(group, 1), torch.load(folder / "rank0.pt")
        with pytest.raises(ValueError, match=r"up\.weight is another rank's shard.*torch.distributed.checkpoint"):
            model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        with pytest.raises(ValueError, match="the optimiser's state is another rank's shard"):
            step(model, optimiser)

    pool(2).run(run)


@pytest.mark.parametrize("size", [2, 3])
def test_a_sharded_checkpoint_in_format_1_resumes_on_any_rank_count(pool, second_step, size):
    def run(group):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        model, optimiser = start(group, 1)
        weights, moments = get_state_dict(model, optimiser)
        dcp.load({"model": weights, "optimiser": moments}, checkpoint_id=HERE / "sharded_format_1")
        set_state_dict(model, optimiser, model_state_dict=weights, optim_state_dict=moments)
        return step(model, optimiser)

    assert_close(pool(size).run(run), [second_step] * size)


def test_an_average_of_two_state_dicts_loads_and_a_file_opens_without_minitp(pool, tmp_path):
    def run(group):
        model, first, second = fused(group, 2), *(fused(group, seed).state_dict() for seed in (0, 1))
        model.load_state_dict(average := {name: (first[name] + second[name]) / 2 for name in first})
        if group is None:
            return dict(model.state_dict())
        torch.save(average, tmp_path / f"{group.rank}.pt")
        return minitp.full_state_dict(model)

    assert_close(pool(2).run(run), [run(None)] * 2)
    done = python("-c", "import sys, torch; print(list(torch.load(sys.argv[1])['up.weight'].shape))", tmp_path / "1.pt")
    assert done.stdout == "[4, 4]\n", done.stderr
