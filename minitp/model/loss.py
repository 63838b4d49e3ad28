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
    losses = token_losses(GatherFeatures.apply(loss_terms(logits, labels, words), group), labels)
    return losses.sum() / (labels != IGNORED).sum()


def loss_terms(logits: Tensor, labels: Tensor, words: range) -> Tensor:
    """[2, ..., 1]: for each token, this rank's logsumexp, and the label's logit if this rank has it."""
    logits = at_least_float32(logits)
    rows, mine = local_rows(labels, words)
    choices = logits if words else F.pad(logits, (0, 1))  # a rank may hold no words at all
    label_logit = choices.gather(-1, rows[..., None]).masked_fill(~mine[..., None], 0)
    return torch.stack([logits.logsumexp(-1, keepdim=True), label_logit])


def token_losses(terms: Tensor, labels: Tensor) -> Tensor:
    """From every rank's `loss_terms`, [2, ..., tp]. An ignored token's loss is 0."""
    normalisers, label_logits = terms
    losses = normalisers.logsumexp(-1) - label_logits.sum(-1)
    return losses.masked_fill(labels == IGNORED, 0)  # to pick the others out, the host would need their count
