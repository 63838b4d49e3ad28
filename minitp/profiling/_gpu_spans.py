"""A GPU rank's timeline: the kernels and copies that torch.profiler saw on the device, sorted into lanes."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..p2p.cuda._device import PULL_LABEL
from ..p2p.streams import _STREAM_NAMES
from ..ranks import Group
from ..ranks._ledger import Activity, Span

CLOCK_SLACK = 0.02  # seconds. The profiler drops what the GPU's clock, which drifts, puts outside of its window.
_PULL = re.compile(PULL_LABEL.format(r"(\d+)", r"(\d+)"))
_WAITING_KERNELS = ("signal_peer", "wait_for_peer", "barrier")
_MOVING_KERNELS = ("peer_copy", "one_shot_all_reduce", "two_shot_all_reduce")


@dataclass(frozen=True)
class DeviceEvent:
    name: str
    stream: int
    start: float
    end: float
    is_label: bool = False  # a record_function's range, laid over the work that was enqueued inside it


def mark_lanes(group: Group) -> list[str]:
    """Run one tiny kernel on each of our streams in turn. The profiler numbers streams in its own way."""
    streams = [torch.cuda.current_stream(group.device)] if group._executor is None else group._executor.gpu.streams()
    mark = torch.empty(1, device=group.device)
    for stream in streams:
        with torch.cuda.stream(stream):
            mark.fill_(1)
        group._settle()
    time.sleep(CLOCK_SLACK)
    return list(_STREAM_NAMES[: len(streams)])


def device_events(events: Iterable[Any], when: Callable[[Any], float]) -> list[DeviceEvent]:
    return [
        DeviceEvent(e.name(), e.device_resource_id(), when(e), when(e) + e.duration_ns() / 1e9, e.is_user_annotation())
        for e in events
        if e.device_type().name == "CUDA" and e.name() not in ("[memory]", "[OutOfMemory]")
    ]


def gpu_spans(rank: int, events: list[DeviceEvent], lanes: list[str]) -> list[Span]:
    """The last events are the marks of `mark_lanes`."""
    work = sorted((event for event in events if not event.is_label), key=lambda event: event.start)
    work, marks = work[: -len(lanes)], work[-len(lanes) :]
    if len({mark.stream for mark in marks}) < len(lanes) or len({mark.name for mark in marks}) > 1:
        raise RuntimeError(
            "torch.profiler lost some or all of the GPU's work. Try again. It needs CUPTI, which some containers "
            "forbid, and which only one profiler can use at a time."
        )
    lane_of = {mark.stream: lane for mark, lane in zip(marks, lanes, strict=True)}
    pulls = [(event, match) for event in events if event.is_label and (match := _PULL.fullmatch(event.name))]

    spans = []
    for event in work:
        name, nbytes = _short(event.name), 0
        lane = "link" if name.startswith("nccl") else lane_of.get(event.stream, f"stream {event.stream}")
        activity = _activity(name, lane)
        if name.startswith("Memcpy"):
            for label, pull in pulls:
                if label.stream == event.stream and label.start <= (event.start + event.end) / 2 <= label.end:
                    activity, name, nbytes = "transfer", f"pull from rank {pull[2]}", int(pull[1])
        spans.append(Span(rank, lane, activity, name, event.start, event.end, nbytes))
    return spans


def _activity(name: str, lane: str) -> Activity:
    if name in _WAITING_KERNELS:
        return "wait"
    leaves_the_gpu = name.startswith("Memcpy") and (lane == "copier" or "DtoD" not in name)
    return "transfer" if leaves_the_gpu or lane == "link" or name in _MOVING_KERNELS else "compute"


def _short(name: str) -> str:
    """A C++ kernel's name, without its namespace, template arguments and parameters."""
    bare = name.removeprefix("void ").replace("(anonymous namespace)", "")
    return re.split(r"[<(]", bare)[0].rpartition("::")[2].strip() or name
