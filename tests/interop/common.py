import copy

import torch
from torch import nn

import minitp
from minitp import ColumnLinear, RowLinear, split_sequence

TOKENS = torch.randint(32, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}


def stock(kind="llama", **sizes):
    """One of transformers' models, with every parameter random."""
    from transformers import AutoConfig, AutoModelForCausalLM

    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(kind, **SIZES | heads | {"use_cache": False, "pad_token_id": None} | sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).double()
    for parameter in model.parameters():
        parameter.data.normal_(1.0 if parameter.dim() == 1 else 0.0, 0.25)
    return model


def convert(whole, group, stage, has_region=True):
    """A split copy of a model that is shaped like transformers' Llama, with or without PEFT around it."""
    model = copy.deepcopy(whole)
    decoder = (model.get_base_model() if hasattr(model, "get_base_model") else model).model
    for block in decoder.layers:
        for parent, heads, columns, row in ((block.self_attn, 4, "q k v", "o"), (block.mlp, None, "gate up", "down")):
            for name, kind in (*((name, ColumnLinear) for name in columns.split()), (row, RowLinear)):
                setattr(parent, f"{name}_proj", kind(getattr(parent, f"{name}_proj"), group, stage, heads=heads))
    if has_region:
        split_sequence(*decoder.layers, decoder.norm)
    return model


def mlp(*between, after=(), hidden=7):
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, hidden), *between, nn.Linear(hidden, 6), *after).double()


def split_mlp(whole, group, stage="async", has_region=True):
    model = copy.deepcopy(whole)
    first, second = [place for place, module in enumerate(model) if isinstance(module, nn.Linear)][:2]
    model[first], model[second] = ColumnLinear(model[first], group, stage), RowLinear(model[second], group, stage)
    if has_region:
        minitp.split_sequence(model)
    return model
