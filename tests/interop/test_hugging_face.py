"""transformers' own models with minitp's layers in them, and PEFT's LoRA."""

import copy

import pytest
import torch
from torch.testing import assert_close

import minitp
from minitp import ColumnLinear, RowLinear, split_sequence
from tests.interop.common import TOKENS, convert, stock


@pytest.mark.parametrize(
    ("kind", "stage", "has_region"),
    [
        *(("llama", stage, True) for stage in minitp.STAGES),
        ("gemma3_text", "async", True),
        ("gemma3_text", "megatron", True),
        ("gemma3_text", "megatron", False),
    ],
)
def test_stock_attention_and_its_head_norms(pool, kind, stage, has_region):
    def run(group):
        whole, mask = stock(kind), torch.arange(12).expand(2, 12) >= torch.tensor([[0], [3]])
        model = convert(whole, group, stage, has_region)
        model.gradient_checkpointing_enable()
        return minitp.verify(model, whole, TOKENS, attention_mask=mask.long(), labels=TOKENS)

    assert max(pool(3).run(run)) < 1e-5


@pytest.mark.parametrize("stage", ["naive", "megatron", "async"])
def test_gpt2s_conv1d(pool, stage):
    def run(group):
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        whole = (
            GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=12, n_layer=1, n_head=4, use_cache=False)).double().eval()
        )
        model = copy.deepcopy(whole)
        (block,) = model.transformer.h
        attention, mlp = block.attn, block.mlp
        attention.c_attn = ColumnLinear(attention.c_attn, group, stage, heads=4, parts=[12] * 3)
        attention.c_proj = RowLinear(attention.c_proj, group, stage, heads=4)
        attention.split_size = attention.c_attn.parts[0]
        mlp.c_fc, mlp.c_proj = ColumnLinear(mlp.c_fc, group, stage), RowLinear(mlp.c_proj, group, stage)
        unchecked = copy.deepcopy(model)
        split_sequence(block)
        if stage != "naive":
            with pytest.raises(ValueError, match=r"cannot run unsharded.*split_size.*check=False"):
                model(TOKENS)
        split_sequence(*(model := unchecked).transformer.h, check=False)
        assert_close(minitp.full_state_dict(model), dict(whole.state_dict()))
        error = minitp.verify(model, whole, TOKENS)
        model.train()(TOKENS, labels=TOKENS).loss.backward()  # with all of its dropouts
        return error, model.transformer.h[0].ln_1.weight.grad

    (error, ours), _, (_, theirs) = pool(3).run(run)
    assert error < 1e-10
    assert_close(ours, theirs)


def test_shards_are_not_handed_out_as_if_they_were_whole(pool, tmp_path):
    def run(group):
        whole = stock()
        model = convert(whole, group, "async")
        for name in ("output_hidden_states", "output_attentions"):
            with pytest.raises(ValueError, match=f"{name}=True would give only this rank's"):
                model(TOKENS, **{name: True})
        states = (
            each(TOKENS, output_hidden_states=True).hidden_states for each in (convert(whole, group, "megatron"), whole)
        )
        assert_close(*states, rtol=1e-5, atol=1e-5)
        with pytest.raises(ValueError, match="save_pretrained need a whole tensor"):
            model.save_pretrained(tmp_path / "refused")
        state = minitp.full_state_dict(model)
        if group.rank == 0:
            model.save_pretrained(tmp_path / "saved", state_dict=state)
            assert_close(type(whole).from_pretrained(tmp_path / "saved").state_dict(), whole.state_dict())

    pool(3).run(run)
    assert not list(tmp_path.glob("refused/*.safetensors"))


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    targets = [f"{name}_proj" for name in ("q", "v", "o", "up", "down")]
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=6, **{"target_modules": targets} | options))
    for name, parameter in sorted(model.named_parameters()):
        if "lora_B" in name:
            parameter.data.normal_(0, 0.2)
    return model


@pytest.mark.parametrize("stage", ["naive", "megatron", "async"])
@pytest.mark.parametrize("order", ["split first", "LoRA first", "load_model"])
def test_lora_has_the_unsplit_gradients_and_saves_and_merges_as_unsplit(pool, checkpoint, tmp_path, stage, order):
    def run(group, folder):
        from safetensors.torch import load_file

        if order == "load_model":
            alone = minitp.Group(None, group.device, 60)
            model, whole = (with_lora(minitp.load_model(folder, on, stage)) for on in (group, alone))
        else:
            whole = with_lora(stock())
            model = convert(whole, group, stage) if order == "LoRA first" else with_lora(convert(stock(), group, stage))
        model = copy.deepcopy(model)
        minitp.verify(model, whole, TOKENS)
        if group.rank == 0:
            for name, each in (("split", model), ("whole", whole)):
                each.save_pretrained(tmp_path / name)
            assert_close(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("split", "whole")))
        with model.disable_adapter(), whole.disable_adapter():
            minitp.verify(model.requires_grad_(), whole.requires_grad_(), TOKENS)
        minitp.verify(model.merge_and_unload(), whole.merge_and_unload(), TOKENS)

    pool(3).run(run, checkpoint("awkward"))


def test_lora_on_load_models_llama_is_pefts_own_and_trains_with_dropout(pool, checkpoint):
    def run(group, folder, stage):
        from tests.model.common import their_model

        model, theirs = (
            with_lora(each, lora_dropout=0.3, target_modules="all-linear")
            for each in (minitp.load_model(folder, group, stage), their_model(folder))
        )
        assert_close(model.eval()(TOKENS), theirs.eval()(TOKENS).logits, rtol=1e-4, atol=1e-4)
        assert minitp.generate(model, TOKENS, 2).shape == (2, 14)
        with pytest.raises(ValueError, match="use plain LoRA"):
            with_lora(minitp.load_model(folder, group, stage), use_dora=True)
        model.train().loss(TOKENS, TOKENS).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}

    for stage in ("megatron", "async"):
        first, *others = pool(3).run(run, checkpoint("awkward"), stage)
        assert_close(others, [first] * 2)


def test_a_head_that_peft_trains_is_saved_whole_or_refused(pool, checkpoint, tmp_path):
    def run(group, folder):
        from safetensors.torch import load_file

        model = with_lora(minitp.load_model(folder, group), modules_to_save=["lm_head"])
        with pytest.raises(ValueError, match="modules_to_save"):
            model.save_pretrained(tmp_path / "refused")
        model.save_pretrained(tmp_path / str(group.rank), state_dict=minitp.full_state_dict(model))
        saved = load_file(tmp_path / str(group.rank) / "adapter_model.safetensors")
        assert_close(
            saved["base_model.model.lm_head.weight"], load_file(folder / "model.safetensors")["lm_head.weight"]
        )

    pool(3).run(run, checkpoint("awkward"))


def test_exported_names_are_the_state_dicts_whatever_wraps_a_block(pool):
    def run(group):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        model = convert(whole := stock(), group, "async")
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        for each in (model, whole):
            each(TOKENS, labels=TOKENS).loss.backward()
        assert_close(minitp.full_state_dict(model), dict(whole.state_dict()))
        gradients = {name: parameter.grad for name, parameter in whole.named_parameters()}
        assert_close(minitp.full_gradients(model), gradients, rtol=1e-4, atol=1e-6)

    pool(3).run(run)
