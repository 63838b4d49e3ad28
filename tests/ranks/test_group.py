import copy
import time

import pytest
import torch
from torch.testing import assert_close

import minitp
from minitp.ranks.link import Link
from tests.helpers import values


@pytest.mark.parametrize("size", [1, 2, 3])
def test_collectives_give_the_right_values_and_leave_their_input_alone(pool, size):
    def run(group):
        x = values(group.rank, 2 * size, 3 * size).T  # not contiguous
        results = {
            "gather 0": group.all_gather(x),
            "gather -1": group.all_gather(x, dim=-1),
            "scatter 0": group.reduce_scatter(x),
            "scatter -1": group.reduce_scatter(x, dim=-1),
            "sum": group.all_reduce(x),
            "max": group.all_reduce(x, "max"),
            "broadcast": group.broadcast(x, size - 1),
            "shift": group.shift(x)(),
            "shift back": group.shift(x, by=-1)(),
            "scalars": group.all_gather(x[0, 0]),
            "empty": group.all_gather(x[:0]),
        }
        return results | {"input": x}

    xs = [values(rank, 2 * size, 3 * size).T for rank in range(size)]
    for rank, results in enumerate(pool(size).run(run)):
        expected = {
            "gather 0": torch.cat(xs),
            "gather -1": torch.cat(xs, -1),
            "scatter 0": sum(xs).chunk(size)[rank],
            "scatter -1": sum(xs).chunk(size, -1)[rank],
            "sum": sum(xs),
            "max": torch.stack(xs).amax(0),
            "broadcast": xs[-1],
            "shift": xs[rank - 1],
            "shift back": xs[(rank + 1) % size],
            "scalars": torch.stack([x[0, 0] for x in xs]),
            "empty": xs[0][:0],
            "input": xs[rank],
        }
        assert_close(results, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_sums_are_rounded_once(pool, dtype):
    def run(group):
        x = values(group.rank, 4, 101, dtype=dtype)
        return group.all_reduce(x[0]), group.reduce_scatter(x)

    parts = [values(rank, 4, 101, dtype=dtype) for rank in range(4)]
    exact = sum(part.float() for part in parts).to(dtype)
    assert not torch.equal(exact, sum(parts))  # rounding at each step would show
    for rank, (total, mine) in enumerate(pool(4).run(run)):
        assert torch.equal(total, exact[0])
        assert torch.equal(mine[0], exact[rank])


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_maximum_keeps_any_ranks_nan(pool, size, dtype):
    xs = torch.stack([values(rank, 7, dtype=dtype) - 5 for rank in range(size)])  # below the padding's zeros
    xs.diagonal().fill_(torch.nan)

    def run(group):
        with group.count() as traffic:
            return group.all_reduce(xs[group.rank], "max"), traffic.bytes

    for largest, nbytes in pool(size).run(run):
        assert_close(largest, xs.amax(0), rtol=0, atol=0, equal_nan=True)
        assert nbytes == 2 * (size - 1) * xs[0].nbytes // size


def test_collectives_and_bytes_are_counted(pool):
    def run(group):
        x = torch.zeros(6, 10)  # 240 bytes
        group.all_gather(x)
        with group.count() as outer:
            group.all_gather(x)
            with group.count() as inner:
                group.all_reduce(x)
                group.all_reduce(x)
            group.reduce_scatter(x)
            group.shift(x)()
            group.broadcast(x)
        group.barrier()
        return outer, inner

    outer, inner = pool(3).run(run)[1]
    assert inner.calls == {"all_reduce": 2}
    assert outer.bytes_by_op == {
        "all_gather": 480,
        "all_reduce": 640,
        "reduce_scatter": 160,
        "shift": 240,
        "broadcast": 240,
    }
    assert (outer.bytes, outer.calls.total()) == (1760, 6)


@pytest.mark.parametrize(
    ("odd_call", "named"),
    [
        (lambda group: group.all_reduce(torch.ones(6)), r"all_reduce\(float32\[6\]"),
        (lambda group: group.all_reduce(torch.ones(2, 4)), r"all_reduce\(float32\[2, 4\]"),
        (lambda group: group.all_reduce(torch.ones(8, dtype=torch.int32)), r"all_reduce\(int32\[8\]"),
        (lambda group: group.all_reduce(torch.ones(8), "max"), "all_reduce.*op=max"),
        (lambda group: group.all_gather(torch.ones(8)), r"all_gather\(float32\[8\]"),
        (lambda group: None, "returned without making this call"),
    ],
)
def test_ranks_that_disagree_are_named_and_the_next_run_works(pool, odd_call, named):
    def run(group):
        return odd_call(group) if group.rank == 1 else group.all_reduce(torch.ones(8))

    with pytest.raises(minitp.RankError, match=rf"ranks 0, 2: all_reduce\(float32\[8\].*\n  rank 1: {named}"):
        pool(3).run(run)
    assert pool(3).run(lambda group: group.all_reduce(torch.tensor(group.rank)).item()) == [3, 3, 3]


def test_a_caught_disagreement_does_not_spoil_the_next_run(pool):
    def run(group):
        if group.rank == 0:
            with pytest.raises(minitp.RankError):
                group.barrier()

    pool(2).run(run)
    assert pool(2).run(lambda group: group.all_reduce(torch.tensor(1)).item()) == [2, 2]


def test_rows_that_do_not_divide_are_refused_with_the_numbers(pool):
    with pytest.raises(minitp.RankError, match=r"cannot scatter 7 rows .* over 3 ranks: pad them to 9"):
        pool(3).run(lambda group: group.reduce_scatter(torch.ones(7, 2)))


def test_the_link_carries_one_transfer_at_a_time():
    link = Link(bandwidth=100.0, timeout=60)
    assert link.reserve(200, ready=10.0) == (10.0, 12.0)
    assert link.reserve(100, ready=11.0) == (12.0, 13.0)
    assert link.reserve(100, ready=20.0) == (20.0, 21.0)  # idle time is not saved up
    with pytest.raises(minitp.RankError, match="bytes per second"):
        link.reserve(10**6, ready=0.0)


def test_no_transport_delivers_before_the_paced_link_would(pool):
    """A lower bound, which no slow machine can break."""

    def run(group):
        x, w = torch.ones(100, 50), torch.ones(50, 50)
        calls = [
            lambda: group.all_gather(x),
            lambda: group.all_reduce(x),
            lambda: group.reduce_scatter(x),
            lambda: group.shift(x)(),
            lambda: minitp.all_gather_matmul(x, [w], group, chunks=5),
            lambda: minitp.matmul_reduce_scatter(x, w, group),
        ]
        seen = []
        for call in calls:
            start = time.monotonic()
            with group.count() as traffic:
                call()
            seen.append((traffic.bytes, time.monotonic() - start))
        return seen

    ranks = pool(2)
    ranks.link_bandwidth = 2e5
    for seen in ranks.run(run):
        assert [nbytes for nbytes, _ in seen] == [20_000, 20_000, 10_000, 20_000, 20_000, 10_000]
        assert all(seconds >= nbytes / 2e5 for nbytes, seconds in seen)


def test_a_group_is_shared_by_copies(alone):
    assert copy.deepcopy({"group": alone})["group"] is alone
