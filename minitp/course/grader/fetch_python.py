"""`python fetch_python.py 3.12 FOLDER` installs that Python from conda-forge. The autograder's setup.sh runs it.

It runs alone, on whatever Python 3 the container came with, and needs only py-rattler: conda's installer as a library.
"""

import asyncio
import os
import sys


async def fetch(version: str, folder: str) -> None:
    from rattler import VirtualPackage, install, solve

    packages = await solve(["conda-forge"], [f"python {version}.*"], virtual_packages=VirtualPackage.detect())
    await install(packages, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(*sys.argv[1:]))
    # Skip the interpreter's shutdown: one of rattler's threads may still want the GIL, and that aborts the process.
    os._exit(0)  # https://github.com/PyO3/pyo3-async-runtimes/issues/40
