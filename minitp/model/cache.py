"""The KV cache: what attention keeps of the text so far, so that later tokens need not run all of it again."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ..ranks import turns
from ..ranks.eager import eager

Layers = dict[int, tuple[Tensor, Tensor]]  # by the block's place in the model, since one may be there twice


@dataclass
class KVCache:
    """Each layer's keys and values, [batch, kv_heads/tp, seq, head_dim]. It is split as the heads are, for free."""

    earlier: Layers
    kept: Layers | None  # where the new ones go, with the earlier ones
    length: int = 0  # the real tokens so far. Anything stored beyond them came from padding.
    padding: Tensor | None = None  # [batch]: how many tokens at the start of each row are not its text
    masks: dict[object, Tensor] | None = None  # attention keeps its mask for backward, so the layers share them
    needs_gradients: bool = False
    layer: int = 0

    @staticmethod
    def for_generation(padding: Tensor | None) -> "KVCache":
        layers: Layers = {}
        return KVCache(layers, layers, padding=padding)

    @staticmethod
    def chain(lengths: list[int]) -> list["KVCache"]:
        """For microbatches. Each hands so many tokens' keys and values on to the next."""
        masks: dict[object, Tensor] = {}
        caches = [KVCache({}, None, start, masks=masks) for start in accumulate(lengths[:-1], initial=0)]
        for cache, following in pairwise(caches):
            if following.length:
                cache.kept, cache.needs_gradients = following.earlier, torch.is_grad_enabled()
        return caches

    @property
    def is_for_generation(self) -> bool:
        return self.earlier is self.kept

    def at(self, layer: int) -> "KVCache":
        return replace(self, layer=layer)

    @eager
    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens' keys and values to this layer's, and return them all."""
        if self.needs_gradients and not torch.is_grad_enabled():
            raise ValueError(
                "these microbatches are ranges of tokens, and no gradient can pass between them under no_grad or a "
                "reentrant checkpoint. Pass use_reentrant=False, or as many sequences as microbatches."
            )
        if self.length:  # inside a checkpoint of the user's, they are needed again
            earlier = self.earlier.pop(self.layer) if turns.owner() else self.earlier[self.layer]
            k, v = (torch.cat([old[:, :, : self.length], new], dim=2) for old, new in zip(earlier, (k, v), strict=True))
        if self.kept is not None:
            self.kept[self.layer] = k, v
        return k, v
