"""Cross-entropy over a vocabulary that is split between ranks. Two numbers per token travel, and no logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ranks import Group
from ..stages.collectives import GatherFeatures
from .layers import at_least_float32, local_rows

IGNORED = -100


def vocab_parallel_loss(logits: Tensor, labels: Tensor, words: range, group: Group) -> Tensor:
    """The mean of logsumexp(all logits) - the label's logit. `logits` is [..., vocab/tp], for this rank's `words`."""
    logits = at_least_float32(logits)
    rows, mine = local_rows(labels, words)
    choices = logits if words else F.pad(logits, (0, 1))  # a rank may hold no words at all
    label_logit = choices.gather(-1, rows[..., None]).masked_fill(~mine[..., None], 0)  # partial: one rank has it
    local = torch.stack([logits.logsumexp(-1, keepdim=True), label_logit])  # [2, ..., 1]
    normalisers, label_logits = GatherFeatures.apply(local, group)  # each [..., tp]
    losses = normalisers.logsumexp(-1) - label_logits.sum(-1)
    counted = labels != IGNORED
    return losses.masked_fill(~counted, 0).sum() / counted.sum()  # to pick them out, the host would need their count
