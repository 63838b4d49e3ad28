from unittest import mock

import torch

import minitp
from minitp.model import builtin

SMALL = {"hidden_size": 32, "intermediate_size": 24}  # its 8 heads share 4 KV heads, unevenly on 3 ranks


def small_builtin(group, layers, stage="async", **options):
    with mock.patch.dict(builtin.CONFIG, SMALL, num_hidden_layers=layers):
        model = minitp.load_model("builtin", group, stage, **options)
    assert len(model.model.layers) == layers
    return model


def their_model(folder, dtype=torch.float64):
    from transformers import AutoModelForCausalLM  # here, so that the ranks need not import it

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def batch(vocab, rows=2, seq=7, seed=0):
    """Tokens, and labels of which some are ignored."""
    tokens, labels = torch.randint(vocab, (2, rows, seq), generator=torch.Generator().manual_seed(seed))
    labels[0, 1::3] = -100
    return tokens, labels
