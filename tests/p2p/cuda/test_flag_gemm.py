"""The Triton GEMM. The interpreter checks its indexing, and the PTX its ordering. It has no working bfloat16 `dot`."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


def script(tmp_path, interpret, *args):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "TRITON_CACHE_DIR": str(tmp_path)}
    done = python("-m", "tests.p2p.cuda.flag_gemm_scripts", *args, env=environment, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_right_numbers_and_nan_for_a_piece_that_never_comes(tmp_path):
    assert script(tmp_path, True, "interpret") == {"late": [1], "nan": [False, True]}


@pytest.mark.parametrize(
    ("major", "minor", "dtype", "tensor_cores", "most_shared"),
    [(9, 0, "bfloat16", "wgmma.mma_async", 227 * 1024), (8, 9, "float16", "mma.sync", 99 * 1024)],
)
def test_it_compiles_to_tensor_core_code_behind_an_acquire(tmp_path, major, minor, dtype, tensor_cores, most_shared):
    kernel = script(tmp_path, False, "compile_ahead", major, minor, dtype)
    ptx = kernel["ptx"]
    acquire = re.search(r"ld\.global\.sys\.acquire|ld\.acquire\.sys", ptx).start()
    first_load = re.search(r"cp\.async\.cg\.shared\.global .*, 0x10", ptx).start()  # 16 bytes, past the L1 cache
    assert acquire < ptx.index("bar.sync", acquire) < first_load < ptx.index(tensor_cores)
    assert not re.search(r"\.nc\b|\batom\.|ld\.global\.b16", ptx)
    assert kernel["shared"] <= most_shared
    assert (kernel["types"]["late"], kernel["types"]["weight_stride_k"]) == ("i64", "constexpr")
