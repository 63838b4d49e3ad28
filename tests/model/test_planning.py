"""microbatches="auto". The tests supply the times, so that nothing here depends on the machine's speed."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from minitp.model import planning
from minitp.model.planning import Plan
from minitp.stages.async_tp import Async
from tests.model.common import batch, small_builtin
from tests.model.test_microbatches import assert_as_unsplit


@contextmanager
def times(seconds):
    """Every plan takes 1 s, but for those in `seconds`. Yields the plans of each round of trials."""
    trials = []

    def interleave(group, calls, rounds):
        trials.append([call.args[-1] for call in calls.values()])
        return {name: [seconds.get(call.args[-1], 1.0)] * rounds for name, call in calls.items()}

    with mock.patch.object(planning, "interleave", interleave):
        yield trials


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({}, Plan(1, None)),
        ({Plan(2, None): 0.995}, Plan(1, None)),  # within the noise, so the simpler one
        ({Plan(2, None): 0.9, Plan(4, None): 1.3}, Plan(2, None)),
        ({Plan(2, None): 0.9, Plan(4, None): 0.8}, Plan(4, None)),
        ({Plan(1, 0): 0.9}, Plan(1, 0)),
        ({Plan(1, 1): 0.9}, Plan(1, 1)),
    ],
)
def test_the_fastest_plan_is_chosen_and_followed(pool, seconds, expected):
    def run(group):
        stage = Async(group)
        model = small_builtin(group, 1, stage, microbatches="auto")
        with times(seconds), group.count() as traffic:
            loss = model.loss(*batch(256, rows=4))
        assert stage.chunks is None  # the caller's stage is left alone
        return model.plan, traffic.calls, loss.item(), small_builtin(group, 1).loss(*batch(256, rows=4)).item()

    ranks = pool(2)
    ranks.link_bandwidth = 1e9
    for plan, calls, loss, whole in ranks.run(run):
        assert (plan, loss) == (expected, pytest.approx(whole))
        assert calls["push_reduce_scatter"] == 3 * plan.microbatches * (plan.microbatches > 1)  # none of the trial's
        if plan.chunks is not None:
            assert calls["multiply_and_scatter"] == 2 * plan.chunks


def test_a_choice_is_kept_until_the_shape_the_mode_or_the_pace_changes(pool):
    def run(group):
        model, timed = small_builtin(group, 1, microbatches="auto"), []

        def call(rows=4, seq=30):
            with times({}) as trials:
                model.loss(*batch(256, rows, seq))
            timed.append(bool(trials))

        call(), call(), call(seq=28), call(seq=70), call(rows=1)
        with torch.no_grad():
            call()
        for pace in (1e9, 1.2e9, 1e8):
            group.link_bandwidth = pace
            call()
        return timed

    assert pool(2).run(run) == [[True, False, False, True, True, True, True, False, True]] * 2


@pytest.mark.parametrize("options", [{}, {"recompute": True, "regather": True}, {"stage": "ring"}], ids=str)
@pytest.mark.parametrize(("name", "vocab"), [("qwen3", 53), ("starved", 3)])
def test_with_real_times_the_ranks_agree_and_the_gradients_are_right(pool, alone, checkpoint, name, vocab, options):
    ranks = pool(3)
    ranks.link_bandwidth = 100e6
    tokens, labels = batch(vocab, rows=2, seq=6)
    assert assert_as_unsplit(ranks, alone, checkpoint(name), tokens, labels, microbatches="auto", **options) in (1, 2)


def test_the_trial_fires_no_hook_and_draws_no_random_number(pool):
    def run(group):
        model, fired = small_builtin(group, 1, microbatches="auto"), []
        model.model.layers[0].mlp.up_proj.weight.register_hook(fired.append)
        state = torch.get_rng_state()
        with times({}) as trials:
            model.loss(*batch(256))
        assert_close(torch.get_rng_state(), state)
        return bool(trials), fired

    assert pool(2).run(run) == [(True, [])] * 2


@pytest.mark.parametrize(("size", "stage"), [(1, "async"), (2, "megatron"), (2, "sequence")])
def test_where_nothing_can_overlap_nothing_is_timed(pool, size, stage):
    def run(group):
        model = small_builtin(group, 1, stage, microbatches="auto")
        with times({}) as trials:
            model.loss(*batch(256))
        return model.plan.microbatches, trials

    assert pool(size).run(run) == [(1, [])] * size
