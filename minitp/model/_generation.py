"""Continue a text, one token at a time."""

import math

import torch
from torch import Tensor

from ._layers import at_least_float32
from ._llama import Llama


@torch.no_grad()
def generate(model: Llama, tokens: Tensor, max_new_tokens: int, temperature: float = 0.0) -> Tensor:
    """[batch, seq] -> the same followed by up to `max_new_tokens` more, identical on every rank.

    Temperature 0 takes the likeliest token; otherwise rank 0's random generator draws. A row that has ended repeats
    its end-of-text token, and generation stops when all have ended. Each step runs the whole text again.
    """
    if not isinstance(model, Llama):
        raise TypeError(f"expected a model from minitp.load_model, not a {type(model).__name__}.")
    if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be a whole number from 0 up, not {max_new_tokens!r}.")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0 or more, not {temperature!r}.")
    tokens, group = model._checked(tokens, "tokens"), model._stage.group
    stop_tokens = tokens.new_tensor(model._config.stop_tokens)
    ended = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
    for _ in range(max_new_tokens):
        logits = at_least_float32(model._whole(model._logits(tokens)[-1]))  # [batch, vocab]
        if temperature == 0:
            chosen = logits.argmax(-1)
        else:
            chances = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
            chosen = torch.multinomial(chances, 1).squeeze(-1)
        chosen = torch.where(ended, tokens[:, -1], group.broadcast(chosen))  # one choice, or the ranks' texts part
        tokens = torch.cat([tokens, chosen[:, None]], dim=1)
        ended |= torch.isin(chosen, stop_tokens)
        if ended.all():
            break
    return tokens
