"""The stand-in's compiled parts. Each is built once, by whichever rank needs it first."""

import ctypes
import fcntl
import hashlib
import subprocess
from pathlib import Path

from minitp.p2p.cuda.host.runner import HERE as HOST
from minitp.p2p.cuda.host.runner import compiler
from minitp.p2p.cuda.sources import FOLDER

HERE = Path(__file__).parent


def libcuda(folder):
    return _library(folder, (HERE / "libcuda.c").read_text(), "-x", "c", "-Wl,-soname,libcuda.so.1")


def kernel_library(folder, name, source):
    text = f'#include "shim.h"\n{source}\n#define KERNEL {name}\n#include "launcher.h"\n'
    includes = (f"-I{path}" for path in (HERE, HOST, FOLDER))
    options = "-std=c++17", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-gnu-unique", "-pthread"
    return _library(folder, text, "-x", "c++", *options, *includes)


def _library(folder, text, *options):
    path = Path(folder, hashlib.sha256(text.encode()).hexdigest()[:16] + ".so")
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = [compiler(), "-shared", "-fPIC", "-O1", *options, "-", "-o", path]
            subprocess.run(command, input=text, text=True, check=True)
    return ctypes.CDLL(str(path))
