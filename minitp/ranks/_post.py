"""Short messages through torch.distributed's key-value store: slower than the mesh, but they cross hosts."""

from datetime import timedelta

import torch.distributed as dist

from ._errors import timed_out


class StorePost:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._store = store
        self._prefix = f"minitp/{store.add(f'minitp/groups of rank {rank}', 1)}"  # several Groups may share a store
        self._round = 0

    def post(self, message: str, what: str) -> None:
        self._round += 1
        self._store.set(self._key(self._round, self.rank), message)

    def collect(self, what: str, patience: float | None = None) -> dict[int, str]:
        timeout = patience or self.timeout
        keys = {peer: self._key(self._round, peer) for peer in range(self.size) if peer != self.rank}
        try:
            self._store.wait(list(keys.values()), timedelta(seconds=timeout))
        except RuntimeError:
            if late := [peer for peer, key in keys.items() if not self._store.check([key])]:
                raise timed_out(late, what, timeout) from None
        if self._round > 1:  # every peer has posted again, so all have read the round before
            self._store.delete_key(self._key(self._round - 1, self.rank))
        return {peer: self._store.get(key).decode() for peer, key in keys.items()}

    def _key(self, round_number: int, rank: int) -> str:
        return f"{self._prefix}/{round_number}/{rank}"
