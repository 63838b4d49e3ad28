"""The one way in which minitp adds partial results that come from different ranks."""

import torch
from torch import Tensor


def sum_partials(parts: Tensor | list[Tensor], out: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """out = scale * (parts[0] + parts[1] + ...), added in that order, in at least float32, and rounded once."""
    first, *others = parts.unbind() if isinstance(parts, Tensor) else parts
    if out is None:
        out = torch.empty_like(first)
    if is_half(out):
        total = first.float()
        for part in others:
            total += part
        return out.copy_(total.mul_(scale))
    torch.add(first, others[0], out=out) if others else out.copy_(first)
    for part in others[1:]:
        out.add_(part)
    return out if scale == 1.0 else out.mul_(scale)


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)
