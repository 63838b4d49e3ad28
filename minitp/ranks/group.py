"""The group: who the ranks are, and the collectives between them, checked, counted and paced."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .control import RollCall
from .devices import give_autograd_a_context
from .eager import eager
from .errors import describe
from .link import Link, check_bandwidth, sleep_until
from .monitor import Ledger, Traffic
from .sums import is_half, sum_partials

__all__ = ["Group"]

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class Group:
    """One rank's view of the ranks that split a model. `minitp.launch` and `minitp.init` make it.

    Every rank must call the same collectives in the same order. They return new tensors, leave their argument
    alone, and are not differentiable; `minitp.stages.collectives` has the differentiable ones.
    """

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device, timeout: float) -> None:
        self.process_group = process_group
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()
        self.device = device
        self._ledger = Ledger(self.rank)
        self._link = Link(None, timeout)
        self._roll_call = RollCall(process_group, self._ledger, timeout)
        self._in_flight: list[list[dist.Work]] = []  # the backend abandons a transfer that nothing refers to
        self._executor: Any = None  # the P2P layer's, made at first use
        self._no_p2p: str | None = None  # why there can be no executor, once that is known
        self._faulty_link: str | None = None  # that reason again, if the GPUs' link lost or spoilt the probe's data
        self._on_gpu = device.type == "cuda"
        # The group that probes the GPUs' link comes before torch.distributed, and has no backend.
        has_backend = self.size > 1 and dist.is_initialized()
        self._has_nccl = self._on_gpu and has_backend and "nccl" in dist.get_backend_config(process_group)
        # NCCL refuses ranks that share a GPU. They use gloo, which can do all of its collectives only in host memory.
        self._via_host = self._on_gpu and self.size > 1 and not self._has_nccl
        if self._on_gpu:
            give_autograd_a_context(device)

    @property
    def link_bandwidth(self) -> float | None:
        """The bytes per second that this rank may receive, or None for no limit."""
        return self._link.bandwidth

    @link_bandwidth.setter
    def link_bandwidth(self, bandwidth: float | None) -> None:
        check_bandwidth(bandwidth, self.device)
        self._link.bandwidth = bandwidth

    @contextmanager
    def count(self) -> Iterator[Traffic]:
        """`with group.count() as traffic:` tallies the collectives in the block, and the bytes this rank receives."""
        self._ledger.counters.append(Traffic())
        try:
            yield self._ledger.counters[-1]
        finally:
            self._ledger.counters.pop()

    @eager
    def all_gather(self, x: Tensor, dim: int = 0) -> Tensor:
        """Every rank's `x`, joined along `dim` in rank order."""
        x = torch.atleast_1d(self._checked(x))
        self._agree(f"all_gather({describe(x)}, dim={_from_front(dim, x)})")
        stacked = self._gather(x)
        return stacked.flatten(0, 1) if dim == 0 else torch.cat(stacked.unbind(), dim)

    @eager
    def reduce_scatter(self, x: Tensor, dim: int = 0) -> Tensor:
        """This rank's slice, along `dim`, of the sum of every rank's `x`."""
        x = self._checked(x)
        self._check_scatterable(x, dim)
        self._agree(f"reduce_scatter({describe(x)}, dim={_from_front(dim, x)})")
        return self._scatter(x.unflatten(dim, (self.size, x.shape[dim] // self.size)).movedim(dim % x.dim(), 0))

    @eager
    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        """The elementwise "sum" or "max" of every rank's `x`. A NaN on any rank gives a NaN."""
        if op not in _REDUCTIONS:
            raise ValueError(f"op must be 'sum' or 'max', not {op!r}.")
        x = self._checked(x)
        self._agree(f"all_reduce({describe(x)}, op={op})")
        return self._reduce(x, op)

    @eager
    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """Rank `source`'s `x`. The others pass a tensor of the same shape and dtype."""
        if source not in range(self.size):
            raise ValueError(f"source must be a rank from 0 to {self.size - 1}, not {source!r}.")
        out = self._outbound(self._checked(x)).clone(memory_format=torch.contiguous_format)
        self._agree(f"broadcast({describe(x)}, source={source})")
        with self._blocking("broadcast", 0 if self.rank == source else x.nbytes):
            if self._has_to_move(x):
                self._ledger.lend(out)
                dist.broadcast(out, group=self.process_group, group_src=source)
        return out.to(self.device)

    @eager
    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._agree("barrier()")
        self._ledger.count("barrier", 0)

    @eager
    def shift(self, x: Tensor, by: int = 1) -> Callable[[], Tensor]:
        """Start sending `x` to rank + `by`, and receiving the `x` of rank - `by`, round the ring.

        Returns a function that waits and gives the received tensor. Call it before you change `x`.
        """
        x = self._outbound(self._checked(x)).contiguous()
        by %= self.size
        self._agree(f"shift({describe(x)}, by={by})")
        if by and self._has_to_move(x):
            received, nbytes = torch.empty_like(x), x.nbytes
            posted = time.monotonic()
            start, due = self._link.book(nbytes, posted)
            send = dist.P2POp(dist.isend, x, group=self.process_group, group_peer=(self.rank + by) % self.size)
            recv = dist.P2POp(dist.irecv, received, group=self.process_group, group_peer=(self.rank - by) % self.size)
            requests = dist.batch_isend_irecv([recv, send])
            self._in_flight = [*filter(None, self._in_flight), requests]
            self._ledger.note("main", "wait", "isend, irecv", posted, time.monotonic())
        else:
            received, nbytes, requests = x.clone(), 0, []
        self._ledger.count("shift", nbytes)

        @eager
        def wait() -> Tensor:
            if requests:
                asked = time.monotonic()
                while requests:
                    requests.pop().wait()
                sleep_until(due)
                done = time.monotonic()
                # The backend does not say when the bytes landed. On a paced link they were due at `due`.
                self._ledger.note("link", "transfer", "shift", start, due if start < due < asked else done, nbytes)
                self._ledger.note("main", "wait", "shift", asked, done)
            return received.to(self.device)

        return wait

    @eager
    def _all_gather_uneven(self, x: Tensor, dim: int) -> list[Tensor]:
        """Every rank's `x`, where the lengths along `dim` may differ. Short ones travel padded."""
        x = self._checked(x)
        dim %= x.dim()
        shape = ", ".join("any" if axis == dim else str(length) for axis, length in enumerate(x.shape))
        lengths = self._agree(f"all_gather({x.dtype}[{shape}], dim={dim})", vote=x.shape[dim])
        if missing := max(lengths) - x.shape[dim]:
            x = F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing))
        return [piece.narrow(dim, 0, length) for piece, length in zip(self._gather(x), lengths, strict=True)]

    def _gather(self, x: Tensor) -> Tensor:
        with self._blocking("all_gather", (self.size - 1) * x.nbytes):
            return self._stack(x)

    def _scatter(self, parts: Tensor) -> Tensor:
        with self._blocking("reduce_scatter", (self.size - 1) * parts.nbytes // self.size):
            if self._has_nccl and self._has_to_move(parts):
                mine = parts.new_empty(parts.shape[1:])
                _reduce_scatter(mine.view(-1), parts.contiguous().view(-1), group=self.process_group)
                return mine
            parts = self._deal(parts)
        return sum_partials(parts)

    def _reduce(self, x: Tensor, op: str) -> Tensor:
        with self._blocking("all_reduce", 2 * (self.size - 1) * x.nbytes // self.size):
            # Both backends can lose a NaN in a maximum, and round a 16-bit sum after every addition. NCCL's sum is
            # kept all the same: it is what users run, and so what async-TP has to be compared with.
            if x.is_floating_point() if op == "max" else is_half(x) and not self._has_nccl:
                padded = F.pad(x.flatten(), (0, -x.numel() % self.size))
                parts = self._deal(padded.view(self.size, len(padded) // self.size))
                mine = sum_partials(parts) if op == "sum" else parts.amax(0)
                return self._stack(mine).flatten()[: x.numel()].view(x.shape)
            total = self._outbound(x).clone(memory_format=torch.contiguous_format)
            if self._has_to_move(x):
                self._ledger.lend(total)
                dist.all_reduce(total, _REDUCTIONS[op], group=self.process_group)
            return total.to(self.device)

    def _stack(self, x: Tensor) -> Tensor:
        """[...] on each rank -> [size, ...] on all."""
        if not self._has_to_move(x):
            return x.new_empty(self.size, *x.shape).copy_(x)
        x = self._outbound(x).contiguous()
        stacked = x.new_empty(self.size, *x.shape)
        self._ledger.lend(stacked, x)
        _all_gather(stacked.view(-1), x.view(-1), group=self.process_group)
        return stacked.to(self.device)

    def _deal(self, parts: Tensor) -> Tensor:
        """Send parts[p] to rank p; returns what each rank sent here.

        This and a local sum make a reduce-scatter with a ring's bytes, which can add in float32 and in rank order.
        """
        if not self._has_to_move(parts):
            return parts.contiguous()
        parts = self._outbound(parts).contiguous()
        dealt = torch.empty_like(parts)
        self._ledger.lend(dealt, parts)
        dist.all_to_all_single(dealt, parts, group=self.process_group)
        return dealt.to(self.device)

    def _outbound(self, x: Tensor) -> Tensor:
        return x.cpu() if self._via_host else x

    @contextmanager
    def _blocking(self, op: str, nbytes: int) -> Iterator[None]:
        """Count, pace and time the collective in the block."""
        self._ledger.count(op, nbytes)
        asked = time.monotonic()
        start, due = self._link.book(nbytes, asked)
        yield
        sleep_until(due)
        if self.size > 1:
            done = time.monotonic()
            self._ledger.note("link", "transfer", op, start, done, nbytes)
            self._ledger.note("main", "wait", op, asked, done)

    @eager
    def _agree(self, call: str, vote: int = 0) -> list[int]:
        return self._roll_call.agree(call, vote) if self.size > 1 else [vote]

    def _share(self, call: str, text: str) -> list[str]:
        return self._roll_call.share(call, text) if self.size > 1 else [text]

    def _settle(self) -> None:
        """Wait until the GPU, if there is one, has done all that is enqueued."""
        if self._on_gpu:
            torch.cuda.synchronize(self.device)

    def _has_to_move(self, x: Tensor) -> bool:
        return self.size > 1 and x.numel() > 0

    def _checked(self, x: Tensor) -> Tensor:
        self._check_tensor(x)
        return x.detach()

    def _check_tensor(self, x: Tensor) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor, not {type(x).__name__}.")
        if x.device != self.device:
            raise ValueError(f"the tensor is on {x.device}, but this rank is on {self.device}: use .to(group.device).")

    def _check_scatterable(self, x: Tensor, dim: int) -> None:
        if x.shape[_from_front(dim, x)] % self.size:
            raise ValueError(
                f"cannot scatter {x.shape[dim]} rows (dim {dim} of {describe(x)}) evenly over {self.size} ranks: "
                f"pad them to {x.shape[dim] + -x.shape[dim] % self.size}."
            )

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device={self.device})"

    def __deepcopy__(self, memo: object) -> "Group":
        return self  # a copy of a model talks to the same ranks

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Group, and any model that holds one, belongs to its own process")


def _check_is_group(group: object) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"expected a minitp Group, not a {type(group).__name__}. minitp.init(process_group) makes one.")


def _from_front(dim: int, x: Tensor) -> int:
    if dim not in range(-x.dim(), x.dim()):
        raise ValueError(f"dim={dim!r} is not a dimension of {describe(x)}.")
    return dim % x.dim()
