"""Checks that the ranks have the same weights and the same batch. Otherwise they would train as no one model."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from ..ranks import Group
from ..ranks.errors import describe

_VOTE_SCALE = 1e9
_ADVICE = "All ranks of a group need the same batch, and the same seed for anything random outside the split layers."


def check_same_values(parameters: Iterable[Tensor], group: Group, call: str) -> None:
    checksum = 0
    for parameter in parameters:
        if not parameter.is_meta:
            raw = parameter.detach().cpu().contiguous().view(-1).view(torch.uint8)
            checksum = zlib.crc32(raw.numpy().data, checksum)
    group.control.agree(
        f"{call}, with checksum {checksum:08x} (all ranks need the same weights: seed them, or load them)"
    )


@torch.no_grad()
def check_replicated(x: Tensor, group: Group, what: str) -> None:
    """Compares a weighted sum of `x`, up to rounding. On GPUs the device does it, so that the host need not wait."""
    if group.size == 1 or not group.transport.has_values or not x.numel():
        return
    with torch.autocast(x.device.type, enabled=False):
        rows = x.flatten(0, -2).float() if x.dim() > 1 else x[None].float()
        left, right = (
            torch.arange(1.0, length + 1, device=x.device, dtype=rows.dtype).pow(1.5).sin() for length in rows.shape
        )
        norm = torch.linalg.vector_norm(rows)
        mine = (left @ (rows @ right) / norm + norm.log()).nan_to_num(0, 0, 0)  # of the order of 1
    tolerance, message = max(1e-4, 4 * torch.finfo(x.dtype).eps), f"{what} differs between the ranks. {_ADVICE}"
    if group.transport.on_gpu:
        return torch._assert_async(((group.all_gather(mine) - mine).abs() <= tolerance).all(), message)
    votes = group.control.agree(f"{what}, {describe(x)}", round(_VOTE_SCALE * mine.item()))
    if max(votes) - min(votes) > _VOTE_SCALE * tolerance:
        raise ValueError(message)
