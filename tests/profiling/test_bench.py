from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import minitp
from minitp.bench import timing, workloads
from minitp.bench.timing import BLOCKING, FLOOR, PEER
from tests.helpers import through_torch_distributed


def test_rounds_are_interleaved_and_paced_by_the_recent_floor(pool):
    """With scripted times, so that the arithmetic can be checked."""

    def run(group):
        log, script = [], {FLOOR: [1.0, 4.0, 2.0], BLOCKING: [3.0, 6.0, 12.0], "async": [2.0, 3.0, 5.0]}

        def variant(name):
            return lambda: (name, group.all_gather(torch.zeros(25 * (name != FLOOR))))[0]

        def scripted(group, call):
            bandwidth, group.link_bandwidth = group.link_bandwidth, None
            log.append((call(), bandwidth))
            group.link_bandwidth = bandwidth
            return script[log[-1][0]].pop(0)

        with mock.patch("minitp.ranks.timing._slowest_rank", scripted):
            record = timing.compare(group, {name: variant(name) for name in script}, transfer_ratio=2.0, seconds=0)
        return record, [entry for entry in log if entry[0] != FLOOR], group.link_bandwidth

    record, log, bandwidth_after = pool(2).run(run)[0]
    assert [set(log[i : i + 2]) for i in (0, 2, 4)] == [{("async", pace), (BLOCKING, pace)} for pace in (50, 20, 25)]
    assert {name for name, _ in log[::2]} == {"async", BLOCKING}  # neither always comes first
    assert (record["kind"], record["transfer_ms"], bandwidth_after) == ("measured on a paced link", 4000, None)
    assert record["results"]["async"] == {
        "median_ms": 3000,
        "q1_ms": 2500,
        "q3_ms": 4000,
        "over_floor": 2.0,  # of 2, 0.75 and 2.5
        "over_async": 1.0,
        "overlap_efficiency": pytest.approx(0.5),  # 1 s over the floor, against 2 s
        "bytes": 100,
        "calls": {"all_gather": 1},
    }


def test_a_part_of_the_floor_can_set_the_pace(pool):
    def run(group):
        laps = iter([100.0, 1.0 + group.rank, 2.0, 8.0])  # the first is the warm-up's
        variants = {FLOOR: lambda: None, BLOCKING: lambda: group.all_gather(torch.zeros(25))}
        with mock.patch("minitp.ranks.timing._slowest_rank", return_value=50.0):
            return timing.compare(group, variants, 3.0, seconds=0, part=lambda: next(laps))["transfer_ms"]

    assert pool(2).run(run) == [pytest.approx(6000)] * 2


def test_the_floor_does_all_of_the_matmuls(pool):
    def run(group):
        from torch.utils.flop_counter import FlopCounterMode

        flops, variants = [], workloads.model(group, "backward", [BLOCKING], batch=1, seq=16)
        for name in (FLOOR, BLOCKING):
            with FlopCounterMode(display=False) as counter:
                variants[name]()
            flops.append(counter.get_total_flops())
        return flops

    floor, blocking = pool(2).run(run)[0]
    assert floor == blocking > 0


@pytest.mark.parametrize("size", [2, 3])
def test_the_peer_computes_our_mlp_with_as_many_collectives(pool, size):
    def run(group):
        variants = workloads.mlp(group, tokens=12, dim=8, hidden=18)
        (y, grad_x, *grad_weights), collectives = through_torch_distributed(variants[PEER])
        with group.count() as traffic:
            assert_close(variants["async"](), [y, grad_x, *(grad.to_local() for grad in grad_weights)])
        return collectives, traffic.calls.total()

    assert pool(size).run(run) == [(4, 4)] * size


def test_the_peer_computes_our_model(pool):
    def run(group):
        from minitp.bench.dtensor import PeerLlama

        tokens, labels = torch.randint(256, (2, 3, 8), generator=torch.Generator().manual_seed(0))
        ours = minitp.load_model("builtin", group, "async", torch.float64)
        peer, loss = PeerLlama(ours, group), ours.loss(tokens, labels)
        loss.backward()
        assert_close(peer.loss_and_backward(tokens, labels).full_tensor(), loss)
        expected = {name.removeprefix("model."): grad for name, grad in minitp.full_gradients(ours).items()}
        assert_close({name: weight.grad.full_tensor() for name, weight in peer.named_parameters()}, expected)
        return len(expected)

    assert pool(2).run(run) == [21, 21]
