"""Losses and weights against transformers, and every split against the unsplit run."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import minitp
from minitp.training.data import Batches
from minitp.training.history import History
from minitp.training.progress import Display
from tests.model.common import their_model
from tests.training.common import assert_same_losses, job, train


def test_the_unsplit_run_follows_transformers_and_its_checkpoint_loads_there(tiny, unsplit, finished, tmp_path):
    from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

    model, batches = their_model(tiny, torch.float32), job(tiny, tmp_path).batches
    groups = [
        {"params": [p for name, p in model.named_parameters() if ("norm" in name) == is_norm], "weight_decay": decay}
        for is_norm, decay in ((False, 0.3), (True, 0.0))
    ]
    optimiser = torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.95))
    schedule = get_cosine_with_min_lr_schedule_with_warmup(optimiser, 2, 6, min_lr_rate=0.1)
    optimiser.step()  # with no gradients, so that the schedule can skip its first rate, which is 0

    def loss_of(tokens, labels):
        return F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())

    held_out = [torch.cat(parts) for parts in zip(*batches.validation(), strict=True)]
    losses, validation = [], [{"step": 0, "loss": loss_of(*held_out).item()}]
    for step in range(1, 7):
        schedule.step()
        loss = loss_of(*batches.training(step))
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        if step in (2, 3, 4, 6):
            validation.append({"step": step, "loss": loss_of(*held_out).item()})
    assert_same_losses(unsplit, {"losses": losses, "validation": validation}, 1e-5)
    assert_close(their_model(finished, "auto").state_dict(), model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("stage", minitp.STAGES)
@pytest.mark.parametrize(("size", "recompute"), [(2, True), (3, False)])
def test_every_stage_tracks_the_unsplit_run(pool, tiny, unsplit, finished, tmp_path, stage, size, recompute):
    for report in pool(size).run(train, tiny, tmp_path, stage=stage, recompute=recompute):
        assert_same_losses(report, unsplit)
    for name in ("model.safetensors", "training-state/6.safetensors"):
        assert_close(load_file(tmp_path / name), load_file(finished / name), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("microbatches", "regather"), [(2, False), (4, True), ("auto", False)])
def test_so_do_microbatches(pool, tiny, unsplit, tmp_path, microbatches, regather):
    for report in pool(2).run(train, tiny, tmp_path, microbatches=microbatches, regather=regather):
        assert_same_losses(report, unsplit)
        assert report["microbatches"] in ((1, 2, 4) if microbatches == "auto" else [microbatches])


def test_an_epoch_takes_every_sequence_once_and_none_that_is_held_out():
    batches = Batches(torch.arange(103), batch=3, seq=5, seed=1)  # 20 sequences, of which 2 are held out
    tokens, labels = (torch.cat(parts) for parts in zip(*map(batches.training, range(1, 13)), strict=True))
    first, second = tokens[:, 0].view(2, 18).tolist()
    assert sorted(first) == sorted(second) == list(range(0, 90, 5))
    assert first != second
    assert torch.equal(labels, tokens + 1)
    assert [tokens.flatten().tolist() for tokens, _ in batches.validation()] == [list(range(90, 100))]
    assert not torch.equal(Batches(torch.arange(103), batch=3, seq=5, seed=2).training(1)[0], tokens[:3])


def test_a_terminal_gets_a_bar_with_the_loss_and_a_labelled_speed(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with Display(is_rank_0=True, columns=80, start=0, steps=4) as display:
        display.show(History([3.0, 2.5]), speed=1234.0, saved=False)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert all(words in printed.err for words in ("2/4", "loss 2.5000", "1,234 tokens/s measured"))
