"""Symmetric memory on the CPU: one nameless shared file per rank, which every rank maps."""

import errno
import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ...ranks.sockets import PeerSockets
from ..executor import with_room

_SMALLEST = 2**20


class Workspace:
    """It grows to the largest need of any one schedule, and is less than twice that (or 1 MiB)."""

    def __init__(self, sockets: PeerSockets) -> None:
        self._sockets = sockets
        self.arenas: dict[int, Tensor] = {}  # every rank's, as bytes
        self.nbytes = 0

    def reserve(self, needed: int) -> None:
        """Every rank calls this with the same number. An outgrown arena stays mapped while a tensor refers to it."""
        if self.arenas and needed <= self.nbytes:
            return
        nbytes = with_room(needed, _SMALLEST)
        files = {self._sockets.rank: _create(nbytes, self._sockets.size)}
        try:
            files |= self._sockets.swap_files(files[self._sockets.rank], "the set-up of shared memory")
            self.arenas = {
                rank: torch.frombuffer(mmap.mmap(file, nbytes), dtype=torch.uint8) for rank, file in files.items()
            }
            self.nbytes = nbytes
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            held = f", beside the {self.nbytes:,} of each that it maps now" * bool(self.nbytes)
            raise _too_little(
                nbytes, self._sockets.size, f"rank {self._sockets.rank} has no room to map them{held}"
            ) from None
        finally:
            for file in files.values():
                os.close(file)


def _create(nbytes: int, size: int) -> int:
    """A file that has no name, so no crash can leave it behind, and whose pages all exist, so none can raise SIGBUS."""
    free = free_memory()
    if free is not None and nbytes * size > free:
        raise _too_little(nbytes, size, f"only {free:,} bytes are free")
    descriptor = None
    try:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("minitp")  # unlike /dev/shm, not capped at 64 MB in a container
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, nbytes)
        else:
            written = 0
            while written < nbytes:
                written += os.write(descriptor, bytes(min(_SMALLEST, nbytes - written)))
    except OSError as error:
        if descriptor is not None:
            os.close(descriptor)
        free_now = "" if free is None else f", with {free:,} bytes of memory free"
        raise _too_little(nbytes, size, f"the system refused them ({error.strerror}{free_now})") from None
    return descriptor


def _too_little(nbytes: int, size: int, reason: str) -> MemoryError:
    return MemoryError(
        f"async-TP needs {nbytes:,} bytes of shared memory on each of {size} ranks, but {reason}. Use fewer tokens "
        "per call, raise the memory limit, or use stage='ring', which needs none."
    )


def free_memory(root: Path = Path("/")) -> int | None:
    """What Linux could give without killing something: the lesser of the machine's room and the container's."""
    limits = []
    with suppress(OSError, KeyError):
        limits.append(1024 * _numbers(root / "proc/meminfo")["MemAvailable:"])
    with suppress(OSError, KeyError, ValueError):  # memory.max holds "max" where there is no limit
        used = _numbers(root / "sys/fs/cgroup/memory.stat")
        limits.append(int((root / "sys/fs/cgroup/memory.max").read_text()) - used["anon"] - used["shmem"])
    return min(limits, default=None)


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
