import json
import shutil

import pytest
import torch
from torch.testing import assert_close

import minitp
from tests.model.common import batch, their_model


def generated(group, source, stage, prompt, count, temperature=0.0, dtype=None):
    torch.manual_seed(group.rank)
    return minitp.generate(minitp.load_model(source, group, stage, dtype), prompt, count, temperature)


@pytest.mark.parametrize("stage", minitp.STAGES)
def test_greedy_text_equals_transformers(pool, checkpoint, stage):
    folder, prompt = checkpoint("awkward"), batch(30, seq=3)[0]
    expected = their_model(folder).generate(prompt, max_new_tokens=8, do_sample=False)
    assert_close(pool(3).run(generated, folder, stage, prompt, 8), [expected] * 3)


def test_sampling_gives_the_same_tokens_and_stop_on_every_rank(pool, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("starved"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": [2]}))
    first, *others = pool(3).run(generated, folder, "async", torch.zeros(6, 1, dtype=torch.long), 200, 100.0)
    assert all(torch.equal(other, first) for other in others)
    ended = (first == 2).cummax(1).values
    assert ended[:, -1].all()
    assert not ended[:, -2].all()  # it stopped as soon as the last row ended
    assert (first[ended] == 2).all()
    assert len(first.unique(dim=0)) > 1


@pytest.fixture(scope="module")
def real_text(smollm2):
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(smollm2)("A matrix product can be split", return_tensors="pt").input_ids
    model = their_model(smollm2, torch.float32)
    return prompt, model.generate(prompt, max_new_tokens=5, do_sample=False), model(prompt).logits.detach()


@pytest.mark.parametrize("stage", minitp.STAGES)
def test_smollm2_on_two_ranks_equals_transformers(pool, smollm2, real_text, stage):
    prompt, text, logits = real_text

    def run(group):
        model = minitp.load_model(smollm2, group, stage, torch.float32)
        return minitp.generate(model, prompt, 5), model(prompt).detach()

    assert_close(pool(2).run(run), [(text, logits)] * 2, rtol=1e-4, atol=5e-4)
