"""What a checkpoint's files say is followed, or refused by name."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models
from torch.testing import assert_close

import minitp
from tests.model.common import batch
from tests.training.common import edit_json


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("awkward"), tmp_path / "model")


@pytest.mark.parametrize(
    "change",
    [
        {"is_causal": False},
        {"num_kv_shared_layers": 1},
        {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}},
        {"attention_dropout": 1.5},
    ],
    ids=str,
)
def test_a_key_that_changes_the_maths_is_refused(alone, folder, change):
    edit_json(folder / "config.json", is_causal=True, sliding_window=None)
    minitp.load_model(folder, alone)
    edit_json(folder / "config.json", **change)
    with pytest.raises(ValueError, match=next(iter(change))):
        minitp.load_model(folder, alone)


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_limit_that_only_transformers_cache_follows_is_refused_where_it_would_matter(alone, folder, key):
    edit_json(folder / "config.json", **{key: 9})
    model, tokens = minitp.load_model(folder, alone), batch(53)[0]
    assert minitp.generate(model, tokens, 2).shape == (2, 9)
    with pytest.raises(ValueError, match=f"{key} = 9, and this text could reach 10"):
        minitp.generate(model, tokens, 3)


@pytest.mark.parametrize("options", [{"stage": "naive"}, {"stage": "megatron"}, {"microbatches": 2}], ids=str)
def test_attention_dropout_waits_for_training_and_a_recomputation_repeats_it(pool, checkpoint, folder, options):
    edit_json(folder / "config.json", attention_dropout=0.5)

    def run(group, original):
        model, found = minitp.load_model(folder, group, **options), []
        without = minitp.load_model(original, group).loss(*batch(53))
        assert_close(model.loss(*batch(53)), without)
        for model.model.recompute in (False, True):
            torch.manual_seed(0)
            model.train().zero_grad()
            (loss := model.loss(*batch(53))).backward()
            assert abs(loss - without) > 1e-3
            found.append(minitp.full_gradients(model))
        return found

    results = pool(2).run(run, checkpoint("awkward"))
    assert_close(results, [[results[0][0]] * 2] * 2)


def write_tokenizer(folder, letters, **files):
    Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, [])).save(str(folder / "tokenizer.json"))
    files["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast"} | files.get("tokenizer_config", {})
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


LISTED = {"added_tokens_decoder": {"7": {"content": "<x>", "special": True, "lstrip": True}}}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": LISTED},
        {"tokenizer_config": LISTED | {"split_special_tokens": True}},
        {"tokenizer_config": LISTED | {"eos_token": "<y>"}},
        {"tokenizer_config": {"additional_special_tokens": ["<y>", "<x>"]}},
        {"added_tokens": {"<x>": 7}},
        {"special_tokens_map": {"pad_token": "<y>", "bos_token": {"content": "<x>"}}},
    ],
    ids=str,
)
def test_added_tokens_get_the_ids_that_transformers_gives(tmp_path, files):
    from transformers import AutoTokenizer

    write_tokenizer(tmp_path, "ab <xy>", **files)
    text = "ab <x>b<y> a"
    assert minitp.load_tokenizer(tmp_path).encode(text).ids == AutoTokenizer.from_pretrained(tmp_path).encode(text)


@pytest.mark.parametrize(("listed", "message"), [({"9": {"content": "<x>"}}, "the id 9, but"), ({"2": 5}, "in a form")])
def test_added_tokens_that_do_not_fit_are_refused(tmp_path, listed, message):
    write_tokenizer(tmp_path, "ab", tokenizer_config={"added_tokens_decoder": listed})
    with pytest.raises(ValueError, match=message):
        minitp.load_tokenizer(tmp_path)


def test_a_reused_folder_gets_the_new_models_tokenizer_and_a_users_edit_is_never_lost(alone, folder, tmp_path):
    other, out = shutil.copytree(folder, tmp_path / "other"), tmp_path / "out"
    write_tokenizer(folder, "ab", added_tokens={"<x>": 2})
    write_tokenizer(other, "ba")

    def save(source):
        minitp.save_model(minitp.load_model(source, alone), out)
        return minitp.load_tokenizer(out).encode("a<x>").ids

    assert [save(source) for source in (folder, other, folder)] == [[0, 2], [1], [0, 2]]
    (out / "added_tokens.json").write_text('{"a<x>": 2}')
    assert save(folder) == [2]
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(OSError, match=r"another model, whose added_tokens\.json would be taken for this one's"):
        save(other)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
