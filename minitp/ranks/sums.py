"""The one way in which minitp adds partial results that come from different ranks."""

import torch
from torch import Tensor


def sum_partials(parts: Tensor | list[Tensor], out: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """out = scale * (parts[0] + parts[1] + ...), added in that order, in at least float32, and rounded once."""
    if out is None:
        out = torch.empty_like(parts[0])
    if is_half(out):
        total = parts[0].float()
        for rank in range(1, len(parts)):
            total += parts[rank]
        return out.copy_(total.mul_(scale))
    if len(parts) == 1:
        out.copy_(parts[0])
    else:
        torch.add(parts[0], parts[1], out=out)
    for rank in range(2, len(parts)):
        out.add_(parts[rank])
    return out if scale == 1.0 else out.mul_(scale)


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)
