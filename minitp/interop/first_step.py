"""A conversion checks itself: a block's first forward and backward are compared with the unsharded computation."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..model import replicated
from ..model.agreement import unobserved
from ..ranks import RankError
from ..ranks.eager import eager
from ..shards.tensor import checksum
from ..stages import Stage
from ..stages.collectives import SumGradients
from .comparison import Comparison, Run, floats_in, tolerance_for, upstream_gradients
from .rehearsal import rehearsing

_SKIP = "To skip this check, pass check=False to split_sequence."


class FirstStep:
    """A pre-hook of a block's first module. A call in another mode, as when training follows evaluation, is a first."""

    def __init__(self, block: Sequence[nn.Module], listed: Sequence[nn.Module], stage: Stage, dim: int) -> None:
        self._names = [f"{type(module).__name__}[{listed.index(module)}]" for module in block]
        self._rest, self._stage, self._dim = block[1:], stage, dim
        self._checked: set[object] = set()
        self.is_on = True

    @eager
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        group, others = self._stage.group, (*args[1:], *kwargs.values())
        mode = torch.is_grad_enabled(), module.training, any(getattr(x, "requires_grad", False) for x in others)
        if not self.is_on or mode in self._checked:
            return
        if group.transport.on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"the first step checks itself, so run one before you capture a CUDA graph. {_SKIP}")
        is_cached = torch_internals.is_checkpointing_selectively()
        with unobserved(group), torch_internals.disable_dispatch_modes() if is_cached else nullcontext():
            self._compare([module, *self._rest], (args, kwargs))
        self._checked.add(mode)

    def _compare(self, block: list[nn.Module], arguments: Any) -> None:
        """Rounding can flip a ReLU or a router's choice. So a difference has to show in wider types too."""
        if not (difference := self._difference(block, arguments, None)):
            return
        for dtype in (torch.float32, torch.float64):
            try:
                with torch.autocast(self._stage.group.device.type, enabled=False):
                    wider = self._difference(block, arguments, dtype)
            except (RuntimeError, ValueError):  # its code allows only some types
                break
            if not (difference := wider):
                return
        raise ValueError(f"{self._names[0]} in split_sequence differs from the unsharded one: {difference} {_SKIP}")

    def _difference(self, block: list[nn.Module], arguments: Any, dtype: torch.dtype | None) -> str | None:
        group, failure = self._stage.group, None
        tensors = [x for x in torch_internals.tree_leaves(arguments) if isinstance(x, Tensor)]
        cut = {id(x) for x in tensors if self._stage.splits_tokens and (x is tensors[0] or self._differs(x))}
        try:
            theirs = self._run(block, arguments, dtype, cut, None)
        except RankError:
            raise
        except Exception as error:
            theirs, failure = Run([], {}, {}), error
        try:
            ours = self._run(block, arguments, dtype, cut, theirs)
        except Exception as error:  # which the real call would most likely raise too
            error.add_note(f"This was raised while the first step checked itself, which runs no hooks. {_SKIP}")
            raise
        if failure is not None:
            raise ValueError(
                f"{self._names[0]} in split_sequence cannot run unsharded, so it cannot be checked: {failure!r}. It "
                "likely keeps a size that is only this rank's, as GPT-2 does in split_size, or a shard that is not "
                f"declared with minitp.Shard.from_local. {_SKIP}"
            ) from failure
        dtypes = [dtype or x.dtype for x in (*floats_in(tensors)[:1], *nn.ModuleList(block).parameters())]
        return Comparison(group, tolerance_for(dtypes, group)).difference(ours, theirs)

    def _differs(self, x: Tensor) -> bool:
        """Between the ranks. Such an argument has come from an earlier block, and holds this rank's tokens."""
        return x.dim() > 1 and len(set(self._stage.group.control.agree("a block's argument", checksum([x])))) > 1

    def _run(
        self, block: list[nn.Module], arguments: Any, dtype: torch.dtype | None, cut: set[int], theirs: Run | None
    ) -> Run:
        """The unsharded run; or given that, the split one. Of the former, it keeps this rank's tokens."""
        group, is_split, leaves = self._stage.group, theirs is not None, dict[str, tuple[Tensor, bool]]()
        usual = next((x.dtype for x in floats_in(arguments)), None)

        def cast(x: Tensor, is_in_fsdp: bool = False) -> Tensor:
            return x.to(dtype or (usual if is_in_fsdp else None) or x.dtype) if x.is_floating_point() else x

        def fresh(path: Any, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return copy.deepcopy(x)
            leaf = cast(group.all_gather(x, self._dim) if id(x) in cut and not is_split else x.detach().clone())
            if not (x.requires_grad and torch.is_grad_enabled()):
                return leaf
            leaves[f"the argument {'.'.join(str(key).strip('[].') for key in path[1:])}"] = leaf, id(x) in cut
            is_summed = is_split and id(x) not in cut and replicated.has_been_summed(x)
            return SumGradients.apply(leaf.requires_grad_(), group) if is_summed else leaf.requires_grad_().clone()

        modules = {
            path: each
            for name, x in zip(self._names, block, strict=True)
            for path, each in x.named_modules(prefix=name)
        }
        with rehearsing(modules, is_split, cast, group) as (run, parameters):
            args, kwargs = torch_internals.tree_map_with_path(fresh, arguments)
            result = block[0](*args, **kwargs)
            for module in block[1:]:
                result = module(result)
            # A scalar that a module keeps, such as a router's loss, is on its way into the loss too.
            kept = floats_in([[*vars(module).values()] for module in modules.values()])
            outputs = floats_in(result) + [x for x in kept if not x.dim() and x.grad_fn is not None]
            grads = upstream_gradients(outputs) if theirs is None else self._match(outputs, theirs)
            _backward(outputs, grads, [*(leaf for leaf, _ in leaves.values()), *parameters.values()])
        run.outputs = [y.detach() for y in outputs]
        for name, (leaf, is_cut) in leaves.items():
            run.gradients[name] = leaf.grad if is_split or not is_cut or leaf.grad is None else self._ours(leaf.grad)
        return run

    def _match(self, outputs: list[Tensor], theirs: Run) -> list[Tensor]:
        """Cuts the unsharded outputs, and their gradients, as ours are cut."""
        grads = upstream_gradients(theirs.outputs)
        for place, (y, expected) in enumerate(zip(outputs, theirs.outputs, strict=False)):
            if self._stage.splits_tokens and y.shape != expected.shape and y.dim() == expected.dim() > 1:
                theirs.outputs[place], grads[place] = self._ours(expected), self._ours(grads[place])
        return grads if [y.shape for y in outputs] == [grad.shape for grad in grads] else []

    def _ours(self, x: Tensor) -> Tensor:
        return x.tensor_split(self._stage.group.size, self._dim)[self._stage.group.rank]


def _backward(outputs: list[Tensor], grads: list[Tensor], leaves: list[Tensor]) -> None:
    """It stops at the rehearsal's own tensors, unless a reentrant checkpoint forbids that."""
    if pairs := [(y, grad) for y, grad in zip(outputs, grads, strict=False) if y.requires_grad]:
        nodes = replicated.upstream(replicated.nodes_of(outputs), lambda node: False)
        is_reentrant = any(node.name() == replicated.CHECKPOINT for node in nodes)
        roots, seeds = zip(*pairs, strict=True)
        torch.autograd.backward(roots, seeds, retain_graph=True, inputs=None if is_reentrant else leaves)


@contextmanager
def replacing_first_step(model: nn.Module) -> Iterator[None]:
    """For a check of the whole model. If it passes, the blocks need none of their own."""
    hooks = [hook for module in model.modules() for hook in torch_internals.forward_hooks(module)]
    steps = [hook for hook in hooks if isinstance(hook, FirstStep) and hook.is_on]
    for step in steps:
        step.is_on = False
    try:
        yield
    except BaseException:
        for step in steps:
            step.is_on = True
        raise
