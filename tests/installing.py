"""For the tests that install packages from an index."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, env=None, **options):
    """Its standard output. It has to succeed, and it does not see the clone through PYTHONPATH."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | (env or {})
    command = list(map(str, command))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=540, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def download(what, *command, **options):
    """A test's first command that needs `what`. If it fails the test is skipped, except in CI."""
    try:
        return run(*command, env={"PIP_RETRIES": "2"}, **options)
    except (AssertionError, subprocess.TimeoutExpired) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"this needs {what}: {str(error).strip().splitlines()[-1]}")


def lend_packages(venv):
    """Let `venv` fall back on the packages of the tests, but for minitp, so that torch is not installed again."""
    (lent := venv / "lent").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "minitp" not in path.name:
            (lent / path.name).symlink_to(path)
    (next(venv.glob("lib/*/site-packages")) / "lent.pth").write_text(f"{lent}\n")
