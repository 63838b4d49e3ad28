"""The stages under torch's own modes."""

import pytest
import torch
from torch.testing import assert_close

import minitp
from tests.helpers import values


@pytest.mark.parametrize("chunks", [None, 2])
def test_the_ops_follow_autocast_as_a_matmul_does(pool, chunks):
    def run(group):
        found = []
        for is_auto in (True, False):
            leaves = [values(10 * group.rank + i, 6, 6, dtype=torch.float32).requires_grad_() for i in range(3)]
            x, up, down = leaves if is_auto else [leaf.bfloat16() for leaf in leaves]
            with torch.autocast("cpu", torch.bfloat16, enabled=is_auto):
                (hidden,) = minitp.all_gather_matmul(x, [up], group, chunks=chunks)
                y = minitp.matmul_reduce_scatter(hidden, down, group, chunks=chunks)
            found.append((y, *torch.autograd.grad(y, leaves, values(7, 6, 6, dtype=torch.bfloat16))))
        return found

    for automatic, by_hand in pool(3).run(run):
        assert_close(automatic, by_hand, rtol=0, atol=0)


def test_every_stage_trains_under_autocast(pool):
    def run(group, stage):
        model, tokens = minitp.load_model("builtin", group, stage), torch.arange(10).view(2, 5)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.loss(tokens, tokens)
        loss.backward()
        return loss.item(), minitp.clip_grad_norm_(model, 1e9).item()

    expected = pool(1).run(run, "megatron")[0]
    for stage in minitp.STAGES:
        assert pool(2).run(run, stage) == [pytest.approx(expected, rel=0.02)] * 2


@pytest.mark.parametrize("stage", minitp.STAGES)
def test_a_second_derivative_is_refused_and_not_wrong(alone, stage):
    model, tokens = minitp.load_model("builtin", alone, stage), torch.arange(4).view(1, 4)
    with pytest.raises(RuntimeError, match="differentiated only once"):
        torch.autograd.grad(model.loss(tokens, tokens), list(model.parameters()), create_graph=True)
