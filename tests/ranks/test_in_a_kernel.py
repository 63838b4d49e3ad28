"""Ranks launched from a real Jupyter kernel."""

import ast
import os
import signal

import pytest
from jupyter_client.manager import KernelManager

from tests.helpers import PATIENCE, eventually, is_running

LAUNCH = """
import os, time, torch, minitp
ranks = minitp.launch(2, device="cpu", timeout=3600)
def start(group):
    minitp.all_gather_matmul(torch.ones(4, 4), [torch.ones(4, 4)], group)  # maps shared memory
    return os.getpid()
print(ranks.run(start))
"""
BLOCK = """
def block(group):
    open(f"blocked {group.rank}", "w").close()
    group.barrier() if group.rank else time.sleep(3600)
ranks.run(block)
"""


class Kernel:
    def __init__(self, folder):
        self.folder, self.temp = folder, folder / "temp"
        self.temp.mkdir()
        self.manager = KernelManager()
        self.manager.start_kernel(cwd=str(folder), env=os.environ | {"TMPDIR": str(self.temp)})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(3 * PATIENCE)

    def run(self, code):
        """What the cell printed, and its error if it had one."""
        text = []

        def collect(message):
            text.append(message["content"].get("text") or message["content"].get("evalue") or "")

        self.client.execute_interactive(code, output_hook=collect, timeout=3 * PATIENCE, stop_on_error=False)
        return "".join(text)

    def launch(self):
        return ast.literal_eval(self.run(LAUNCH))

    def block(self):
        self.client.execute(BLOCK, stop_on_error=False)
        eventually(lambda: len(list(self.folder.glob("blocked *"))) == 2)


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_cells_and_sibling_files_run_in_their_newest_form(kernel):
    kernel.launch()
    (kernel.folder / "sibling.py").write_text("def offset():\n    return 100\n")
    kernel.run("import sibling\nclass Scale(torch.nn.Module):\n    def forward(self, x):\n        return 2 * x")
    use = "print(ranks.run(lambda group: Scale()(group.rank) + sibling.offset()))"
    assert kernel.run(use) == "[100, 102]\n"

    (kernel.folder / "sibling.py").write_text("def offset():\n    return 200\n")
    kernel.run("class Scale(torch.nn.Module):\n    def forward(self, x):\n        return 3 * x")
    assert kernel.run(use) == "[200, 203]\n"

    kernel.run("def broken(group):\n    return 1 / (1 - group.rank)  # a line of the cell")
    error = kernel.run("ranks.run(broken)")
    assert "rank 1 failed" in error
    assert "Cell In[6], line 2, in broken\n    return 1 / (1 - group.rank)  # a line of the cell" in error


@pytest.mark.parametrize("ending", ["interrupt", "restart", "kill"])
def test_nothing_is_left_behind(kernel, ending):
    pids = kernel.launch()
    assert list(kernel.temp.glob("minitp-*"))
    if os.path.isdir("/proc"):  # shared memory that has no name goes with the last process that maps it
        with open(f"/proc/{pids[0]}/maps") as maps:
            shared = [line for line in maps if line.split()[1].endswith("s") and "minitp" in line]
        assert len(shared) == 2
        assert all(line.rstrip().endswith("(deleted)") for line in shared)

    kernel.block()
    if ending == "interrupt":
        kernel.manager.interrupt_kernel()
    elif ending == "restart":
        kernel.manager.restart_kernel(now=True)
    else:
        os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)) and not list(kernel.temp.glob("minitp-*")))

    if ending == "interrupt":
        assert kernel.run("print(ranks.run(lambda group: group.all_reduce(torch.tensor(1)).item()))") == "[2, 2]\n"
    elif ending == "restart":
        kernel.client.wait_for_ready(3 * PATIENCE)
        assert len(kernel.launch()) == 2
