import json
import os
import shutil
import socket
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import minitp
from minitp.model import checkpoints
from tests.helpers import python
from tests.model.common import batch, their_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}
NORM = "model.norm.weight"


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A copy of a checkpoint with some settings and tensors changed. None removes one."""

    def edit(name="awkward", config=None, tensors=None):
        folder = shutil.copytree(checkpoint(name), tmp_path / "a model é")
        settings = json.loads((folder / "config.json").read_text()) | (config or {})
        stored = load_file(checkpoint(name) / "model.safetensors") | (tensors or {})
        gone = {key for key, value in (config or {}).items() if value is None}
        (folder / "config.json").write_text(json.dumps({key: settings[key] for key in settings.keys() - gone}))
        save_file({key: value for key, value in stored.items() if value is not None}, folder / "model.safetensors")
        return folder

    return edit


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": None, "rope_theta": 500},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **dict(list(LLAMA3.items())[:3])}},
        {"hidden_act": "swish"},
    ],
)
def test_rope_in_either_form_equals_transformers(alone, edited, config):
    folder, tokens = edited(config=config), batch(53, seq=256)[0]
    assert_close(minitp.load_model(folder, alone)(tokens), their_model(folder)(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen2", {"use_sliding_window": False, "layer_types": None}),  # Qwen2.5: a window that is named, and off
        ("qwen2", {"layer_types": None}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"layer_types": None, "rope_parameters": None, "rope_theta": 1e6, "torch_dtype": "float64"}),
        ("qwen3", {"layer_types": None, "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 0}),
    ],
)
def test_qwen_configs_old_and_new_equal_transformers(alone, edited, name, config):
    folder, tokens = edited(name, config), batch(53)[0]
    assert_close(minitp.load_model(folder, alone)(tokens), their_model(folder)(tokens).logits, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_configs_from_any_editor_load_and_are_saved_as_transformers_reads_them(alone, edited, tmp_path, encoding):
    folder, tokens = edited(), batch(53)[0]
    expected = their_model(folder)(tokens).logits
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    minitp.save_model(minitp.load_model(folder, alone), tmp_path / "saved")
    assert_close(their_model(tmp_path / "saved")(tokens).logits, expected, rtol=1e-12, atol=1e-12)
    assert (tmp_path / "saved" / "generation_config.json").read_bytes().startswith(b"{\n")


def test_pickled_weights_are_refused_and_a_git_lfs_pointer_is_named(alone, edited):
    folder = edited()
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin, can run code and are never opened"):
        minitp.load_model(folder, alone)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        minitp.load_model(folder, alone)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {"model_type": "qwen3_moe"}}, "model_type 'qwen3_moe', but minitp runs only llama, qwen2, qwen3"),
        ({"config": {"num_hidden_layers": 10**9}}, "num_hidden_layers = 1000000000, and the limit is 1,024"),
        ({"config": {"head_dim": 10**400}}, "head_dim = 1000"),
        ({"config": {"tie_word_embeddings": "false"}}, "true or false, with no quotes"),
        ({"config": {"eos_token_id": "</s>"}}, "eos_token_id = '</s>'"),
        ({"config": {"dtype": ["float32"]}}, "has dtype"),
        ({"name": "qwen3", "config": {"layer_types": ["linear_attention"] * 2}}, "layer type 'linear_attention'"),
        ({"name": "qwen3", "config": {"layer_types": ["full_attention"]}}, "each of its 2 layers"),
        ({"name": "qwen2", "config": {"model_type": "llama"}}, "holds model.layers.0.self_attn.k_proj.bias"),
        ({"config": {"model_type": "gpt2"}}, "model_type 'gpt2'"),
        ({"config": {"rope_parameters": {"rope_type": "yarn"}}}, "RoPE type 'yarn'"),
        ({"config": {"rope_parameters": {"rope_type": "llama3"}}}, "lacks factor"),
        ({"config": {"rope_parameters": {"rope_theta": 50}, "rope_scaling": {"type": "default"}}}, "keep one"),
        (
            {"config": {"rope_parameters": {"rope_type": "llama3", **LLAMA3}, "original_max_position_embeddings": 8}},
            "two values of original_max_position_embeddings, 8 and 512",
        ),
        ({"config": {"hidden_act": "gelu"}}, "'gelu'"),
        ({"config": {"hidden_size": None}}, "lacks hidden_size"),
        ({"config": {"vocab_size": "many"}}, "vocab_size = 'many'"),
        ({"config": {"num_key_value_heads": 2}}, "9 attention heads, which 2 KV heads"),
        ({"config": {"intermediate_size": 38}}, r"gate_proj.weight .* \[37, 45\], but config.json implies \[38, 45\]"),
        ({"config": {"mlp_bias": False}}, "holds model.layers.0.mlp.down_proj.bias"),
        ({"config": {"tie_word_embeddings": True}}, "lm_head.weight differs"),
        ({"name": "starved", "config": {"tie_word_embeddings": False}}, "lacks lm_head.weight"),
        ({"tensors": {NORM: None}}, f"lacks {NORM}"),
        ({"tensors": {"model.layers.0.qkv_proj.weight": torch.ones(2)}}, "holds model.layers.0.qkv_proj.weight"),
        ({"tensors": {NORM: torch.ones(45, dtype=torch.int8)}}, f"{NORM} .* stored as I8"),
    ],
)
def test_what_is_wrong_with_a_checkpoint_is_named(alone, edited, change, message):
    with pytest.raises(ValueError, match=message):
        minitp.load_model(edited(**change), alone)


@pytest.mark.parametrize(("name", "message"), [("config.json", "not valid JSON"), ("model.safetensors", "incomplete")])
def test_a_truncated_or_missing_file_is_named(alone, edited, name, message):
    folder = edited()
    os.truncate(folder / name, (folder / name).stat().st_size - 10)
    with pytest.raises(ValueError, match=f"{name} is .*{message}"):
        minitp.load_model(folder, alone)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        minitp.load_model(folder, alone)


def test_bad_arguments_are_named(alone, tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        minitp.load_model(str(tmp_path / "absent"), alone)
    with pytest.raises(ValueError, match="unknown stage 'fast': choose one of naive"):
        minitp.load_model("builtin", alone, "fast")
    with pytest.raises(ValueError, match="dtype must be"):
        minitp.load_model("builtin", alone, dtype="float32")


def test_too_many_ranks_are_refused_before_the_weights_are_needed(pool, edited):
    folder = edited(config={"num_attention_heads": 3})
    (folder / "model.safetensors").unlink()
    with pytest.raises(minitp.RankError, match="4 ranks, but only 3 attention heads: use at most 3"):
        pool(4).run(lambda group: minitp.load_model(folder, group))


def test_without_a_network_a_hub_id_gets_a_connection_error(tmp_path):
    with socket.socket() as refusing:  # bound, so that the port is ours, and not listening
        refusing.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        load = "try: minitp.load_model('a/b', minitp.init())\nexcept ConnectionError as error: print(error)"
        done = python("-c", f"import minitp\n{load}", env=os.environ | hub)
    assert done.stdout.startswith("'a/b' is not a folder"), done.stderr


@pytest.mark.parametrize(
    ("config", "asked", "expected"),
    [
        ({"dtype": "float16"}, None, torch.float16),
        ({"dtype": None, "torch_dtype": "bfloat16"}, None, torch.bfloat16),
        ({"dtype": None}, None, torch.float64),
        ({"dtype": "float16"}, torch.float32, torch.float32),
    ],
)
def test_the_dtype_comes_from_the_caller_then_the_config_then_the_tensors(alone, edited, config, asked, expected):
    model = minitp.load_model(edited(config=config), alone, dtype=asked)
    assert {parameter.dtype for parameter in model.parameters()} == {expected}


def test_weights_in_several_files_with_old_extras(pool, checkpoint, edited, tmp_path):
    reference = their_model(checkpoint("starved"))
    reference.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    extras = {
        "lm_head.weight": reference.lm_head.weight.data,
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
    }
    for folder in (tmp_path / "sharded", edited("starved", tensors=extras)):
        found = pool(2).run(lambda group, folder: minitp.full_state_dict(minitp.load_model(folder, group)), folder)
        assert_close(found[1], dict(reference.state_dict()), rtol=0, atol=0)


def test_a_rank_reads_only_its_slices(pool, checkpoint):
    def run(group, folder):
        read, real = [], checkpoints._read_local
        with mock.patch.object(checkpoints, "_read_local", lambda *args: read.append(real(*args)) or read[-1]):
            minitp.load_model(folder, group)
        return sum(tensor.numel() for tensor in read)

    whole = sum(tensor.numel() for tensor in load_file(checkpoint("awkward") / "model.safetensors").values())
    assert all(whole / 4 < read < whole * 0.4 for read in pool(3).run(run, checkpoint("awkward")))


@pytest.mark.parametrize(("name", "stage"), [("awkward", "async"), ("starved", "naive"), ("qwen3", "ring")])
def test_a_saved_model_loads_in_transformers_and_on_other_ranks(pool, checkpoint, tmp_path, name, stage):
    source, target = checkpoint(name), tmp_path / "new" / "folder"
    pool(4).run(lambda group: minitp.save_model(minitp.load_model(source, group, stage, torch.float32), target))
    expected = dict(their_model(source, torch.float32).state_dict())
    assert sorted(os.listdir(target)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_close(dict(their_model(target, "auto").state_dict()), expected, rtol=0, atol=0)
    found = pool(3).run(lambda group: minitp.full_state_dict(minitp.load_model(target, group, "megatron")))
    assert_close(found[0], expected, rtol=0, atol=0)


def test_a_failed_save_raises_on_every_rank_and_keeps_the_old_files(pool, edited):
    folder = edited()
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def run(group):
        model = minitp.load_model(folder, group, dtype=torch.float16)
        with mock.patch("pathlib.Path.write_text", side_effect=OSError("disk full")):
            minitp.save_model(model, folder)

    with pytest.raises(minitp.RankError) as caught:
        pool(2).run(run)
    assert all(words in str(caught.value) for words in ("rank 0 failed", "rank 1 failed", "disk full"))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_tied_checkpoint_may_hold_the_head_alone(alone, checkpoint, edited):
    embedding = load_file(checkpoint("starved") / "model.safetensors")["model.embed_tokens.weight"]
    folder = edited("starved", tensors={"model.embed_tokens.weight": None, "lm_head.weight": embedding})
    assert torch.equal(minitp.load_model(folder, alone).model.embed_tokens.weight, embedding)


def test_a_tensor_in_two_files_is_refused(alone, edited):
    folder = edited()
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file({NORM: torch.ones(45)}, folder / "b.safetensors")
    index = {"weight_map": {NORM: "a.safetensors", "other": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=f"b.safetensors holds {NORM}, and so does"):
        minitp.load_model(folder, alone)


def test_saving_takes_the_tokenizer_along_and_replaces_none(alone, edited, tmp_path):
    source, saved = edited(), tmp_path / "saved"
    saved.mkdir()
    for folder, name in ((source, "tokenizer.json"), (source, "tokenizer_config.json"), (saved, "tokenizer.json")):
        (folder / name).write_text(folder.name, encoding="utf-8")
    minitp.save_model(minitp.load_model(source, alone), saved)
    texts = [(saved / name).read_text(encoding="utf-8") for name in ("tokenizer.json", "tokenizer_config.json")]
    assert texts == ["saved", source.name]
