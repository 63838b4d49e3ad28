"""The executor for GPU ranks, and its kernels. Reading, compiling and checking a kernel need no GPU."""

from ._all_reduce import all_reduce
from ._nvrtc import Compiled, compile_kernel
from ._sources import KERNELS, KernelError, kernel_source
from .host._scenarios import check_on_host

__all__ = ["KERNELS", "Compiled", "KernelError", "all_reduce", "check_on_host", "compile_kernel", "kernel_source"]
