"""A small program for each kernel, in which any missing ordering is a data race, and torch's numbers to compare with.

Every program has several rounds on the same buffers, because reuse is where most mistakes show.
"""

from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor

from ....ranks.errors import describe, name_ranks
from ....ranks.sums import sum_partials
from .. import launchers
from ..launchers import DTYPES, MOST_RANKS, TABLE_BYTES, Flags, Launch
from ..sources import KERNELS, KernelError, entry_of, kernel_source
from .runner import Memory, play

_TIMEOUT = 20.0  # seconds that a wait may take: long enough for a busy machine
_LONG = 2 * 2048 + 27  # elements: enough for two blocks in any dtype, and a tail
_LENGTHS = (_LONG, 5, 1, 64)


def check_on_host(source: str, ranks: int = 3) -> None:
    """Run a changed or unchanged kernel on the CPU, with ranks as threads, and compare its results with torch's.

    It keeps the name and parameters of one of `KERNELS`. Raises `KernelError` on a data race, a wait that never ends,
    a stray write or a wrong number. The source is compiled and run as it is: this is no sandbox.
    """
    name = entry_of(source)
    if name not in KERNELS:
        raise ValueError(f"there is no check for a kernel named {name}. Keep one of the names {', '.join(KERNELS)}.")
    if isinstance(ranks, bool) or not isinstance(ranks, int) or not 2 <= ranks <= MOST_RANKS:
        raise ValueError(f"ranks must be from 2 to {MOST_RANKS}, not {ranks!r}.")
    scenario = Scenario(ranks, _TIMEOUT)
    if name == "peer_copy":
        scenario.copies()
    elif name == "reduce":
        scenario.sums()
    elif name.endswith("all_reduce"):
        scenario.all_reduces(name)
    else:
        scenario.passing_along(with_barriers=name == "barrier")
        scenario.running_ahead()
    scenario.check({name: source})


class Scenario:
    def __init__(self, size: int, timeout: float) -> None:
        self.size, self.memory = size, Memory()
        self.launches: list[list[Launch]] = [[] for _ in range(size)]
        tables = [self.memory.put(torch.zeros(TABLE_BYTES, dtype=torch.uint8)) for _ in range(size)]
        self.late = [self.memory.put(torch.zeros(TABLE_BYTES, dtype=torch.uint8)) for _ in range(size)]
        self.flags = [Flags(rank, tables, self.late[rank], timeout) for rank in range(size)]
        self._generator = torch.Generator().manual_seed(0)
        self._expected: list[tuple[int, int, Tensor, str]] = []

    def passing_along(self, with_barriers: bool) -> None:
        """Each rank fills its box, and the next rank reads it."""
        boxes = [self._blank(1024) for _ in range(self.size)]
        for values in self._rounds(4, self.size, 256):
            for rank, (flags, launches) in enumerate(zip(self.flags, self.launches, strict=True)):
                source, reader = (rank - 1) % self.size, (rank + 1) % self.size
                launches.append(launchers.peer_copy(boxes[rank], self.memory.put(values[rank]), 1024))
                launches += [flags.barrier(0)] if with_barriers else [flags.signal(0, reader), flags.wait(source, 0)]
                launches.append(launchers.peer_copy(self.expect(rank, values[source], "a box"), boxes[source], 1024))
                launches += [flags.barrier(0)] if with_barriers else [flags.signal(3, source), flags.wait(reader, 3)]

    def running_ahead(self) -> None:
        """Two streams send several signals before the first is waited for, as in a chunked scatter."""
        for rank, (flags, launches) in enumerate(zip(self.flags, self.launches, strict=True)):
            senders = (1, 1, 1, 2)
            launches += [*(flags.signal(stream, (rank + 1) % self.size) for stream in senders), flags.barrier(1)]
            launches += [flags.wait((rank - 1) % self.size, stream) for stream in senders]

    def copies(self) -> None:
        for nbytes in (0, 1, 15, 16, 17, 700, 16 * 2**10 + 53):
            for out_offset, source_offset in ((0, 0), (3, 3), (15, 15), (0, 4), (5, 0)):
                data = torch.randint(256, (nbytes,), generator=self._generator).to(torch.uint8)
                out = self.expect(0, data, f"a copy from offset {source_offset} to offset {out_offset}", out_offset)
                self.launches[0].append(launchers.peer_copy(out, self.memory.put(data, source_offset), nbytes))

    def sums(self) -> None:
        counts = cycle((self.size, 1, MOST_RANKS, 2, self.size))
        for dtype in DTYPES:
            for length, odd in ((_LONG, None), (_LONG, "out"), (77, "part"), (5, None), (0, None), (64, None)):
                (parts,) = self._rounds(1, next(counts), length, dtype)
                addresses = [self.memory.put(part) for part in parts[:-1]]
                addresses.append(self.memory.put(parts[-1], dtype.itemsize * (odd == "part")))
                what = f"a sum of {len(parts)} parts" + (f" with a misaligned {odd}" if odd else "")
                out = self.expect(0, sum_partials(parts, scale=1 / 3), what, dtype.itemsize * (odd == "out"))
                self.launches[0].append(launchers.reduce(out, addresses, dtype, length, 1 / 3))

    def all_reduces(self, kernel: str) -> None:
        staged = [self._blank(8 * _LONG) for _ in range(self.size)]
        for dtype, length in [*((dtype, _LONG) for dtype in DTYPES), *zip(DTYPES, _LENGTHS, strict=True)]:
            (parts,) = self._rounds(1, self.size, length, dtype)
            for rank, (flags, launches) in enumerate(zip(self.flags, self.launches, strict=True)):
                out = self.expect(rank, sum_partials(parts), "an all-reduce", dtype.itemsize * (rank == 1))
                launches.append(launchers.peer_copy(staged[rank], self.memory.put(parts[rank]), parts[rank].nbytes))
                launches.append(flags.all_reduce(kernel, out, staged, dtype, length))

    def expect(self, rank: int, values: Tensor, what: str, misalign: int = 0) -> int:
        """The address of a buffer that has to end up holding `values`."""
        address = self._blank(values.nbytes, misalign)
        self._expected.append((rank, address, values, what))
        return address

    def check(self, changed: dict[str, str]) -> None:
        used = dict.fromkeys(launch.kernel for launches in self.launches for launch in launches)
        play(changed | {name: kernel_source(name) for name in used if name not in changed}, self.memory, self.launches)
        for rank, address, expected, what in self._expected:
            found = self.memory.get(address, expected)
            wrong = ((found != expected) & ~(found.isnan() & expected.isnan())).nonzero().flatten().tolist()
            if wrong:
                raise KernelError(
                    f"wrong numbers on {name_ranks([rank])}, in {what} of {describe(expected)}: {len(wrong)} differ "
                    f"from torch's. Element {wrong[0]} is {found[wrong[0]].item()}, not {expected[wrong[0]].item()}."
                )

    def _blank(self, nbytes: int, misalign: int = 0) -> int:
        return self.memory.put(torch.full((nbytes,), 0xFF, dtype=torch.uint8), misalign)  # NaN in every dtype

    def _rounds(self, rounds: int, count: int, length: int, dtype: torch.dtype = torch.float32) -> Iterator[Tensor]:
        for _ in range(rounds):
            yield torch.randn(count, length, generator=self._generator, dtype=torch.float64).to(dtype)
