"""A user's own model with minitp's layers in it, against the same model in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minitp
from minitp import ColumnLinear, RowLinear, split_sequence
from tests.helpers import values

DIM, HEAD, HEADS, KV_HEADS, HIDDEN = 10, 3, 10, 5, 7  # neither 2 nor 3 ranks divide the last two
TOKENS = torch.randint(11, (2, 4, 6), generator=torch.Generator().manual_seed(0))  # two batches of [batch, seq]


class Block(nn.Module):
    """Fused grouped-query attention that is not causal, with a norm on each head, and then a fused MLP."""

    def __init__(self):
        super().__init__()
        self.widths = [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD]
        self.norm, self.q_norm, self.scale = nn.LayerNorm(DIM), nn.RMSNorm(HEAD), nn.Parameter(torch.ones(DIM))
        self.qkv, self.out = nn.Linear(DIM, sum(self.widths)), nn.Linear(HEADS * HEAD, DIM)
        self.gate_up, self.down = nn.Linear(DIM, 2 * HIDDEN), nn.Linear(HIDDEN, DIM, bias=False)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).split(self.widths, -1)
        q, k, v = (rearrange(y, "batch seq (head d) -> batch head seq d", d=HEAD) for y in qkv)
        mixed = F.scaled_dot_product_attention(self.q_norm(q), k, v, enable_gqa=True)
        x = x + self.out(rearrange(mixed, "batch head seq d -> batch seq (head d)"))
        gate, up = self.gate_up(x * self.scale).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, DIM), nn.ModuleList([Block(), Block()])
        self.norm, self.head = nn.LayerNorm(DIM), nn.Linear(DIM, 11)
        self.double()
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = values(seed, *parameter.shape) / 2
        for frozen in (self.blocks[0].qkv.weight, self.blocks[0].out.bias, self.blocks[1].norm.weight):
            frozen.requires_grad_(False)

    def forward(self, tokens, reentrant=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return self.head(self.norm(x))


def split_model(group, stage):
    model = Model()
    for block in model.blocks:
        block.qkv = ColumnLinear(block.qkv, group, stage, heads=KV_HEADS, parts=block.widths)
        block.widths = block.qkv.parts
        block.out = RowLinear(block.out, group, stage, heads=KV_HEADS)
        block.gate_up = ColumnLinear(block.gate_up, group, stage, parts=[HIDDEN, HIDDEN])
        block.down = RowLinear(block.down, group, stage)
        if stage == "megatron":
            block.q_norm.weight.register_hook(group.all_reduce)
    split_sequence(*model.blocks, model.norm)
    return model


def accumulate(model, **options):
    ys = [model(tokens, **options) for tokens in TOKENS]
    for seed, y in enumerate(ys):
        y.backward(values(seed, *y.shape))
    return [y.detach() for y in ys]


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("stage", minitp.STAGES)
def test_outputs_accumulated_gradients_clipping_and_weights_are_the_unsplit_models(pool, size, stage):
    def run(group):
        model = split_model(group, stage)
        ys, norm = accumulate(model), minitp.clip_grad_norm_(model, 0.5)
        return ys, norm, minitp.full_gradients(model), minitp.full_state_dict(model)

    unsplit = Model()
    ys, norm = accumulate(unsplit), nn.utils.clip_grad_norm_(unsplit.parameters(), 0.5)
    assert norm > 0.5
    assert_close(pool(size).run(run), [(ys, norm, gradients(unsplit), unsplit.state_dict())] * size)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_copy_that_is_unfrozen_later_has_complete_gradients_also_when_checkpointed(pool, reentrant):
    def run(group):
        model = split_model(group, "async")
        model(TOKENS[0])
        model = copy.deepcopy(model)
        model(TOKENS[0])
        accumulate(model.requires_grad_(), reentrant=reentrant)
        return minitp.full_gradients(model)

    unsplit = Model().requires_grad_()
    accumulate(unsplit)
    assert_close(pool(2).run(run), [gradients(unsplit)] * 2)


def test_a_rank_keeps_only_a_copy_of_its_share_of_each_fused_part(pool):
    def run(group):
        linear = nn.Linear(1, 8, bias=False)
        linear.weight.data = torch.arange(8.0).view(8, 1)
        weight = ColumnLinear(linear, group, parts=[4, 4]).weight.to_local()
        linear.weight.data.zero_()
        return weight.flatten().tolist(), weight.untyped_storage().nbytes()

    assert pool(2).run(run) == [([0, 1, 4, 5], 16), ([2, 3, 6, 7], 16)]


def mlp(group=None, stage="async", hidden=2, **region):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 4))
    if group is not None:
        model[1], model[3] = ColumnLinear(model[1], group, stage), RowLinear(model[3], group, stage)
        split_sequence(model, **region)
    return model


@pytest.mark.parametrize(("shape", "dim"), [((6, 5), -2), ((6, 2, 5), 0), ((2, 6, 4, 5), 1)])
def test_tokens_lie_along_any_dimension_and_a_rank_may_hold_no_hidden_unit(pool, shape, dim):
    def run(group):
        x = values(0, *shape).requires_grad_()
        y = mlp(group, dim=dim).double()(x).mul_(2)
        return y.detach(), y.is_contiguous(), torch.autograd.grad(y, x, values(1, *y.shape))

    assert_close(pool(3).run(run), [run(None)] * 3)


def test_under_autocast_the_layers_give_the_dtype_that_a_linear_gives(pool):
    def run(group, stage):
        with torch.autocast("cpu", torch.bfloat16):
            return mlp(group, stage, hidden=7)(values(0, 2, 6, 5, dtype=torch.float32)).detach()

    for stage in ("megatron", "async"):
        assert_close(pool(3).run(run, stage), [run(None, stage)] * 3, rtol=0, atol=0.02)


def test_a_compiled_model_has_complete_gradients(pool):
    def run(group):
        torch.compiler.reset()
        model = mlp(group, hidden=7).double()
        y = (torch.compile(model, backend="eager") if group else model)(values(0, 2, 6, 5))
        y.backward(values(1, *y.shape))
        return y.detach(), minitp.full_gradients(model) if group else gradients(model)

    assert_close(pool(2).run(run), [run(None)] * 2)


def test_mistakes_are_refused_by_name(pool):
    def run(group):
        torch.manual_seed(0)
        linear, x = nn.Linear(4, 6), torch.ones(1, 6, 4)

        def region(*others, call=x):
            model = nn.Sequential(ColumnLinear(linear, group), *others)
            split_sequence(model)
            model(call)

        mistakes = {
            "plain nn.Linear, not a Conv1d": lambda: ColumnLinear(nn.Conv1d(1, 1, 1), group),
            "minitp Group, not a ProcessGroup": lambda: RowLinear(linear, group.process_group),
            "unknown stage": lambda: RowLinear(linear, group, "fast"),
            "divides the 6 features, not 4": lambda: ColumnLinear(linear, group, heads=4),
            "3 ranks, but only 2 heads": lambda: ColumnLinear(linear, group, heads=2),
            "add up to 6, not 2": lambda: ColumnLinear(linear, group, parts=2),
            r"add up to 6, not \[2, 2\]": lambda: ColumnLinear(linear, group, parts=[2, 2]),
            "Call minitp.split_sequence": lambda: ColumnLinear(linear, group)(x),
            "takes 4 features, but got": lambda: ColumnLinear(linear, group, "megatron")(x[..., 1:]),
            "Unpack a list": lambda: split_sequence(nn.ModuleList([linear])),
            "listed twice": lambda: split_sequence(linear, linear),
            "holds the features": lambda: split_sequence(linear, dim=-1),
            "Put those in first": lambda: split_sequence(linear),
            "already been called": lambda: split_sequence(mlp(group)),
            "all split the sequence": lambda: region(RowLinear(linear, group, "megatron")),
            r"cannot split 5 tokens .* over 3 ranks: pad them to 6": lambda: region(call=x[:, 1:]),
            "after the embedding": lambda: region(call=TOKENS[0]),
            "Sequential.1 would drop": lambda: region(nn.Dropout1d(0.1)),
            "statistics from one rank": lambda: region(nn.BatchNorm1d(6)),
        }
        for message, mistake in mistakes.items():
            with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
                mistake()

        torch.manual_seed(group.rank)
        with pytest.raises(minitp.RankError, match="all ranks need the same weights"):
            ColumnLinear(nn.Linear(4, 6), group)
        with pytest.raises(minitp.RankError, match=r"split_sequence.*all ranks need the same weights"):
            region(nn.Linear(2, 2))

    pool(3).run(run)
