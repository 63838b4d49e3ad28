"""All-reduce in a single kernel."""

import zlib

import torch
from torch import Tensor

from ...ranks import Group
from ...ranks.errors import describe
from .device import CudaDevice
from .executor import cuda_executor
from .gpu import Stream
from .launchers import DTYPES
from .sources import entry_of

_ONE_SHOT, _TWO_SHOT = "one_shot_all_reduce", "two_shot_all_reduce"
_ONE_SHOT_BYTES = 256 * 2**10  # an estimate of where a third meeting starts to cost less than the extra bytes


def all_reduce(x: Tensor, group: Group, source: str | None = None) -> Tensor:
    """The sum of every rank's `x`, with the same bits on all. For GPU ranks; not differentiable.

    `source` is the text of the one-shot or the two-shot kernel, changed or not. None chooses by size.
    """
    executor = cuda_executor(group, "cuda.all_reduce")
    x = group.checked(x)
    if x.dtype not in DTYPES:
        raise ValueError(f"x is {describe(x)}, but must be float64, float32, bfloat16 or float16.")
    kernel = _ONE_SHOT if group.size <= 2 or x.nbytes <= _ONE_SHOT_BYTES else _TWO_SHOT
    if source is not None and (kernel := entry_of(source)) not in (_ONE_SHOT, _TWO_SHOT):
        raise ValueError(f"the kernel must keep the name and parameters of {_ONE_SHOT} or {_TWO_SHOT}, not {kernel}.")
    with executor.gpu.current():
        executor.gpu.load(kernel, source)
    group.control.agree(
        f"{kernel}({describe(x)})" + (f" with source {zlib.crc32(source.encode()):08x}" if source else "")
    )
    out = torch.empty_like(x, memory_format=torch.contiguous_format)

    def schedule(dev: CudaDevice) -> None:
        staged = dev.symmetric_like(x).local
        everyones = dev.workspace.addresses(staged)

        def launch(stream: Stream) -> None:
            dev.gpu.launch(stream, dev.flags.all_reduce(kernel, out.data_ptr(), everyones, x.dtype, x.numel()), source)

        dev.main.copy(staged, x)
        dev.custom(dev.main, launch)  # the kernel has its own barriers
        dev.pulled = (dev.size - 1) * x.nbytes if kernel == _ONE_SHOT else 2 * (dev.size - 1) * x.nbytes // dev.size

    schedule.__name__ = kernel
    executor.run_agreed(schedule)
    return out
