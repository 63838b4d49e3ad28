"""A whole stand-in machine: every Python process that is started with `environment(...)` sees its GPUs.

So `launch`, the lessons and `minitp doctor` run as they are. Only what they time is made smaller.
"""

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from minitp.analysis.simulator import local
from minitp.course import setup
from minitp.doctor import checks
from minitp.p2p.cuda import probe
from minitp.ranks import timing

from . import installed
from .fake_torch import properties, start_nccl

HERE = Path(__file__).parent
MACHINES = {
    "one T4": {"gpus": 1, "capability": (7, 5)},
    "two with peer access": {"gpus": 2},
    "two without peer access": {"gpus": 2, "capability": (8, 9), "broken": "no peer access"},
    "two that copy wrongly": {"gpus": 2, "capability": (7, 5), "broken": "wrong copies"},
    "eight": {"gpus": 8},
}
_for_good = ExitStack()
drivers = []  # this process's, once it has used CUDA


def environment(folder, **machine):
    path = os.pathsep.join([str(HERE / "site"), str(HERE.parents[1])])
    return {"PYTHONPATH": path, "STAND_IN_MACHINE": json.dumps({"folder": str(folder), **machine})}


def install(folder, gpus, capability=(9, 0), broken=None):
    """CUDA starts when a process first chooses a GPU, as the real one does."""

    def visible():
        return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")

    def set_device(index):
        if not drivers:
            between_gpus = broken if len(visible()) > 1 else None
            options = {"capability": tuple(capability), "broken": between_gpus, "uuid": f"GPU-{visible()[index]}"}
            drivers.append(_for_good.enter_context(installed(folder, index, **options)))
        return drivers[0].device.index

    def init_process_group(backend, *, real=dist.init_process_group, device_id=None, **options):
        if backend == "nccl":
            assert device_id == drivers[0].device
            start_nccl(drivers[0])
        real("gloo", **options)

    vars(torch.cuda).update(
        device_count=lambda: len(visible()),
        set_device=set_device,
        current_device=partial(set_device, 0),
        get_device_properties=lambda index: properties(capability, f"GPU-{visible()[index]}"),
        can_device_access_peer=lambda a, b: broken != "no peer access",
    )
    dist.init_process_group = init_process_group
    assert timing._GPU_CALLS > 1
    timing._GPU_CALLS, probe._PATIENCE = 1, 0.2 if broken == "stuck copies" else probe._PATIENCE
    checks.SCALE, local._WIDTHS["cuda"] = 1, 128
    setup._ON_GPUS = replace(setup._ON_GPUS, tokens=1024, dim=32)
    setup._ON_CPUS = replace(setup._ON_CPUS, dim=64)
