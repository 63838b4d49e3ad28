"""The only place where an entry's code runs: in a process of its own, which answers with the steps as JSON."""

import builtins
import inspect
import json
import os
import resource
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from itertools import zip_longest
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ..p2p import Device, steps
from ..ranks import Group
from ..ranks.errors import describe
from ..torch_internals import TorchDispatchMode, disable_dispatch_modes
from .entry import MOST_STEPS, Buffer, Operand, Program, Refusal, Step
from .problems import DTYPE, Problem, Shape
from .rules import check_memory

IMPORTS = ("minitp", "torch", "einops", "math", "itertools", "functools", "operator", "collections", "dataclasses")
_ONLY_FOR_ANNOTATIONS = ("typing", "__future__")
_SAME_STEPS = "An entry must give the same steps whenever and wherever it runs."


def trace(_: Group, problem: Problem, file: str, source: str) -> str:
    """Each rank gets its own copy of the module, as it would in its own process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is one of the expected mistakes
    stdout, stderr = sys.stdout, sys.stderr
    try:
        code = compile(source, file, "exec")
        with _OnlyViews(file):
            found = [_trace_thrice(problem, code, rank) for rank in range(problem.ranks)]
        return json.dumps({"line": found[0][0], "programs": [program for _, program in found]})
    except BaseException as error:
        return json.dumps({"refusal": _refusal(error, file).args})
    finally:
        sys.stdout, sys.stderr = stdout, stderr


def _trace_thrice(problem: Problem, code: CodeType, rank: int) -> tuple[int, Program]:
    """As it is scored, then again, and then as CPU ranks would call it. Only rank 0's first call may print."""

    def steps_of(schedule: Callable[..., object], device: str, dtype: torch.dtype) -> Program:
        dev = _NotingDevice(problem, rank, code.co_filename, device, dtype)
        schedule(dev, *dev.slots)
        return dev.program

    with open(os.devnull, "w") as nowhere:
        with redirect_stdout(nowhere if rank else sys.stdout):
            schedule = _load(code)
            scored = steps_of(schedule, "meta", DTYPE)
        check_memory(rank, scored.buffers)  # before the CPU is asked for it
        others = {
            "when it is called a second time": lambda: steps_of(schedule, "meta", DTYPE),
            "on CPU tensors in float64": lambda: steps_of(_load(code), "cpu", torch.float64),
        }
        for when, call in others.items():
            try:
                with redirect_stdout(nowhere):
                    other = call()
            except Exception as error:
                failure = _refusal(error, code.co_filename)
                reason = f"Rank {rank} fails {when}, but not when it is scored. {failure.reason}\n{_SAME_STEPS}"
                raise Refusal("behaves differently", reason, failure.line) from None
            _compare(scored, other, f"Rank {rank} does something else {when} than when it is scored")
    return _first_line(schedule, code.co_filename), scored


def _compare(scored: Program, other: Program, fault: str) -> None:
    for first, then in (*zip_longest(scored.steps, other.steps), *zip_longest(scored.buffers, other.buffers)):
        if first != then:
            advice = "So it may not depend on the device, the dtype, a count of calls, the clock or chance."
            reason = f"{fault}, from this line on. {_SAME_STEPS} {advice}"
            raise Refusal("behaves differently", reason, (first or then).line)


def _load(code: CodeType) -> Callable[..., object]:
    def guarded_import(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        if name.partition(".")[0] not in (*IMPORTS, *_ONLY_FOR_ANNOTATIONS):
            reason = (
                f"It imports `{name}`. {_SAME_STEPS} To keep the clock, chance and the machine out of it, it may "
                f"import only {', '.join(IMPORTS)} and typing."
            )
            raise Refusal("rule", reason, _line(code.co_filename))
        return __import__(name, *args, **kwargs)

    module = sys.modules["entry"] = ModuleType("entry")  # dataclasses look their module up
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": guarded_import}
    exec(code, vars(module))
    if not callable(schedule := vars(module).get("schedule")):
        raise Refusal("error", "It defines no function `schedule(dev, out, x, weight)`.")
    try:
        (signature := inspect.signature(schedule)).bind("dev", "out", "x", "weight")
    except TypeError:
        reason = f"`schedule` must take (dev, out, x, weight), but takes ({', '.join(signature.parameters)})."
        raise Refusal("error", reason, _first_line(schedule, code.co_filename)) from None
    return schedule


def _first_line(schedule: Callable[..., object], file: str) -> int:
    is_own = getattr(getattr(schedule, "__code__", None), "co_filename", None) == file
    return schedule.__code__.co_firstlineno if is_own else 1


def _refusal(error: BaseException, file: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, SyntaxError) and error.filename == file:
        return Refusal("error", f"Syntax error: {error.msg}.", error.lineno)
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    text = "".join(traceback.format_exception_only(error)).strip()
    return Refusal("error", f"It stopped with {text}", lines[-1] if lines else None)


def _line(file: str) -> int:
    """The innermost line of the entry that is running."""
    frames = traceback.walk_stack(sys._getframe())
    return next((line for frame, line in frames if frame.f_code.co_filename == file), 1)


class _OnlyViews(TorchDispatchMode):
    """torch's own operators would run at once, outside the steps, where the simulator does not charge for them."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self._file = file

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            reason = (
                f"torch's `{func.overloadpacket.__name__}` works outside any step, where it would cost nothing. "
                "Only slice and view your tensors. Get memory from dev.scratch, and do all work on a stream."
            )
            raise Refusal("work outside steps", reason, _line(self._file))
        return func(*args, **(kwargs or {}))


class _NotingDevice(Device):
    """A device that notes each step as plain data. Its tensors' memory is never touched, so it takes none."""

    def __init__(self, problem: Problem, rank: int, file: str, device: str, dtype: torch.dtype) -> None:
        super().__init__(rank, problem.ranks)
        self._file, self._device, self._dtype = file, device, dtype
        self.program = Program([], [])
        self.slots: list[Tensor] = []
        self._slot_of: dict[torch.UntypedStorage, int] = {}
        for shape in problem.shapes:
            self._new_slot(shape)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._buffer(shape, dtype, is_symmetric=False)

    def workspace_view(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._buffer(shape, dtype, is_symmetric=True)

    def enqueue(self, stream: int, op: steps.Op, *operands: Tensor) -> None:
        line = _line(self._file)
        if isinstance(op, steps.Call | steps.Enqueue):
            reason = "The simulator cannot price what a `call` might hide. Use matmul, copy and reduce, which can add."
            raise Refusal("work outside steps", reason, line)
        if isinstance(op, steps.Reduce) and op.scale != 1:
            raise Refusal("rule", f"The problem asks for a plain sum, but this scales it by {op.scale}.", line)
        if operands and not operands[0].numel():  # such as a slice past the last rank, which needs no kernel
            return
        self._check_room(self.program.steps, "steps")
        name, views = type(op).__name__.lower(), tuple(self._operand(each, line) for each in operands)
        details = int(getattr(op, "peer", -1)), getattr(op, "stream", -1), bool(getattr(op, "accumulate", False))
        self.program.steps.append(Step(line, stream, name, views, *details))

    def _buffer(self, shape: Sequence[int], dtype: torch.dtype, is_symmetric: bool) -> Tensor:
        self._check_dtype(dtype)
        self._check_room(self.program.buffers, "buffers")
        tensor = self._new_slot(tuple(shape))
        self.program.buffers.append(Buffer(_line(self._file), tuple(tensor.shape), is_symmetric))
        return tensor

    def _new_slot(self, shape: Shape) -> Tensor:
        with disable_dispatch_modes():
            self.slots.append(torch.empty(shape, dtype=self._dtype, device=self._device))
        self._slot_of[self.slots[-1].untyped_storage()] = len(self.slots) - 1
        return self.slots[-1]

    def _operand(self, tensor: Tensor, line: int) -> Operand:
        self._check_dtype(tensor.dtype)
        if (slot := self._slot_of.get(tensor.untyped_storage())) is None or not steps.holds_its_values(tensor):
            reason = (
                f"This {describe(tensor)} is no view of `out`, `x`, `weight` or a buffer of this call of `schedule`."
            )
            raise Refusal("rule", reason, line)
        return Operand(slot, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if dtype != self._dtype:
            reason = f"This uses {dtype}, and `x` is {self._dtype}. Keep the problem's precision: write x.dtype."
            raise Refusal("rule", reason, _line(self._file))

    def _check_room(self, so_far: Sequence[object], what: str) -> None:
        if len(so_far) >= MOST_STEPS:
            raise Refusal("rule", f"Rank {self.rank} has more than {MOST_STEPS:,} {what}.", _line(self._file))
