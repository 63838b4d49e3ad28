"""Cross-entropy over a vocabulary that is split between ranks. Two numbers per token travel, and no logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ranks import turns
from ..ranks.eager import eager
from ..stages import Stage
from ..stages.collectives import GatherFeatures
from ..stages.microbatches import scheduler_of
from .layers import at_least_float32, local_rows

IGNORED = -100


def summed_loss(logits: Tensor, labels: Tensor, words: range, stage: Stage) -> Tensor:
    """The sum of logsumexp(all logits) - the label's logit. `logits` is [..., vocab/tp], for this rank's `words`."""
    if not stage.splits_features:  # then it has all words
        return F.cross_entropy(at_least_float32(logits).flatten(0, -2), labels.flatten(), reduction="sum")
    return token_losses(_gather(loss_terms(logits, labels, words), stage), labels).sum()


@eager
def _gather(ours: Tensor, stage: Stage) -> Tensor:
    if (scheduler := scheduler_of(stage)) is None:
        return GatherFeatures.apply(ours, stage.group_for_collectives)
    arrival = scheduler.stage.start_gather(ours[None])
    turns.pause()
    terms = [*arrival()]
    terms[stage.group.rank] = ours  # all ranks go on alike, so each needs the gradient of its own terms only
    return torch.cat(terms, -1)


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
