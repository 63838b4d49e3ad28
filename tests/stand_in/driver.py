"""The functions of the CUDA driver that minitp calls, with the signatures of cuda.h."""

import ctypes
import threading
import time
from collections import Counter
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from unittest import mock

import torch

from minitp.p2p.cuda import compile_kernel, gpu

from . import native
from .memory import Memory, Misuse
from .streams import HardwareQueue, Stream

INVALID_VALUE, OUT_OF_MEMORY, PEER_ACCESS_UNSUPPORTED, NOT_READY, LAUNCH_FAILED = 1, 2, 217, 600, 719
_WAIT_64, _WRITE_64, _AT_LEAST, _EQUAL = 4, 5, 0, 1
_CONTEXT = 0xC0FFEE
_Out = POINTER(c_uint64)


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _MemoryOp(ctypes.Structure):
    _fields_ = (("kind", c_int), ("address", c_uint64), ("value", c_uint64), ("flags", c_uint), ("rest", c_uint64 * 2))


_SIGNATURES = {
    "cuDeviceGetP2PAttribute": (POINTER(c_int), c_int, c_int, c_int),
    "cuStreamBatchMemOp": (c_uint64, c_uint, POINTER(_MemoryOp), c_uint),
    "cuInit": (c_uint,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (_Out, c_int),
    "cuCtxPushCurrent": (c_uint64,),
    "cuCtxPopCurrent": (_Out,),
    "cuCtxSynchronize": (),
    "cuEventCreate": (_Out, c_uint),
    "cuEventRecord": (c_uint64, c_uint64),
    "cuStreamWaitEvent": (c_uint64, c_uint64, c_uint),
    "cuStreamQuery": (c_uint64,),
    "cuStreamWriteValue32": (c_uint64, c_uint64, c_uint, c_uint),
    "cuMemAlloc": (_Out, c_size_t),
    "cuMemFree": (c_uint64,),
    "cuMemHostAlloc": (_Out, c_size_t, c_uint),
    "cuMemFreeHost": (c_uint64,),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_uint64),
    "cuIpcGetMemHandle": (c_void_p, c_uint64),
    "cuIpcOpenMemHandle": (_Out, _Handle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
    "cuModuleLoadData": (_Out, c_void_p),
    "cuModuleGetFunction": (_Out, c_uint64, c_char_p),
    "cuLaunchKernel": (c_uint64, *[c_uint] * 7, c_uint64, POINTER(c_void_p), c_void_p),
}
_NEED_NO_CONTEXT = ("cuInit", "cuDeviceGet", "cuDeviceGetP2PAttribute", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent")
_END_A_CAPTURE = ("cuCtxSynchronize", "cuStreamQuery", "cuMemAlloc", "cuMemFree", "cuModuleLoadData")
_active = []


def _entry(name):
    return CFUNCTYPE(c_int, *_SIGNATURES[name])(lambda *arguments: _active[-1].call(name, arguments))


_ENTRIES = {name: _entry(name) for name in _SIGNATURES}


@CFUNCTYPE(c_void_p, c_char_p)
def _resolve(name):
    return ctypes.cast(_ENTRIES.get(name.decode()), c_void_p).value


class Driver:
    """slow       the streams that pause before each step: 0 is main, then compute 0, compute 1 and the copier
    one_queue  all streams share one hardware queue, so a kernel that spins holds up everything behind it
    broken     "no peer access", "wrong copies", "wrong loads", "lost flags", "no atomics" or "stuck copies"
    """

    def __init__(
        self, folder, rank, slow=(), one_queue=False, broken=None, capability=(9, 0), most_bytes=2**30, uuid=None
    ):
        self.capability, self.uuid, self.broken, self.most_bytes = capability, uuid or f"GPU-{rank}", broken, most_bytes
        self.memory, self.complaints, self.log, self.calls = Memory(), [], [], Counter()
        self.fault = self.label = None
        self.host_waits, self.may_leak, self.capture = 0, False, None
        self.device, self.backward_has_context = torch.device("cuda", rank), False
        self.syncs, self.forbids_syncs = [], False  # what would make the host wait for a real GPU
        self.has_nccl, self.nccl_uses_a_faulty_link, self.collectives = False, False, []
        self.profiler_drops = lambda number, event: False
        self._folder, self._slow, self._one_queue = folder, slow, one_queue
        self._hardware, self.streams, self._events, self._modules, self._compiled = [], {}, [], [], []
        self._thread, self._ended = threading.local(), threading.Event()
        self.current_stream = self.new_stream()

    @contextmanager
    def loaded(self):
        def compile_and_note(source, arch):
            self._compiled.append((compile_kernel(source, arch), source))
            return self._compiled[-1][0]

        native.libcuda(self._folder).set_resolver(_resolve)
        _active.append(self)  # for good: its mappings have to outlast any thread that still reads them
        try:
            with mock.patch.object(gpu, "compile_kernel", compile_and_note):
                yield
        finally:
            self.fault = self.fault or "the test has ended"
            self._ended.set()
            for hardware in self._hardware:
                hardware.work.put(None)
            if self.is_idle():  # or a kernel is still spinning, perhaps on this memory
                self.memory.storages.clear()
                self.memory.return_freed_pages()

    def new_stream(self):
        if not (self._one_queue and self._hardware):
            self._hardware.append(HardwareQueue())
        number = len(self.streams)
        stream = self.streams[16 * number] = Stream(
            self, 16 * number, self._hardware[-1], 0.003 * (number in self._slow)
        )
        return stream

    def is_idle(self):
        return all(stream.is_idle() for stream in self.streams.values())

    def synchronize(self):
        for stream in self.streams.values():
            stream.drain()

    def note_sync(self, what):
        assert self.capture is None, f"{what} is not permitted while a graph is captured"
        self.syncs.append(what)
        if self.forbids_syncs:
            raise RuntimeError(f"called a synchronizing CUDA operation: {what}")

    def call(self, name, arguments):
        self.calls[name] += 1
        try:
            if name not in _NEED_NO_CONTEXT and not getattr(self._thread, "contexts", 0):
                raise Misuse("this thread has no current context")
            if self.fault and name not in ("cuCtxPushCurrent", "cuCtxPopCurrent"):
                return LAUNCH_FAILED
            if self.capture is not None and name in _END_A_CAPTURE:
                raise Misuse("not permitted while a graph is captured")
            return getattr(self, name)(*arguments) or 0
        except Exception as error:
            if self.fault:
                return LAUNCH_FAILED
            self.complaints.append(f"{name}: {error!r}")
            return INVALID_VALUE

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = _CONTEXT

    def cuCtxPushCurrent(self, context):
        assert context == _CONTEXT
        self._thread.contexts = getattr(self._thread, "contexts", 0) + 1

    def cuCtxPopCurrent(self, context):
        self._thread.contexts -= 1

    def cuCtxSynchronize(self):
        self.syncs.append("cuCtxSynchronize")
        self.synchronize()

    def cuEventCreate(self, event, flags):
        self._events.append(None)
        event[0] = len(self._events)

    def cuEventRecord(self, event, stream):
        self._events[event - 1] = self.streams[stream].mark()

    def cuStreamWaitEvent(self, stream, event, flags):
        self.streams[stream].follow(self._events[event - 1])

    def cuStreamQuery(self, stream):
        self.host_waits += 1
        return 0 if self.streams[stream].is_idle() else NOT_READY

    def cuStreamWriteValue32(self, stream, address, value, flags):
        assert (self.memory.kind_at(address, 4), address % 4, flags) == ("device", 0, 0)
        self.streams[stream].enqueue(None, lambda: setattr(c_uint.from_address(address), "value", value))

    def cuStreamBatchMemOp(self, stream, count, array, flags):
        assert (0 < count < 256, flags) == (True, 0)
        ops = [(op.kind, op.flags, op.address, op.value) for op in array[:count]]
        for kind, condition, address, _ in ops:
            assert (kind, condition) in ((_WRITE_64, 0), (_WAIT_64, _AT_LEAST), (_WAIT_64, _EQUAL))
            assert address % 8 == 0
            assert kind == _WRITE_64 or self.memory.kind_at(address, 8) != "imported", "poll locally"

        def run():
            for kind, condition, address, value in ops:
                is_lost = self.memory.kind_at(address, 8) == "imported" and self.broken == "lost flags"
                word, nap = c_uint64.from_address(address), 1e-4
                if kind == _WRITE_64 and not is_lost and not self.fault:
                    word.value = value
                while (
                    kind == _WAIT_64 and (word.value != value if condition else word.value < value) and not self.fault
                ):
                    time.sleep(nap := min(1.5 * nap, 0.005))

        self.streams[stream].enqueue(None, run, lags=True)

    def cuMemAlloc(self, address, nbytes):
        if nbytes > self.most_bytes:
            return OUT_OF_MEMORY
        address[0] = self.memory.allocate(nbytes, "device")

    def cuMemFree(self, address):
        self._release(address, "device")

    def cuMemHostAlloc(self, address, nbytes, flags):
        assert flags & 2, "not mapped into the device"
        address[0] = self.memory.allocate(nbytes, "host")

    def cuMemFreeHost(self, address):
        self._release(address, "host")

    def cuIpcGetMemHandle(self, handle, address):
        ctypes.memmove(handle, self.memory.export(address), 64)

    def cuIpcOpenMemHandle(self, address, handle, flags):
        assert flags == 1, "peer access is not enabled"
        if self.broken == "no peer access":
            return PEER_ACCESS_UNSUPPORTED
        address[0] = self.memory.open(bytes(handle))

    def cuIpcCloseMemHandle(self, address):
        time.sleep(0.02 * (0 in self._slow))
        self._release(address, "imported")

    def cuMemcpyAsync(self, out, source, nbytes, stream):
        assert out and source and nbytes  # noqa: PT018
        kinds = [self.memory.kind_at(address, nbytes) for address in (source, out)]
        name = "Memcpy {}to{}".format(*("H" if kind == "host" else "D" for kind in kinds))
        if kinds[0] == "imported" and self.broken == "stuck copies":
            return self.streams[stream].enqueue(name, self._ended.wait)
        lost = kinds[0] == "imported" and self.broken == "wrong copies"

        def run():
            for address in (source, out):
                self.memory.kind_at(address, nbytes)  # a graph may be replayed after it has been freed
            ctypes.memmove(out, source, nbytes - lost)

        self.streams[stream].enqueue(name, run)

    def cuModuleLoadData(self, module, image):
        self.synchronize()  # as the real one may
        compiled, source = self._compiled[-1]
        assert ctypes.string_at(image, len(compiled.cubin)) == compiled.cubin
        assert (compiled.cubin[:4], compiled.arch) == (b"\x7fELF", "sm_{}{}".format(*self.capability))
        self._modules.append((compiled.name, native.kernel_library(self._folder, compiled.name, source)))
        module[0] = len(self._modules)

    def cuModuleGetFunction(self, function, module, name):
        assert name.decode() == self._modules[module - 1][0]
        function[0] = module

    def cuLaunchKernel(self, function, blocks, grid_y, grid_z, threads, y, z, shared, stream, parameters, extra):
        assert (grid_y, grid_z, y, z, shared, extra) == (1, 1, 1, 1, 0, None)
        assert (blocks >= 1, 1 <= threads <= 256) == (True, True)
        name, library = self._modules[function - 1]
        sizes = (c_int * 32)()
        values = [ctypes.string_at(parameters[i], sizes[i]) for i in range(library.parameter_sizes(sizes))]
        for value in values:
            for word in memoryview(value[: len(value) // 8 * 8]).cast("Q"):
                self.memory.kind_at(word)

        def run():
            if library.launch(min(blocks, 2), (c_char_p * len(values))(*values)):
                raise RuntimeError(f"{name} trapped")

        if (name, self.broken) not in (("signal_peer", "lost flags"), ("peer_copy", "wrong loads")):
            self.streams[stream].enqueue(name, run)

    def cuDeviceGetP2PAttribute(self, value, attribute, source, target):
        assert attribute == 3  # native atomics
        value[0] = self.broken != "no atomics"

    def _release(self, address, kind):
        if not self.is_idle():
            raise Misuse("released memory with work in flight")
        self.memory.release(address, kind)
