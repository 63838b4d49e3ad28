"""torch.cuda, NCCL and the profiler, for CPU tensors that play the part of GPU tensors."""

import ctypes
import os
import time
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import _get_current_function_mode_stack
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from minitp.p2p.cuda import launch
from minitp.profiling import profiler
from minitp.profiling.gpu_spans import DeviceEvent
from minitp.shards import Sharding

from .graphs import Graph
from .streams import Event
from .tensors import Placement, is_wrapper, leaves, mark, mark_new, on_gpu

# Triton's interpreter starts with a `set_`. That is not listed here, so its kernel waits for the stream as it should.
_TOUCH_NO_DATA = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh"}
_MAY_COPY = {"to", "contiguous", "reshape", "flatten"}  # torch calls them views
_IN_PLACE = ("copy_", "addmm_", "fill_", "bitwise_not_")


class OnStreams(TorchDispatchMode):
    """Matmuls and copies that write to a given tensor join the current stream. Other operators wait for it, and run.

    That holds inside `torch.cuda.stream`, and everywhere while `everywhere` is set.
    """

    def __init__(self, driver):
        super().__init__()
        self.driver, self.placement, self.depth, self.everywhere = driver, Placement(driver), 0, False
        self.in_backward = self.is_profiled = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator would import torch's compiler

    @contextmanager
    def on_this_thread(self):
        with self.placement, self:
            yield self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(map(is_wrapper, types)):
            return NotImplemented  # the wrapper goes first, and its operators on plain tensors come here
        with torch._C.DisableTorchFunction():
            kwargs = kwargs or {}
            if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor works out a shape
                return func(*args, **kwargs)
            if self.placement.for_gpu and kwargs.get("device") is not None and kwargs["device"].type == "cuda":
                kwargs["device"] = torch.device("cpu")  # from a DTensor's handler, which `Placement` does not see
            inputs = list(leaves([*args, *kwargs.values()]))
            if func.namespace == "c10d" and func.overloadpacket.__name__ != "barrier":  # its tensor is torch's own
                self._check_collective(func.overloadpacket.__name__, inputs)
            if self.placement.for_gpu or any(map(on_gpu, inputs)):
                return self._on_gpu(func, inputs, args, kwargs)
            if func is torch.ops.aten.set_.source_Storage_storage_offset:
                self.driver.current_stream.drain()
            return func(*args, **kwargs)

    def _on_gpu(self, func, inputs, args, kwargs):
        driver, name, stream = self.driver, func.overloadpacket.__name__, self.driver.current_stream
        kernel = f"ncclDevKernel_{name}" if func.namespace == "c10d" else f"void stand_in::{name}<float>(int)"
        is_kernel = not (name in _TOUCH_NO_DATA or (func.is_view and name not in _MAY_COPY))
        self._check_rules(name, is_kernel, inputs, args)
        if driver.capture is not None and is_kernel:
            result = driver.capture.add_operator(stream, kernel, func, args, kwargs)
            mark_new(result, inputs)
            return result
        out = kwargs.get("out", args[0] if name in _IN_PLACE else None)
        if out is not None and (self.depth or self.everywhere) and on_gpu(out):

            def run():
                with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView():
                    func(*args, **kwargs)

            stream.enqueue(kernel, run)
            return out
        if is_kernel:
            stream.drain()
        start = time.monotonic()
        result = func(*args, **kwargs)
        if is_kernel and self.is_profiled:
            driver.log.append(DeviceEvent(kernel, stream.cuda_stream, start, time.monotonic()))
        if self.placement.for_gpu:
            mark_new(result, inputs)
        if isinstance(result, torch.Tensor):
            driver.memory.hold(result.untyped_storage(), driver.is_idle)
            if name in ("empty", "empty_like", "new_empty") and result.nbytes and result.is_cpu:
                ctypes.memset(result.data_ptr(), 0xFF, result.untyped_storage().nbytes())
        return result

    def _check_rules(self, name, is_kernel, inputs, args):
        picks = name.startswith("index") and any(i.dtype == torch.bool or not on_gpu(i) for i in leaves(args[1:2]))
        reads = name in ("_local_scalar_dense", "nonzero", "masked_select") and on_gpu(inputs[0])
        if picks or reads or (name == "lift_fresh" and inputs[0].dim()):
            self.driver.note_sync(name)
        if self.in_backward and is_kernel and not self.driver.backward_has_context:
            assert "mm" not in name, "cuBLAS is the first to use CUDA on autograd's thread, and torch warns of that"
            self.driver.backward_has_context = True

    def _check_collective(self, name, tensors):
        driver = self.driver
        if driver.has_nccl and any(map(on_gpu, tensors)):
            assert not driver.nccl_uses_a_faulty_link, "NCCL sent data over the faulty link"
            driver.collectives.append((name, tensors[0].dtype))
        assert all(on_gpu(each) == driver.has_nccl for each in tensors), f"the backend cannot do {name} on that device"


def properties(capability, uuid):
    major, minor = capability
    return SimpleNamespace(
        name="stand-in", major=major, minor=minor, multi_processor_count=4, uuid=uuid, total_memory=2**34
    )


def start_nccl(driver):
    """It is gloo underneath. Like the real one, it reads its settings once, and believes the driver."""
    driver.has_nccl = True
    is_faulty = driver.broken in ("wrong copies", "wrong loads", "lost flags", "stuck copies")
    driver.nccl_uses_a_faulty_link = is_faulty and os.environ.get("NCCL_P2P_DISABLE") != "1"


@contextmanager
def patched_torch(driver):
    mode = driver.mode = OnStreams(driver)

    @contextmanager
    def on(stream):
        before, driver.current_stream = driver.current_stream, stream
        mode.depth += 1
        try:
            yield
        finally:
            mode.depth -= 1
            driver.current_stream = before

    @contextmanager
    def labelled(label):
        driver.label = label
        yield
        driver.label = None

    def as_tensor(data, *args, real=torch.as_tensor, **options):
        if not hasattr(data, "__cuda_array_interface__") or isinstance(data, torch.Tensor):
            return real(data, *args, **options)
        (address, _), (nbytes,) = (data.__cuda_array_interface__[key] for key in ("data", "shape"))
        assert driver.memory.kind_at(address, nbytes) == "device", "a tensor of a peer's memory opens a context there"
        return mark(torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8))

    def run_backward(*args, real=torch.autograd._engine_run_backward, **options):
        """torch has left the mode by now, and the backward of a custom function has to see it."""
        with mock.patch.object(mode, "in_backward", True), mode.placement:
            return real(*args, **options)

    def make_wrapper(*args, real=torch.Tensor._make_wrapper_subclass, **options):
        """`Placement` does not see this call, which is given the device that the tensor inside claims."""
        if torch.device(options.get("device") or "cpu").type == "cuda":
            options["device"] = "cpu"
        return real(*args, **options)

    def exchange(sharding, x, real=Sharding.exchange):
        """torch has left the mode by now, and a Shard's collectives have to see it."""
        with nullcontext() if mode.placement in _get_current_function_mode_stack() else mode.placement:
            return real(sharding, x)

    def synchronize(device=None):
        driver.note_sync("synchronize")
        driver.synchronize()

    @contextmanager
    def profile(use_device, **options):
        assert use_device == "cuda"
        driver.log.clear()
        with mock.patch.object(mode, "is_profiled", True), torch.autograd.profiler.profile(**options) as recording:
            yield recording

    def device_events(events, when):
        return [event for number, event in enumerate(driver.log) if not driver.profiler_drops(number, event)]

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

    cuda = {
        "Stream": lambda device=None, priority=0: driver.new_stream(),
        "Event": lambda: Event(driver),
        "current_stream": lambda device=None: driver.current_stream,
        "current_device": lambda: driver.device.index,
        "is_initialized": lambda: True,
        "stream": on,
        "synchronize": synchronize,
        "get_device_properties": lambda device: properties(driver.capability, driver.uuid),
        "is_current_stream_capturing": lambda: driver.current_stream.is_capturing,
        "CUDAGraph": lambda: Graph(driver),
        "graph": lambda graph: graph.capturing(on),
        "set_sync_debug_mode": lambda level: setattr(driver, "forbids_syncs", level == "error"),
    }
    torchs = SimpleNamespace(profile=profile, record_function=torch.autograd.profiler.record_function)
    patches = (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch, as_tensor=as_tensor, Generator=Generator),
        mock.patch.object(torch.Tensor, "_make_wrapper_subclass", staticmethod(make_wrapper)),
        mock.patch.object(Sharding, "exchange", exchange),
        mock.patch.object(torch.autograd, "_engine_run_backward", run_backward),
        mock.patch.multiple(dist, get_backend_config=lambda group: "cuda:nccl" if driver.has_nccl else "cpu:gloo"),
        # A hook that saves a tensor runs beneath `Placement`, and finds the CPU. In recomputation it finds the GPU.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype, on_gpu(x))),
        mock.patch.object(launch, "profiler", SimpleNamespace(record_function=labelled)),
        mock.patch.multiple(profiler, device_events=device_events, profiler=torchs),
        mode.on_this_thread(),
    )
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
