from functools import partial

import torch
from torch import Tensor

from ...ranks import Group
from ..grader import recorded
from ..grader.differences import close
from ..grader.exercise import Check, Exercise, Mistake, alone
from ..grader.layer import OUTPUT, Layer, share
from ..grader.recorded import given
from ..grader.trial import Trial
from .lesson_06 import gather_matmul_mistakes
from .lesson_09 import CHUNKS, CUTS, FLOPS, ROWS, K, N, cuts_as_asked, no_races


def _clip(t: Trial) -> None:
    for copies, limit in ((2, 0.5), (1, 1000.0), (0, 2.0)):
        shards = [t.values(t.size, 3, 4), t.values(t.size, 7)]
        before = [*(shard[t.rank] for shard in shards), *(t.values(5) for _ in range(copies))]
        by_rank = torch.stack([shard.flatten(1).square().sum(1) for shard in shards]).sum(0)
        copied = sum(grad.square().sum().item() for grad in before[2:])
        norm, grads = (by_rank.sum().item() + copied) ** 0.5, [grad.clone() for grad in before]
        with t.group.count() as traffic:
            found = t["clip_"](t.group, grads[:2], grads[2:], limit)
        squares = {
            "which is the norm of this rank's own gradients. How long is the whole vector?": by_rank[t.rank] + copied,
            "which counts the whole gradients once for every rank.": by_rank.sum() + t.size * copied,
            "which leaves out the whole gradients.": by_rank.sum(),
            "which adds up the ranks' norms. Do lengths add, or their squares?": by_rank.sqrt().sum() ** 2 + copied,
            "which is the square of the norm.": norm**4,
            "which is the norm after clipping.": limit**2,
        }
        t.number(f"rank {t.rank}'s norm", found, norm, {text: float(each) ** 0.5 for text, each in squares.items()})
        for place, (grad, old) in enumerate(zip(grads, before, strict=True)):
            if not close(grad, old * min(1.0, limit / norm), tolerance=1e-5):  # torch adds an epsilon to the norm
                kind = "split" if place < 2 else "whole"
                known = {
                    "is unchanged. Is it scaled, and in place?": old,
                    "has grown, though the norm was below `max_norm`.": old * limit / norm,
                }
                t.same(f"{kind} gradient", grad, old * min(1.0, limit / norm), known)
        t.limit("it", traffic, 2 * (t.size - 1) * 8 // t.size, {"all_reduce": 1}, "What can be added up first?")


def _program(t: Trial, rows: int = ROWS, chunks: int = CHUNKS, backward: bool = True) -> recorded.Program:
    def program(group: Group) -> object:
        leaves = [tensor.requires_grad_() for tensor in (given(rows, K), given(K, N), given(N))]
        y = t["GatherMatmul"].apply(*leaves, group, chunks)
        if not (backward and isinstance(y, Tensor)):
            return y
        return y, torch.autograd.grad(y, leaves, given(*y.shape), allow_unused=True)

    return program


def _capstone_races(t: Trial) -> None:
    no_races(partial(_program, t))


def _capstone(t: Trial) -> None:
    for rows, chunks in CUTS:
        x, weight, bias = t.values(rows * t.size, K), t.values(K, N * t.size), t.values(N * t.size)
        cuts = {"shard": share(t, 0), "weight": share(t, 1), "bias": share(t, 0), OUTPUT: share(t, 1)}
        layer = Layer(t, lambda x, w, b: x @ w + b, {"shard": x, "weight": weight, "bias": bias}, cuts)
        own_rows = share(t, 0)(layer.mine(OUTPUT, layer.upstream))
        known = {
            **gather_matmul_mistakes(t, layer, x, weight),
            OUTPUT: {"lacks the bias.": layer.mine(OUTPUT, x @ weight)},
            "bias": {"comes from this rank's own tokens only. To which rows was it added?": own_rows.sum(0)},
        }
        layer.check(lambda *tensors: t["GatherMatmul"].apply(*tensors, t.group, chunks), known)  # noqa: B023
        layer.keeps_only("shard", "weight", "bias")
        one = (t.size - 1) * x.nbytes // t.size
        t.limit("forward", layer.forward, one)
        t.limit("backward", layer.backward, 2 * one)


def _capstone_overlap(t: Trial) -> None:
    for step in recorded.steps_of(_program(t), 3):
        if step.kind in ("collective", "shift"):
            raise Mistake(f"The numbers are right, but it calls the group's {step.name}. Use schedules of your own.")
    cuts_as_asked(_program(t), transfers=3)
    nbytes = 2 * 8 * ROWS * K
    advice = "That is in forward. What can be multiplied before the last piece has landed?"
    recorded.hides(_program(t, backward=False), 3, 3 * FLOPS, nbytes, least=0.8, advice=advice)
    advice = "Forward is fine. Which of backward's two transfers has no matmul beside it?"
    recorded.hides(_program(t), 3, 9 * FLOPS, 3 * nbytes, least=0.8, advice=advice)


EXERCISES = (
    Exercise(
        "12a_clip_gradients.py",
        3,
        (Check(_clip),),
        (
            "The square of the norm is a sum of squares, and sums can be split.",
            "Only the split gradients' part has to be added over the ranks.",
        ),
    ),
    Exercise(
        "12b_capstone.py",
        10,
        (alone(_capstone_races), Check(_capstone), alone(_capstone_overlap)),
        (
            "Get forward right first: it is lesson 9's gather. The input's gradient is lesson 9's scatter.",
            "The weight's gradient is a sum over pieces, of piece.T @ that piece's rows of the gradient.",
            "Those products all add into one tensor. What follows for the streams that they may run on?",
        ),
    ),
)
