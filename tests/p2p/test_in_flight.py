"""An input that changes between a transfer's start and its wait."""

import pytest
import torch

from minitp import p2p


def start_program(group, x):
    out = torch.empty(group.size, *x.shape)
    pending = p2p.start(group, p2p.schedules.all_gather, out, x)
    return lambda: pending.wait() or out[group.rank - 1]


def start_shift(group, x):
    return group.shift(x)


@pytest.mark.parametrize("start", [start_program, start_shift])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_is_an_error_at_the_wait_but_its_neighbour_may_change(pool, start, mode):
    def run(group):
        with mode():
            own, pair = torch.ones(8), torch.ones(2, 8)
            for x, part in ((own, own[2:3]), (pair[0], pair[:, 1])):
                wait = start(group, x)
                part.add_(1)
                with pytest.raises(RuntimeError, match="changed in place while it was in flight"):
                    wait()
            wait = start(group, pair[1].fill_(group.rank))
            pair[0].zero_()
            return wait().tolist()

    assert pool(2).run(run) == [[1] * 8, [0] * 8]
