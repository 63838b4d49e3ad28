"""What the fused ops cost in memory: beside `sequence`, at ten times the tokens, and after many steps."""

import gc

import psutil
import pytest
import torch

import minitp
from minitp.bench import workloads
from minitp.stages.async_tp import Async


def peak(group, call):
    """The most that this rank's tensors held at once, and its workspace."""
    summary = minitp.profile(group, lambda group: call()).ranks[group.rank]
    return summary.peak_memory, summary.workspace


@pytest.mark.parametrize("chunks", [None, 4])
def test_async_holds_no_more_than_sequence_and_its_workspace(pool, chunks):
    def run(group):
        tokens, labels = torch.randint(256, (2, 2, 96), generator=torch.Generator().manual_seed(0))
        found = []
        for stage in ("sequence", Async(group, chunks)):
            model = minitp.load_model("builtin", group, stage)
            found.append(peak(group, lambda model=model: model.loss(tokens, labels)))  # it keeps all for backward
        return found

    for (blocking, _), (ours, workspace) in pool(2).run(run):
        assert 0 < workspace <= 2 * 96 * 512 * 4  # one activation
        assert ours <= blocking + workspace


@pytest.mark.parametrize(("rows", "seq", "count"), [(4, 64, 2), (4, 64, 4), (1, 256, 2)])
def test_microbatches_hold_at_most_a_tenth_more_and_regathering_holds_less(pool, rows, seq, count):
    def run(group):
        tokens, labels = torch.randint(256, (2, rows, seq), generator=torch.Generator().manual_seed(0))

        def peaks(microbatches, regather):
            """Of a step, and of its forward pass."""
            model = minitp.load_model("builtin", group, microbatches=microbatches, regather=regather)
            step = peak(group, lambda: (model.loss(tokens, labels).backward(), model.zero_grad()))
            return step[0], peak(group, lambda: model.loss(tokens, labels))[0]

        return [[peaks(microbatches, regather) for microbatches in (1, count)] for regather in (False, True)]

    peers_tokens = rows * seq // 2 * 512 * 4
    for usual, regathered in pool(2).run(run):
        assert max(step for step, _ in usual + regathered) <= 1.1 * usual[0][0]
        for (_, more), (_, less) in zip(usual, regathered, strict=True):
            assert more - less >= 4 * peers_tokens  # two gathered inputs in each layer


def test_ten_times_the_tokens_take_no_more_than_ten_times_the_memory(pool):
    def run(group):
        return [sum(peak(group, workloads.mlp(group, tokens, 16, 32)["async"])) for tokens in (512, 5120)]

    for few, many in pool(2).run(run):
        assert 5 * few < many <= 10 * few


@pytest.mark.parametrize("chunks", [None, 2])
def test_a_thousand_steps_leave_nothing_behind(pool, chunks):
    def run(group):
        x, up, down = (torch.randn(shape, requires_grad=True) for shape in ((256, 128), (128, 4), (4, 128)))
        process, found = psutil.Process(), []
        for step in range(1, 1001):
            (hidden,) = minitp.all_gather_matmul(x, [up], group, chunks=chunks)
            minitp.matmul_reduce_scatter(hidden, down, group, chunks=chunks).sum().backward()
            if step in (100, 1000):
                gc.collect()
                found.append((len(gc.get_objects()), process.num_fds(), process.memory_info().rss))
        return [late - early for early, late in zip(*found, strict=True)]

    for objects, files, resident in pool(2).run(run):
        assert objects < 100  # one a step would be 900
        assert files <= 0
        assert resident < 20e6  # one activation a step would be 118 MB
