"""What the recorded code calls its tensors. An animation labels its buffers with these names."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from types import FrameType

from torch import Tensor

from ...p2p.program import Program, Source
from ...p2p.streams import Symmetric
from ...p2p.tracing import Tracer
from ...p2p.views import View, view_of
from ...torch_internals import has_storage
from .steps import Access, Buffer, Name, is_plumbing

IN_SCHEDULE, IN_USE, SEEN = range(3)  # where a name was found: the first is the best
_LONGEST_LIST, _DEEPEST = 16, 3  # items, and frames: looking further would slow the checker down
Variables = list[tuple[str, Tensor]]


def holds(outer: View, view: View) -> bool:
    return outer == view or (not outer.axes and outer.start <= view.start and view.end <= outer.end)


class Namer:
    """Looks through the local variables of one rank's frames. `buffer_of` gives None for a tensor that no step used."""

    def __init__(self, buffer_of: Callable[[Tensor], Buffer | None]) -> None:
        self._buffer_of = buffer_of
        self._is_paused = False  # while a program is logged, whose frames have ended
        self._lines: set[tuple[Source, int]] = set()
        self._variables: dict[int, tuple[str, Tensor]] = {}  # of the schedule that is being traced
        self._slots: list[Tensor] = []
        self._programs: dict[Program, list[tuple[str, int | Tensor]]] = {}

    def at_step(self, accesses: Sequence[Access]) -> None:
        """An access takes the name of the largest variable that holds it, in the innermost frame that has one."""
        unnamed = [each for each in accesses if not _is_named(each)]
        for frame in () if self._is_paused or not unnamed else islice(_frames(), _DEEPEST):
            for text, tensor in sorted(_variables(frame), key=lambda variable: -variable[1].nbytes):
                if (buffer := self._buffer_of(tensor)) is not None and not buffer.is_symmetric:
                    name = _name(text, tensor, IN_USE)
                    held = [each for each in unnamed if each.buffer is buffer and holds(name.view, each.view)]
                    unnamed = [each for each in unnamed if each not in held]
                    if held or not buffer.names:
                        buffer.names.append(name if held else name._replace(found=SEEN))

    def at_enqueue(self) -> None:
        """A loop's later rounds have the variables of its first, unless they ask for more symmetric memory."""
        frames = []
        for frame in _frames():
            if devices := [value for value in frame.f_locals.values() if isinstance(value, Tracer)]:
                frames.append(frame)
                dev = devices[0]
            elif frames:
                break
        if not frames:
            return
        line = Source(frames[0].f_code.co_filename, frames[0].f_lineno), dev.symmetric_bytes
        if line not in self._lines:
            self._lines.add(line)
            self._slots = dev.tensors
            for frame in reversed(frames):
                for text, tensor in _variables(frame):
                    self._variables.setdefault(id(tensor), (text, tensor))

    @contextmanager
    def launching(self, program: Program, tensors: list[Tensor], schedule: int) -> Iterator[None]:
        """The package's own programs are traced once, with stand-ins for the tensors in their slots."""
        self._is_paused = True
        yield
        self._is_paused = False
        if program not in self._programs:
            slots = {id(tensor): slot for slot, tensor in enumerate(self._slots)}
            self._programs[program] = [(text, slots.get(key, x)) for key, (text, x) in self._variables.items()]
            self._lines, self._variables, self._slots = set(), {}, []
        for text, which in self._programs[program]:
            tensor = tensors[which] if isinstance(which, int) else which
            if (buffer := self._buffer_of(tensor)) is not None:
                buffer.names.append(_name(text, tensor, IN_SCHEDULE, schedule))


def _name(text: str, tensor: Tensor, found: int, schedule: int = -1) -> Name:
    return Name(text, view_of(tensor), tuple(tensor.shape) if tensor.is_contiguous() else (), found, schedule)


def _is_named(access: Access) -> bool:
    return any(name.found != SEEN and holds(name.view, access.view) for name in access.buffer.names)


def _frames() -> Iterator[FrameType]:
    """The innermost first. A recorded rank is a thread, so they end with the recorded function."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_plumbing(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "threading":
            yield frame
        frame = frame.f_back


def _variables(frame: FrameType) -> Variables:
    """Plain variables come before the items of lists and dictionaries."""
    values = [(text, value) for text, value in frame.f_locals.items() if text.isidentifier()]
    for text, value in list(values):
        if type(value) in (list, tuple, dict) and len(value) <= _LONGEST_LIST and text != "args":
            items = value.items() if isinstance(value, dict) else enumerate(value)
            values += [(f"{text}[{key!r}]", item) for key, item in items if type(key) in (int, str)]
    unwrapped = ((text, value.local if isinstance(value, Symmetric) else value) for text, value in values)
    return [(text, x) for text, x in unwrapped if isinstance(x, Tensor) and _has_bytes(x)]


def _has_bytes(x: Tensor) -> bool:
    return type(x).__name__ in ("Tensor", "Parameter") and has_storage(x) and x.numel() > 0
