"""Compare a split run with an unsplit one, and say where and why they part. Every rank comes to the same verdict."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..model.layers import SplitLayer
from ..ranks import Group
from ..shards import Shard
from ..shards.tensor import is_dtensor, piece, whole

_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3}  # transformers' norms are in float32 whatever the dtype
_HALF_TOLERANCE = 0.05


@dataclass
class Run:
    outputs: list[Tensor]
    modules: dict[str, tuple[nn.Module, Tensor]]  # each one's first output, in the order in which they end
    gradients: dict[str, Tensor | None]
    buffers: dict[str, Tensor] = field(default_factory=dict)


def floats_in(result: object) -> list[Tensor]:
    leaves = (x for x in torch_internals.tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point())
    return [leaf.full_tensor() if is_dtensor(leaf) else leaf for leaf in leaves]  # type: ignore[attr-defined]


def upstream_gradients(outputs: list[Tensor]) -> list[Tensor]:
    """Random ones, because a gradient of ones lets many faults pass."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in outputs]


def tolerance_for(dtypes: list[torch.dtype], group: Group) -> float:
    dtype = torch.get_autocast_dtype(group.device.type) if torch.is_autocast_enabled(group.device.type) else None
    return max(_TOLERANCES.get(dtype or each, _HALF_TOLERANCE) for each in dtypes)


class Comparison:
    def __init__(self, group: Group, tolerance: float) -> None:
        self.group, self.tolerance, self.largest = group, tolerance, 0.0

    def difference(self, ours: Run, theirs: Run) -> str | None:
        """The first one, and its likely cause."""
        if len(ours.outputs) != len(theirs.outputs):
            return f"the two give {len(ours.outputs)} and {len(theirs.outputs)} floating-point tensors."
        for pair in zip(ours.outputs, theirs.outputs, strict=True):
            if problem := self.problem(*pair):
                if not pair[1].dim() and pair[1] is not theirs.outputs[0]:
                    return f"a scalar that it gives or keeps {problem}. It is likely a loss of only this rank's tokens."
                return f"the output {problem}. {self._first_wrong_module(ours, theirs)}"
        for name, buffer in theirs.buffers.items():
            kept = ours.buffers.get(name, buffer)
            are_alike = all(self.group.control.agree(f"the buffer {name}", int(kept.shape == buffer.shape)))
            if are_alike and (problem := self.problem(kept, buffer)):
                return f"the buffer {name} {problem}. It is likely updated from only this rank's tokens or heads."

        # A gradient that is zero in theory, such as that of the keys' bias, is only rounding in practice.
        norms = [float(piece(grad).to_dense().norm()) for grad in theirs.gradients.values() if grad is not None]
        floor = max(1e-3, self.tolerance) * max(norms, default=0.0)
        for name, expected in reversed(theirs.gradients.items()):  # roughly the order of backward
            found = ours.gradients[name]
            if any(self.group.control.agree(f"the gradient of {name}", int((found is None) != (expected is None)))):
                return f"{name} gets a gradient in only one of the two. It is frozen there, or passed by."
            if found is not None and expected is not None and (problem := self.problem(found, expected, floor)):
                return f"the gradient of {name} {problem}. {self._gradient_cause(whole(found), whole(expected))}"
        return None

    def problem(self, found: Tensor, expected: Tensor, floor: float = 0.0) -> str | None:
        errors = self._errors(found, expected, floor)
        self.largest, worst = max(self.largest, *errors), max(errors)
        if found.shape != expected.shape:
            return f"has the shape {list(found.shape)}, and should have {list(expected.shape)}"
        return f"is off by {worst:.2g} of its size on rank {errors.index(worst)}" if worst > self.tolerance else None

    def _errors(self, found: Tensor, expected: Tensor, floor: float = 0.0) -> list[float]:
        """On each rank."""
        error = math.inf
        if found.shape == expected.shape:
            are_alike = isinstance(found, Shard) and getattr(expected, "sharding", None) == found.sharding
            a, b = (whole(x.local if are_alike else x).detach().to_dense().cpu().double() for x in (found, expected))  # type: ignore[attr-defined]
            apart = (a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0).norm().nan_to_num(math.inf, math.inf)
            error = float(apart) / max(float(b.nan_to_num(0, 0, 0).norm()), floor, 1e-30)
        return [*map(float, self.group.control.share("a comparison with the unsplit model", str(error)))]

    def _first_wrong_module(self, ours: Run, theirs: Run) -> str:
        """An output that is a shard is gathered. Its features may be in another order, so both sides are sorted."""
        for name in (name for name in ours.modules if name in theirs.modules):
            (module, found), (_, expected) = ours.modules[name], theirs.modules[name]
            everything = torch.cat(self.group.all_gather_uneven(found.flatten().to(self.group.device), 0))
            is_shard = len(everything) == expected.numel()
            if not is_shard and len(everything) != self.group.size * expected.numel():
                continue  # padded, or with heads that ranks share
            if is_shard or found.shape != expected.shape:
                found, expected = (everything if is_shard else found.flatten()).sort()[0], expected.flatten().sort()[0]
            if max(self._errors(found, expected)) > self.tolerance:
                return f"The first module that differs is {name or 'the model itself'}. {_module_cause(module)}"
        return "Its values are right, but in another order: the code likely goes by a token's or a head's position."

    def _gradient_cause(self, found: Tensor, expected: Tensor) -> str:
        if max(self._errors(self.group.all_reduce(found.to(self.group.device)), expected)) <= self.tolerance:
            return (
                "The ranks' gradients add up to the right one. So it sees only this rank's tokens or heads, and is "
                "never summed. Put a parameter's module in minitp.split_sequence. Pass an argument through "
                "minitp.stages.collectives.SumGradients.apply(tensor, group)."
            )
        if max(self._errors(found / self.group.size, expected)) <= self.tolerance:
            return f"It is {self.group.size} times too large: it was complete already, and has been summed again."
        return (
            "The outputs agree, which zeros in a weight could explain. Then a fused layer lacks `parts`, or one with "
            "heads lacks `heads`. Otherwise a gradient is summed too often or too seldom after this one."
        )


def _module_cause(module: nn.Module) -> str:
    if isinstance(module, SplitLayer):
        return (
            "Its weights are right, so its input is likely cut wrongly: the column layers before it need `heads`, or "
            "`parts` if they are fused. Or the code between them takes this rank's heads for all heads."
        )
    return (
        "It likely combines tokens or features, of which it sees only this rank's. For tokens, use stage='megatron'. "
        "For the features of a fused layer, give that its `parts`."
    )
