"""The KV cache: what attention keeps of the text so far, so that a new token need not run all of it again."""

import torch
from torch import Tensor, nn


class KVCache:
    """Each layer's keys and values, [batch, kv_heads/tp, seq, head_dim]. It is split as the heads are, for free."""

    def __init__(self) -> None:
        self.length = 0  # the real tokens so far. Anything stored beyond them came from padding.
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens' keys and values to this layer's, and return them all."""
        if self.length:
            old_k, old_v = (old[:, :, : self.length] for old in self._layers[layer])
            k, v = torch.cat([old_k, k], dim=2), torch.cat([old_v, v], dim=2)
        self._layers[layer] = k, v
        return k, v
