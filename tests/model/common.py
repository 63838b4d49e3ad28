import torch


def their_model(folder, dtype=torch.float64):
    from transformers import AutoModelForCausalLM  # here, so that the ranks need not import it

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def batch(vocab, rows=2, seq=7, seed=0):
    """Tokens, and labels of which some are ignored."""
    tokens, labels = torch.randint(vocab, (2, rows, seq), generator=torch.Generator().manual_seed(seed))
    labels[0, 1::3] = -100
    return tokens, labels
