"""State dicts, torch.distributed.checkpoint and FSDP."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import minitp
from tests.helpers import values
from tests.interop.common import mlp, split_mlp
from tests.interop.test_own_model import TOKENS, split_model
from tests.model.common import batch


def make(world, source, replicas=1):
    """A model, and its loss at a step. With several replicas it is under FSDP, and each takes a share of the batch."""
    group, share = world, lambda x: x
    if replicas > 1:
        mesh = torch.distributed.init_device_mesh(
            "cpu", (replicas, world.size // replicas), mesh_dim_names=("dp", "tp")
        )
        group, share = minitp.init(mesh["tp"].get_group()), lambda x: x.chunk(replicas)[mesh["dp"].get_local_rank()]
    model = split_model(group, "async") if source == "own" else minitp.load_model(source, group)
    if replicas > 1:
        from torch.distributed.fsdp import fully_shard

        for module in (*(model.blocks if source == "own" else model.model.layers), model):
            fully_shard(module, mesh=mesh["dp"])
    if source == "own":
        return model, lambda step: model(share(TOKENS[step % 2])).square().mean()
    return model, lambda step: model(*[share(batch(3, rows=4, seed=step)[0])] * 2)


def train(world, model, loss_at, optimiser, steps):
    history = []
    for step in steps:
        (loss := loss_at(step)).backward()
        history += [world.all_reduce(loss.detach()) / world.size, minitp.clip_grad_norm_(model, 0.1)]
        optimiser.step()
        optimiser.zero_grad()
    return history


def run_with_checkpoint(world, source, replicas, folder, how):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, loss_at = make(world, source, replicas)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    if how != "load":
        train(world, model, loss_at, optimiser, range(2))
    state = dict(zip(("model", "optim"), get_state_dict(model, optimiser), strict=True))
    if how == "load":
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optim"])
    elif how == "save":
        dcp.save(state, checkpoint_id=folder)
    else:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        stager = DefaultStager(StagingOptions(False, False, False, False)) if how == "staged" else None
        dcp.async_save(state, checkpoint_id=folder, async_stager=stager).result()
    return train(world, model, loss_at, optimiser, range(2, 4)), minitp.full_state_dict(model)


@pytest.mark.parametrize(
    ("name", "first", "then", "how"),
    [
        ("awkward", (4, 1), (3, 1), "save"),
        ("awkward", (4, 2), (3, 1), "save"),
        ("starved", (4, 1), (4, 2), "save"),
        ("own", (3, 1), (4, 2), "async_save"),
        ("own", (3, 1), (2, 1), "staged"),
    ],
)
def test_a_run_resumes_on_another_layout(pool, checkpoint, tmp_path, name, first, then, how):
    source = name if name == "own" else checkpoint(name)
    went_on = pool(first[0]).run(run_with_checkpoint, source, first[1], tmp_path, how)[0]
    assert_close(pool(then[0]).run(run_with_checkpoint, source, then[1], tmp_path, "load"), [went_on] * then[0])


def test_under_fsdp_clipping_and_saving_are_the_unsplit_models(pool, alone, checkpoint, tmp_path):
    def run(world, source, replicas, folder):
        model, loss_at = make(world, source, replicas)
        history = train(world, model, loss_at, torch.optim.SGD(model.parameters(), 0.5), range(3))
        with torch.no_grad():
            loss_at(0)  # which leaves the root's parameters gathered
        minitp.save_model(model, folder)
        return history, minitp.full_state_dict(model), minitp.full_state_dict(minitp.load_model(folder, world))

    expected = run(alone, checkpoint("awkward"), 1, tmp_path / "whole")
    assert min(expected[0][1::2]) > 0.1  # so it did clip
    assert_close(pool(4).run(run, checkpoint("awkward"), 2, tmp_path / "split"), [expected] * 4)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_the_meta_device_is_split_and_then_takes_the_whole_weights(pool, assign):
    def run(group):
        whole = mlp(nn.Tanh(), after=[nn.BatchNorm1d(4)]).eval()
        whole[-1].running_mean += 1
        model = split_mlp(copy.deepcopy(whole).to("meta"), group, "megatron")
        with pytest.raises(ValueError, match="on the meta device"):
            model[1](values(0, 4, 6))
        (model if assign else model.to_empty(device="cpu")).load_state_dict(whole.state_dict(), assign=assign)
        minitp.verify(model, whole, values(0, 2, 4, 6))
        assert_close(minitp.full_state_dict(model), dict(whole.state_dict()))

    pool(3).run(run)
