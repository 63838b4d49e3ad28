"""What test_flag_gemm.py runs in processes of their own: Triton reads TRITON_INTERPRET when it is imported."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch.testing import assert_close

from minitp.p2p.cuda.one_gemm import Tiling, multiply_on_arrival, tiling_for
from tests.helpers import values

SMALL = Tiling(16, 16, 16, warps=1, stages=1)


def interpret():
    multiply(torch.float32, rank=1, shape=(3, 40, 37), n=21, piece_rows=32, transposed=False)
    multiply(torch.float16, rank=2, shape=(3, 33, 16), n=40, piece_rows=16, transposed=True)
    multiply(torch.float32, rank=0, shape=(2, 1, 1), n=1, piece_rows=16, transposed=False)

    out, late = torch.zeros(2, 1), torch.zeros(8, dtype=torch.int64)
    tensors = out, torch.ones(2, 1, 1), torch.ones(1, 1), torch.tensor([[1], [0]], dtype=torch.int32)
    multiply_on_arrival(tensors, 0, 16, SMALL, 1, late.data_ptr(), timeout=1e-5)
    print(json.dumps({"late": late.nonzero().flatten().tolist(), "nan": out.isnan().flatten().tolist()}))


def multiply(dtype, rank, shape, n, piece_rows, transposed):
    """A piece lands only once the GEMM has polled for it, so a tile that does not wait for its own flag reads NaN."""
    from triton.runtime.interpreter import InterpreterBuilder

    size, rows, k = shape
    whole, weight = values(0, *shape, dtype=dtype), values(1, k, n, dtype=dtype)
    weight = weight.T.contiguous().T if transposed else weight
    gathered, out = torch.full_like(whole, torch.nan), torch.zeros(size * rows, n, dtype=dtype)
    arrived, late = torch.zeros(size, -(-rows // piece_rows), dtype=torch.int32), torch.zeros(8, dtype=torch.int64)
    polls, real = [], InterpreterBuilder.create_atomic_rmw

    def poll(builder, op, pointer, *rest):
        owner, piece = divmod((int(pointer.data.item()) - arrived.data_ptr()) // 4, arrived.shape[1])
        polls.append((owner, piece))
        if polls.count((owner, piece)) == 3:
            landed = slice(piece * piece_rows, (piece + 1) * piece_rows)
            gathered[owner, landed], arrived[owner, piece] = whole[owner, landed], 1
        return real(builder, op, pointer, *rest)

    with mock.patch.object(InterpreterBuilder, "create_atomic_rmw", poll):
        multiply_on_arrival((out, gathered, weight, arrived), rank, piece_rows, SMALL, 1, late.data_ptr(), 1.0)
    assert_close(out, (whole.flatten(0, 1).double() @ weight.double()).to(dtype))
    assert list(dict.fromkeys(owner for owner, _ in polls)) == [(rank + step) % size for step in range(size)]
    assert not late.any()


def compile_ahead(major, minor, dtype):
    """The launcher's own call, with the arguments specialised as they would be on that GPU, but not launched."""
    import triton
    from triton.backends.compiler import GPUTarget

    from minitp.p2p.cuda.kernels.flag_gemm import flag_gemm

    capability, dtype, compiled = (int(major), int(minor)), getattr(torch, dtype), []
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    no_gpu = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(no_gpu)
    run = flag_gemm.run
    flag_gemm.run = lambda *args, **options: compiled.append(run(*args, **options | {"warmup": True}))

    out, gathered, weight = (torch.empty(shape, dtype=dtype) for shape in ((2048, 512), (8, 256, 128), (512, 128)))
    tensors = out, gathered, weight.T, torch.empty(8, 1, dtype=torch.int32)
    multiply_on_arrival(tensors, 1, 256, tiling_for(capability, dtype), 132, 2**46, 60.0)
    (kernel,) = compiled
    print(json.dumps({"ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared, "types": kernel.src.signature}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
