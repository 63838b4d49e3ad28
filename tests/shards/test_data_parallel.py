"""Shards under DDP and FSDP, as TP 2 x DP 2, with torch's own initialisers, clipping, scaler and average."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import minitp
from minitp.shards.tensor import piece, whole
from tests.helpers import values
from tests.model.common import batch, small_builtin
from tests.shards.common import fused, loss_of, wholes


def two_by_two(world):
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return minitp.init(mesh["tp"].get_group()), mesh["dp"]


def train(model, rows, after_backward=lambda: None, **options):
    optimiser, scaler = torch.optim.AdamW(model.parameters(), 0.01, **options), torch.amp.GradScaler("cpu", 4.0)
    average, norms = [parameter.detach().clone() for parameter in model.parameters()], []
    for step in range(3):
        for seed in (step, step + 10):  # accumulated
            scaler.scale(model(values(seed, 4, 6, 4)[rows]).square().mean()).backward()
        after_backward()
        scaler.unscale_(optimiser)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05, foreach=options.get("foreach")))
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        for kept, parameter in zip(average, model.parameters(), strict=True):
            kept.lerp_(parameter.detach(), 0.3)
    return wholes([*norms, *average, *model.parameters()])


@pytest.mark.parametrize("how", ["ddp", "ddp with views", "by hand", "fsdp", "fsdp foreach", "fsdp fused"])
def test_training_is_the_unsplit_models(pool, how):
    def run(world):
        from torch.distributed.fsdp import fully_shard

        group, mesh = two_by_two(world)
        model, rows = fused(group), slice(2 * mesh.get_local_rank(), 2 * mesh.get_local_rank() + 2)
        if how.startswith("ddp"):
            options = {"process_group": mesh.get_group(), "gradient_as_bucket_view": "views" in how}
            return train(nn.parallel.DistributedDataParallel(model, **options), rows)
        if how.startswith("fsdp"):
            return train(fully_shard(model, mesh=mesh), rows, **dict.fromkeys(how.split()[1:], True))

        def average():
            for parameter in model.parameters():
                torch.distributed.all_reduce(parameter.grad.div_(2), group=mesh.get_group())

        return train(model, rows, average)

    assert_close(pool(4).run(run), [train(fused(), slice(None))] * 4)


def test_fsdp_keeps_a_quarter_and_a_model_is_initialised_after_it(pool):
    def run(world):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard

        group, mesh = two_by_two(world)
        with torch.device("meta"):
            model = fused(group)
        fully_shard(model, mesh=mesh).to_empty(device="cpu")
        model.load_state_dict(fully_shard(fused(group, 1), mesh=mesh).state_dict())
        torch.manual_seed(0)
        weight = nn.init.normal_(model.up.weight)
        model(values(0, 6, 4)).sum().backward()
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        assert type(state["up.weight"]) is torch.Tensor
        assert_close(weight.full_tensor(), state["up.weight"])
        return [piece(x).numel() for x in (weight, weight.grad)], state, whole(weight.grad)

    model = fused(None, 1)
    torch.manual_seed(0)
    nn.init.normal_(model.up.weight)
    model(values(0, 6, 4)).sum().backward()
    expected = [([count] * 2, dict(model.state_dict()), model.up.weight.grad) for count in (12, 8, 12, 8)]
    assert_close(pool(4).run(run), expected)


@pytest.mark.parametrize(("rows", "recompute", "units"), [(4, False, ""), (2, True, ""), (4, False, "mlp")])
def test_microbatches_run_under_fsdp(pool, alone, rows, recompute, units):
    def gradients(model, tokens):
        for _ in range(2):
            model(tokens, tokens).backward()
        return minitp.full_gradients(model)

    def run(world):
        from torch.distributed.fsdp import fully_shard

        group, mesh = two_by_two(world)
        model = small_builtin(group, 2, dtype=torch.float64, microbatches=2)
        model.model.recompute = recompute
        for module in (*(block.get_submodule(units) for block in model.model.layers), model):
            fully_shard(module, mesh=mesh)
        found = gradients(model, batch(256, rows, seq=8)[0].chunk(2)[mesh.get_local_rank()])
        assert model.plan.microbatches == 2
        return found

    expected = gradients(small_builtin(alone, 2, dtype=torch.float64), batch(256, rows, seq=8)[0])
    assert_close(pool(4).run(run), [expected] * 4)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_under_fsdp_each_ranks_own_file_resumes_the_run(pool, options):
    def run(world):
        from torch.distributed.fsdp import fully_shard

        def start(seed):
            model = fully_shard(fused(group, seed), mesh=mesh)
            return model, torch.optim.AdamW(model.parameters(), 0.1, **options)

        def two_steps(model, optimiser):
            for _ in range(2):
                loss_of(model).backward()
                optimiser.step()
                optimiser.zero_grad()
            return wholes(model.parameters())

        group, mesh = two_by_two(world)
        two_steps(*(first := start(0)))
        saved = pickle.loads(pickle.dumps([each.state_dict() for each in first]))
        for each, state in zip(second := start(1), saved, strict=True):
            each.load_state_dict(state)
        assert_close(two_steps(*second), two_steps(*first))

    pool(4).run(run)
