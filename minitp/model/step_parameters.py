"""The parameters as one step's microbatches use them, so that backward finishes each gradient once, and late.

The matrices' gradients are queued. The gradients that ranks have to add up (norms, biases, shared KV heads) travel in
buckets, as in DistributedDataParallel. Each parameter then gets its whole gradient through autograd, as it always does,
so accumulation and hooks see no difference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ranks.sums import sum_partials
from ..stages.autograd import first_order
from ..stages.fused import Arrival
from ..stages.microbatches import Scheduler
from .layers import ColumnLinear, RowLinear, SplitLayer, shared_rows

BUCKET_BYTES = 2**20  # a bucket ends with the block that fills it
Key = tuple[SplitLayer, str]


class StepParameters:
    """`blocks` lists the modules of each block, in the order in which forward reaches them."""

    def __init__(self, blocks: Sequence[Sequence[nn.Module]], scheduler: Scheduler) -> None:
        self._scheduler, self._reached = scheduler, -1
        self._keys = [[key for module in modules for key in _keys_of(module)] for modules in blocks]
        self._tensors: dict[Key, Tensor] = {key: getattr(*key) for keys in self._keys for key in keys}
        self._buckets: dict[int, Bucket] = {}  # by the first block in each
        bucket = Bucket(scheduler)
        for block, keys in enumerate(self._keys if torch.is_grad_enabled() else []):
            if not block or bucket.nbytes >= BUCKET_BYTES:
                bucket = self._buckets[block] = Bucket(scheduler)
            bucket.keys += [key for key in keys if key[0].is_partial(key[1]) and self._tensors[key].requires_grad]
        for bucket in self._buckets.values():
            self._pass_through(_WaitForSums, bucket)

    def __getitem__(self, key: Key) -> Tensor:
        return self._tensors[key]

    def reach(self, block: int) -> None:
        """The first microbatch has got here. When backward has come back to this call, the block's work is due."""
        if block <= self._reached:
            return
        self._reached = block
        matrices = [
            key for key in self._keys[block] if isinstance(key[0], ColumnLinear | RowLinear) and key[1] == "weight"
        ]
        # Backward goes upwards: it finishes the shared KV heads, starts the bucket, and does the rest meanwhile.
        self._defer([key for key in matrices if not key[0].is_partial("weight")])
        if block in self._buckets:
            self._pass_through(_StartSums, self._buckets[block])
        self._defer([key for key in matrices if key[0].is_partial("weight")])

    def _defer(self, keys: list[Key]) -> None:
        self._tensors |= {key: self._scheduler.defer(self._tensors[key]) for key in keys}

    def _pass_through(self, function: type[torch.autograd.Function], bucket: "Bucket") -> None:
        if bucket.keys:
            tensors = function.apply(bucket, *(self._tensors[key] for key in bucket.keys))
            self._tensors.update(zip(bucket.keys, tensors, strict=True))


def _keys_of(module: nn.Module) -> list[Key]:
    layers = [layer for layer in module.modules() if isinstance(layer, SplitLayer)]
    return [(layer, name) for layer in layers for name, _ in layer.named_parameters()]


class Bucket:
    """Partial gradients that are added up in one all-reduce. It is a one-shot one: gather them all, and add."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.keys: list[Key] = []
        self._in_flight: list[tuple[Arrival, list[tuple[Tensor, Callable[[Tensor], Tensor]]]]] = []

    @property
    def nbytes(self) -> int:
        """The same on every rank."""
        total = 0
        for layer, name in self.keys:
            tensor = getattr(layer, name)
            rows = len(layer.splits[name][1].shared) if name in layer.splits else len(tensor)
            total += rows * tensor.shape[1:].numel() * tensor.itemsize
        return total

    def start(self, grads: Sequence[Tensor]) -> None:
        stage = self._scheduler.stage
        self._scheduler.enter_backward("gradient buckets")
        parts = [
            shared_rows(grad, layer.splits[name][1], stage.group.rank) if name in layer.splits else (grad, torch.clone)
            for (layer, name), grad in zip(self.keys, grads, strict=True)
        ]
        self._in_flight = [(stage.start_gather(torch.cat([partial.flatten() for partial, _ in parts])[None]), parts)]
        self._scheduler.enter_backward(None)

    def wait(self) -> list[Tensor]:
        arrival, parts = self._in_flight.pop()
        sums = sum_partials(arrival()).split([partial.numel() for partial, _ in parts])
        return [put_back(total.view_as(partial)) for total, (partial, put_back) in zip(sums, parts, strict=True)]


class _StartSums(torch.autograd.Function):
    """Forward: nothing. Backward: start the bucket's all-reduce."""

    @staticmethod
    def forward(ctx: Any, bucket: Bucket, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.bucket = bucket
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.bucket.start(grads)
        return None, *grads


class _WaitForSums(_StartSums):
    """Forward: nothing, before anything else. Backward: so after everything else, wait for the all-reduce."""

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.bucket.wait()
