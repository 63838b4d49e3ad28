import random

import pytest

from minitp.ranks.link import Link


def test_transfers_queue_and_one_that_is_heard_of_late_takes_the_free_time_before_the_others():
    link = Link(bandwidth=10, timeout=60)
    assert link.reserve(20, ready=100) == (100, 102)
    assert link.reserve(20, ready=101) == (102, 104)
    assert link.reserve(20, ready=110) == (110, 112)
    assert link.reserve(20, ready=105) == (105, 107)
    assert link.reserve(50, ready=106) == (107, 114)  # 3 s before the one at 110, and 2 s after it


def test_in_any_order_no_bytes_arrive_faster_than_the_bandwidth():
    link, draw = Link(bandwidth=10, timeout=60), random.Random(0)
    transfers = [(draw.randint(0, 30), 100 + step + draw.uniform(-9, 9)) for step in range(200)]
    landed = [(ready, link.reserve(nbytes, ready)[1], nbytes) for nbytes, ready in transfers]
    for since, _, _ in landed[::7]:
        for _, until, _ in landed[::7]:
            moved = sum(nbytes for ready, due, nbytes in landed if since <= ready and due <= until)
            assert moved / 10 <= max(0, until - since) + 1e-9
    assert max(due for _, due, _ in landed) == pytest.approx(100 + sum(n for n, _ in transfers) / 10, rel=0.05)
