"""The KV cache: what attention keeps of the text so far, so that a new token need not run all of it again."""

from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor, nn

Layers = dict[nn.Module, tuple[Tensor, Tensor]]


class KVCache:
    """Each layer's keys and values, [batch, kv_heads/tp, seq, head_dim]. It is split as the heads are, for free."""

    def __init__(self, padding: Tensor | None = None) -> None:
        self.padding = padding  # [batch]: how many tokens at the start of each row are not its text
        self.length = 0  # the real tokens so far. Anything stored beyond them came from padding.
        self._layers: Layers = {}
        self.masks = None  # no two calls have the same lengths

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens' keys and values to this layer's, and return them all."""
        if self.length:
            old_k, old_v = (old[:, :, : self.length] for old in self._layers[layer])
            k, v = torch.cat([old_k, k], dim=2), torch.cat([old_v, v], dim=2)
        self._layers[layer] = k, v
        return k, v


@dataclass
class EarlierTokens:
    """A microbatch's cache. It takes the keys and values of the one before it, and hands them on with its own."""

    received: Layers
    handed_on: Layers | None
    masks: dict[object, Tensor]  # attention keeps its mask for backward, so the layers share them
    padding = None

    @staticmethod
    def chain(count: int, is_linked: bool, masks: dict[object, Tensor]) -> list["EarlierTokens"]:
        inboxes: list[Layers] = [{} for _ in range(count)]
        return [
            EarlierTokens(ours, theirs if is_linked else None, masks)
            for ours, theirs in zip_longest(inboxes, inboxes[1:])
        ]

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self.received:
            old_k, old_v = self.received.pop(layer)
            k, v = torch.cat([old_k, k], dim=2), torch.cat([old_v, v], dim=2)
        if self.handed_on is not None:
            self.handed_on[layer] = k, v
        return k, v
