"""A conversion checks itself, and leaves no trace of that."""

import copy
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import minitp
from minitp import ColumnLinear, RowLinear, split_sequence
from minitp.stages.collectives import SumGradients
from tests.helpers import values
from tests.interop.common import TOKENS, convert, mlp, split_mlp, stock
from tests.model.common import batch, small_builtin
from tests.shards.common import wholes

X = values(0, 2, 12, 6)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gated(zero=False):
    model = mlp(Apply(lambda x: torch.mul(*x.chunk(2, -1))), hidden=12)
    model[3] = nn.Linear(6, 6).double()
    model[3].weight.data *= not zero
    return model


FAULTS = {
    "fused": (gated, r"differs is Sequential\[0\]\.2\..* fused layer"),
    "fused, behind zeros": (lambda: gated(zero=True), r"gradient of Sequential\[0\]\.3\.weight.*lacks `parts`"),
    "a softmax over features": (lambda: mlp(nn.Softmax(-1)), r"differs is Sequential\[0\]\.2\. It likely combines"),
    "a running sum over tokens": (
        lambda: mlp(after=[Apply(lambda x: x.cumsum(1))]),
        r"\.3\. It likely combines tokens",
    ),
    "positions": (lambda: mlp(after=[Apply(lambda x: x + torch.arange(x.shape[1])[:, None])]), r"differs is .*\.3\."),
}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_at_every_call(pool, size, fault):
    def run(group):
        make, message = FAULTS[fault]
        for dtype in (torch.float64, torch.bfloat16):
            model = split_mlp(make(), group).to(dtype)
            for _ in range(2):
                with pytest.raises(ValueError, match=f"{message}.*check=False"):
                    model(X.to(dtype))

    pool(size).run(run)


@pytest.mark.parametrize("stage", ["megatron", "async"])
def test_layers_that_are_listed_one_by_one_are_checked_together_also_without_gradients(pool, stage):
    def run(group):
        right, wrong = (split_mlp(whole, group, stage, has_region=False) for whole in (mlp(nn.Tanh()), gated()))
        for model in (right, wrong):
            split_sequence(*model)
        with torch.inference_mode():
            assert_close(right(X), mlp(nn.Tanh())(X))
            with pytest.raises(ValueError, match=r"differs is Apply\[2\]"):
                wrong(X)
        right(X).sum().backward()

    pool(2).run(run)


class Conditioned(nn.Sequential):
    def forward(self, x, shift=0, residual=None):
        return super().forward(x + shift) + (0 if residual is None else residual)


def test_an_argument_that_needs_a_gradient_is_refused_until_it_is_summed(pool):
    def run(group):
        whole = Conditioned(*mlp())
        model, shifts = split_mlp(whole, group), [values(1, 6).requires_grad_() for _ in range(2)]
        model(X, shift=shifts[0].detach())
        with pytest.raises(ValueError, match=r"gradient of the argument 'shift' .*SumGradients"):
            model(X, shift=shifts[0])
        model(X, shift=2 * SumGradients.apply(shifts[0], group)[None]).square().sum().backward()
        whole(X, shift=2 * shifts[1]).square().sum().backward()
        assert_close(shifts[0].grad, shifts[1].grad)

    pool(2).run(run)


def test_between_the_blocks_tokens_and_parameters_may_be_used(pool):
    def run(group):
        blocks = [Conditioned(*mlp()) for _ in range(2)]
        if group is not None:
            split_sequence(*(blocks := [split_mlp(block, group, has_region=False) for block in blocks]))
        model, shift = nn.ModuleList([*blocks, nn.LayerNorm(6).double()]), values(1, 6).requires_grad_()
        model[0].register_forward_hook(lambda module, args, y: y + shift)
        x = model[0](X)
        model[1](model[2](x), residual=x).square().sum().backward()
        return shift.grad, wholes(parameter.grad for parameter in model.parameters())

    assert_close(pool(2).run(run), [run(None)] * 2)


def test_statistics_of_this_ranks_tokens_are_refused(pool):
    def run(group):
        model = split_mlp(mlp(after=[Apply(None)]), group)
        model[3].mean = nn.Buffer(torch.zeros(6).double())
        model[3].function = lambda x: x + 0 * model[3].mean.lerp_(x.detach().mean((0, 1)), 0.1)
        with pytest.raises(ValueError, match=r"the buffer Sequential\[0\]\.3\.mean is off"):
            model(X)

    pool(2).run(run)


class Noisy(nn.Module):
    """It has state, and is random in several ways."""

    def __init__(self):
        super().__init__()
        self.calls, self.log, self.generator = nn.Buffer(torch.zeros(())), [], torch.Generator()
        self.step = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.step.data += 1
        self.log.append(random.random())
        noise = torch.randn(x.shape, generator=self.generator) * torch.rand_like(x).bernoulli()
        return checkpoint(F.dropout, x, 0.3, use_reentrant=False) * self.log[-1] + noise


@pytest.mark.parametrize("stage", ["naive", "megatron", "async"])
def test_the_check_leaves_no_trace_and_later_steps_do_not_pay(pool, stage):
    def run(group, check):
        model, fired = split_mlp(mlp(Noisy(), after=[Noisy()]), group, stage, has_region=False), Counter()
        split_sequence(model, check=check)
        random.seed(0)
        model[1].register_forward_pre_hook(lambda *_: fired.update(["module"]))
        for parameter in model.parameters():
            parameter.register_hook(lambda _: fired.update(["gradient"]))
        with register_module_forward_hook(lambda *_: fired.update(["global"])):
            (y := model(X)).square().sum().backward()
        first = (
            y.detach(),
            minitp.full_gradients(model),
            minitp.full_state_dict(model),
            model[2].log.copy(),
            dict(fired),
        )
        before = group.control.calls
        model(X).sum().backward()
        return first, group.control.calls - before, torch.rand(1), random.random()

    assert_close(pool(2).run(run, True), pool(2).run(run, False), rtol=0, atol=0)


def test_a_weight_that_torch_makes_in_a_hook_is_made_for_the_check_too(pool):
    def run(group):
        split_sequence(
            model := split_mlp(mlp(), group, has_region=False).append(nn.utils.spectral_norm(nn.Linear(6, 6)))
        )
        return model.double()(X).shape

    assert pool(2).run(run) == [X.shape] * 2


def test_rounding_is_no_difference(pool):
    def run(group):
        whole = nn.Sequential(mlp(nn.ReLU(), hidden=64), mlp(Apply(lambda x: x * (x > 0.3)), hidden=64))
        for dtype, is_auto in ((torch.bfloat16, False), (torch.float16, False), (torch.float32, True)):
            split_sequence(model := nn.Sequential(*(split_mlp(each, group, has_region=False) for each in whole)))
            with torch.autocast("cpu", torch.bfloat16, enabled=is_auto):
                assert model.to(dtype)(X.to(dtype)).isfinite().all()

    pool(3).run(run)


@pytest.mark.parametrize("stage", ["megatron", "async"])
def test_transformers_model_keeps_its_cache_and_its_dropout(pool, stage):
    def run(group):
        whole = stock(use_cache=True, attention_dropout=0.5)
        model = convert(whole, group, stage)
        assert model.train()(TOKENS).past_key_values.get_seq_length() == TOKENS.shape[1]
        assert_close(model.eval()(TOKENS).logits, whole.eval()(TOKENS).logits, rtol=1e-4, atol=1e-5)

    pool(2).run(run)


def test_a_selective_checkpoint_does_not_see_the_check(pool):
    def run(group):
        def policy(context, operator, *args, **kwargs):
            return CheckpointPolicy.MUST_SAVE if "mm" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

        model = split_mlp(whole := mlp(nn.Tanh()), group, "megatron")
        contexts = lambda: create_selective_checkpoint_contexts(policy)  # noqa: E731
        checkpoint(model, X, use_reentrant=False, context_fn=contexts).square().sum().backward()
        whole(X).square().sum().backward()
        assert_close(minitp.full_gradients(model), {name: x.grad for name, x in whole.named_parameters()})

    pool(2).run(run)


def model_and_input(group, kind):
    if kind in minitp.STAGES:
        return split_mlp(mlp(), group, kind), lambda seed: (values(seed, *X.shape),)
    model = small_builtin(group, 1, microbatches=2 if kind == "microbatches" else 1)
    return model, lambda seed: batch(256, seed=seed)[: 1 if kind == "logits" else 2]


KINDS = ["naive", "megatron", "sequence", "async", "logits", "loss", "microbatches"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_that_differs_between_the_ranks_is_refused(pool, kind):
    def run(group):
        model, inputs = model_and_input(group, kind)
        with pytest.raises(ValueError, match="comes back from the loss differs"):
            (model(*inputs(0)).square().sum() * (1 + group.rank)).backward()

    pool(2).run(run)


@pytest.mark.parametrize("kind", ["async", "loss"])
def test_so_is_one_whose_penalty_differs(pool, kind):
    def run(group):
        model, inputs = model_and_input(group, kind)
        with pytest.raises(ValueError, match=r"from the loss to \S+ differs"):
            (model(*inputs(0)).sum() + group.rank * sum(x.square().sum() for x in model.parameters())).backward()

    pool(2).run(run)


@pytest.mark.parametrize("stage", ["megatron", "async"])
def test_so_is_a_loss_that_a_module_keeps_of_its_own_values(pool, stage):
    class Routed(nn.Sequential):
        def forward(self, x):
            self.losses = [(hidden := self[1](self[0](x))).square().mean()]
            return self[2](hidden)

    def run(group):
        with pytest.raises(ValueError, match="a scalar that it gives or keeps is off"):
            split_mlp(Routed(*mlp()), group, stage)(X)

    pool(2).run(run)


@pytest.mark.parametrize("kind", KINDS)
def test_backward_in_another_order_is_a_mismatch(pool, kind):
    def run(group):
        model, inputs = model_and_input(group, kind)
        model(*inputs(0)).sum().backward()
        losses = [model(*inputs(seed)).sum() for seed in (1, 2)]
        for loss in losses[::-1] if group.rank else losses:
            loss.backward()

    with pytest.raises(minitp.RankError, match="must run backward in one order"):
        pool(2).run(run)


def test_a_copy_of_a_converted_model_is_checked_by_itself(pool):
    def run(group):
        linears = nn.Sequential(ColumnLinear(mlp()[1], group), nn.Identity(), RowLinear(mlp()[2], group))
        split_sequence(linears)
        model = copy.deepcopy(linears)
        model[1] = nn.Softmax(-1)
        linears(X)
        with pytest.raises(ValueError, match="differs from the unsharded one"):
            model(X)

    pool(2).run(run)
