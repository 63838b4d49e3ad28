"""CUDA graphs: what is enqueued during a capture is kept, with its arguments frozen, and runs only in a replay."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch

from minitp.p2p.tracing import touched

from .memory import Misuse
from .tensors import leaves


@dataclass
class Mark:
    """An event that was recorded in a capture."""

    graph: "Graph"
    nodes: frozenset  # all that come before it
    tail = None  # in a replay


class Graph:
    def __init__(self, driver):
        self._driver, self._nodes, self._tensors = driver, [], []
        self.streams = {}  # those that have joined the capture, each with the nodes that it comes after

    @contextmanager
    def capturing(self, on_stream):
        driver = self._driver
        driver.synchronize()
        driver.may_leak = True  # what a graph uses is never freed
        self._origin = driver.new_stream()
        self.streams[self._origin], driver.capture = frozenset(), self
        try:
            with on_stream(self._origin):
                yield
        finally:
            driver.capture = None
        assert frozenset().union(*self.streams.values()) == self.streams[self._origin], "a stream was not joined"
        for tensor in self._tensors:  # they were computed only to learn their shapes
            if tensor.is_floating_point():
                with torch._C._DisableTorchDispatch():
                    tensor.data.fill_(torch.nan)

    def replay(self):
        self._origin.wait_stream(self._driver.current_stream)
        for node in self._nodes:
            node()
        self._driver.current_stream.wait_stream(self._origin)

    def add(self, stream, node):
        if stream not in self.streams:
            raise Misuse("work for a stream that has not joined the capture would run once, and not in the replays")
        self.streams[stream] |= {len(self._nodes)}
        self._nodes.append(node)

    def mark(self, stream):
        mark = Mark(self, self.streams[stream])
        self._nodes.append(lambda: setattr(mark, "tail", stream.tail))
        return mark

    def follow(self, stream, mark):
        if getattr(mark, "graph", None) is not self:
            raise Misuse("a capture cannot depend on work outside it")
        self.streams[stream] = self.streams.get(stream, frozenset()) | mark.nodes
        self._nodes.append(lambda: stream.follow(mark.tail))

    def add_operator(self, stream, kernel, func, args, kwargs):
        """One that writes to its arguments does nothing now. Any other runs, and a replay refills its results."""
        written, is_collective = touched(func, args, kwargs)[1], func.namespace == "c10d"
        inputs = [tensor.untyped_storage() for tensor in leaves([*args, *kwargs.values()])]
        if is_collective:
            (done := torch.futures.Future()).set_result(None)
            work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
            result = (args[0], work) if len(func._schema.returns) == 2 else work
        elif not func._schema.returns:
            result = None
        else:
            result = written[0] if len(written) == 1 else func(*args, **kwargs)
        made = [(i, x) for i, x in enumerate(leaves([result])) if not any(x.untyped_storage() is s for s in inputs)]
        self._tensors += [tensor for _, tensor in made]

        def run():
            with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView():
                again = func(*args, **kwargs)
                if is_collective:
                    torch.distributed.Work.unbox(again[-1] if isinstance(again, tuple) else again).wait()
                for i, tensor in made:
                    tensor.copy_([*leaves([again])][i])

        stream.enqueue(kernel, run)
        return result
