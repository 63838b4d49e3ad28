"""Continue a text, one token at a time."""

import math

import torch
from torch import Tensor

from .cache import KVCache
from .llama import Llama


@torch.no_grad()
def generate(model: Llama, tokens: Tensor, max_new_tokens: int, temperature: float = 0.0) -> Tensor:
    """[batch, seq] -> the same followed by up to `max_new_tokens` more, identical on every rank.

    Temperature 0 takes the likeliest token; otherwise rank 0's random generator draws. A row that has ended repeats
    its end-of-text token, and generation stops when all have ended. The prompt runs once, into a KV cache.
    """
    if not isinstance(model, Llama):
        raise TypeError(f"expected a model from minitp.load_model, not a {type(model).__name__}.")
    if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be a whole number from 0 up, not {max_new_tokens!r}.")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0 or more, not {temperature!r}.")
    tokens, group = model._checked(tokens, "tokens"), model.stage.group
    stop_tokens = tokens.new_tensor(model.config.stop_tokens)
    ended = tokens.new_zeros(len(tokens))
    cache = KVCache()
    for _ in range(max_new_tokens):
        logits = model._whole(model._logits(tokens[:, cache.length :], cache)[-1]).double()  # [batch, vocab]
        if not logits.amax(-1).isfinite().all():  # argmax would take a NaN for the likeliest token
            raise ValueError(
                f"the logits after {tokens.shape[1]} tokens are not finite: "
                f"the model's weights hold a NaN, or overflow in {model.lm_head.weight.dtype}."
            )
        if temperature == 0:
            chosen = logits.argmax(-1)
        else:
            chances = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
            chosen = torch.multinomial(chances, 1).squeeze(-1)
        chosen = torch.where(ended.bool(), tokens[:, -1], chosen)
        # Rank 0 decides, or the ranks' texts would part, and one might stop while another waits for it.
        chosen, ended = group.broadcast(torch.stack([chosen, torch.isin(chosen, stop_tokens).long()]))
        tokens = torch.cat([tokens, chosen[:, None]], dim=1)
        if ended.all():
            break
    return tokens
