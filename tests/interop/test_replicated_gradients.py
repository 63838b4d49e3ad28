"""Whole tensors that meet only this rank's tokens or heads."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minitp
from minitp import ColumnLinear, RowLinear, split_sequence
from minitp.shards.tensor import whole as whole_of
from tests.helpers import values
from tests.interop.common import mlp, split_mlp
from tests.model.common import batch, small_builtin

X = values(0, 2, 12, 6)


class Heads(nn.Module):
    """Between its column and its row, the heads meet a shared norm, a scalar, and a gate made from the input."""

    def __init__(self, heads=4):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.column, self.row = nn.LayerNorm(6), nn.Linear(6, 5 * heads), nn.Linear(5 * heads, 6)
        self.head_norm, self.gate, self.scale = nn.LayerNorm(5), nn.Linear(6, 5), nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        x = x * self.scale  # so it is used outside too
        y = self.head_norm(self.column(self.norm(x)).unflatten(-1, (-1, 5))) * self.gate(x)[..., None, :]
        return x + self.row((self.scale * y).tanh().flatten(-2))


def split_heads(whole, group, stage="megatron", heads=4):
    model = copy.deepcopy(whole)
    for block in model:
        block.column = ColumnLinear(block.column, group, stage, heads=heads)
        block.row = RowLinear(block.row, group, stage, heads=heads)
    return model


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("trained", ["", "head_norm"])
def test_under_megatron_whatever_meets_only_this_ranks_heads_gets_its_gradient_summed(pool, size, trained):
    def run(group):
        whole = nn.Sequential(Heads(), Heads()).double()
        for name, parameter in whole.named_parameters():
            parameter.requires_grad_(trained in name)
        return minitp.verify(split_heads(whole, group), whole, X.clone().requires_grad_(not trained))

    assert max(pool(size).run(run)) < 1e-10


@pytest.mark.parametrize("stage", ["megatron", "async"])
def test_a_shard_that_the_user_has_cut_works_if_it_is_declared(pool, stage):
    class Scale(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight = nn.Parameter(weight)

        def forward(self, x):
            return x * (self.weight.to_local() if isinstance(self.weight, minitp.Shard) else self.weight)

    def run(group):
        whole, ours = mlp(Scale(values(1, 7))), values(1, 7).tensor_split(2)[group.rank]

        def converted(weight, has_region=True):
            model = split_mlp(whole, group, stage, has_region=False)
            model[2] = Scale(weight)
            if has_region:
                split_sequence(model)
            return model

        model = converted(minitp.Shard.from_local(ours, group))
        for each in (model, whole):
            each(X).square().sum().backward()
        assert_close(minitp.full_gradients(model), {name: x.grad for name, x in whole.named_parameters()})
        with pytest.raises(minitp.RankError, match="from_local"):
            converted(ours, has_region=stage == "async")(X)
        whole = mlp(nn.Identity(), hidden=8)
        with pytest.raises(ValueError, match=r"cannot run unsharded.*Shard.from_local"):
            converted(torch.ones(4).double())(X)

    pool(2).run(run)


@pytest.mark.parametrize("stage", ["megatron", "async"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replicated_gradient_is_summed_only_where_it_is_partial(pool, stage, reentrant):
    class Model(Heads):
        def forward(self, x):
            self.penalty = self.head_norm.weight.square().sum() * self.scale  # inside, but on no tokens
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    def run(group):
        whole, found = nn.Sequential(Model()).double(), []
        if stage == "async":  # where the input has fewer tokens than the heads
            whole[0].gate = Constant()
        split_sequence(split := split_heads(whole, group, stage))
        for model in (split, whole):
            seen, x = [], X.clone().requires_grad_()
            model[0].head_norm.bias.register_hook(lambda grad, seen=seen: seen.append(group.all_reduce(grad)))
            y = model(model[0].norm(x))  # and this one is used outside too
            (y.square().mean() + model[0].penalty + sum(each.abs().sum() for each in model.parameters())).backward()
            found.append([sum(seen), x.grad, *(whole_of(each.grad) for each in model.parameters())])
        assert_close(*found)

    pool(2).run(run)


class Constant(nn.Module):
    def forward(self, x):
        return x.new_ones(1, 1, 5)


class Adapted(nn.Module):
    def __init__(self, base, width):
        super().__init__()
        torch.manual_seed(1)
        self.base, self.low = base, nn.Sequential(nn.Linear(width, 2), nn.Linear(2, width)).double()

    def forward(self, x):
        return self.base(x) + self.low(x)


@pytest.mark.parametrize("stage", minitp.STAGES)
def test_parameters_added_to_a_loaded_model_get_whole_gradients(pool, checkpoint, stage):
    def run(group, folder):
        one = minitp.Group(None, group.device, 60)
        models = minitp.load_model(folder, group, stage), minitp.load_model(folder, one, "megatron")
        for model in models:
            first, second = model.model.layers
            first.mlp, second.self_attn.q_norm = Adapted(first.mlp, 24), Adapted(second.self_attn.q_norm, 10)
            second.mlp.up_proj.register_forward_hook(lambda module, args, y: 2 * y)
        with pytest.raises(ValueError, match=r"no longer has model\.layers\.0\.mlp\.down_proj\.weight"):
            minitp.save_model(models[0], "unused")
        return minitp.verify(*models, torch.arange(14).view(2, 7))

    assert max(pool(3).run(run, checkpoint("qwen3"))) < 1e-10


@pytest.mark.parametrize("stage", ["megatron", "async"])
def test_so_does_a_tensor_that_a_hook_brings_in_and_activations_keep_their_own(pool, alone, stage):
    def run(group):
        model, kept = small_builtin(group, 1, stage, dtype=torch.float64), []
        scale, block = values(0, 4).requires_grad_(), model.requires_grad_(False).model.layers[0]
        model.model.embed_tokens.register_forward_hook(lambda module, args, y: kept.append(y.requires_grad_()))
        block.self_attn.q_norm.register_forward_hook(lambda module, args, y: y * scale)
        model(*batch(256, seq=6)).backward()
        return scale.grad, group.all_gather(kept[0].grad) if stage == "async" else kept[0].grad

    assert_close(pool(2).run(run), [run(alone)] * 2)


def test_under_autocast_a_linear_may_be_used_inside_and_outside(pool):
    def run(group):
        model = mlp().append(nn.Linear(6, 6))
        model = (split_mlp(model, group) if group else model).float()
        with torch.autocast("cpu", torch.bfloat16):
            model[-1](model(X.float())).float().square().sum().backward()
        return model[-1].weight.grad

    assert (pool(2).run(run)[0] - run(None)).norm() < 0.05 * run(None).norm()


def test_functional_call_takes_whole_weights(pool):
    def run(group):
        model = split_mlp(mlp(), group) if group else mlp()
        weights = {name: (2 * x).requires_grad_() for name, x in mlp().state_dict().items()}
        (y := torch.func.functional_call(model, weights, X)).square().sum().backward()
        return y.detach(), [x.grad for x in weights.values()]

    assert_close(pool(3).run(run), [run(None)] * 3)


def test_clipping_takes_a_parameter_with_no_dimensions(pool):
    def run(group):
        whole = nn.Sequential(Heads()).double()
        split = split_heads(whole, group)
        for model in (whole, split):
            model(X).square().mean().backward()
        assert_close(minitp.clip_grad_norm_(split, 0.1), nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
        assert_close(split[0].scale.grad, whole[0].scale.grad)

    pool(3).run(run)


def test_a_frozen_block_before_a_gate_is_not_taken_for_a_sum(pool):
    def run(group):
        whole = nn.Sequential(mlp()[1:].requires_grad_(False), Heads()).double()
        split = nn.Sequential(split_mlp(whole[0], group, "megatron", has_region=False), *split_heads(whole[1:], group))
        for model in (split, whole):
            model[1].scale = nn.Parameter(torch.ones(()).double(), requires_grad=False)
        return minitp.verify(split, whole, X.clone().requires_grad_())

    assert max(pool(2).run(run)) < 1e-10
