"""The part of a group by which its ranks agree on each call before any bytes move.

That turns a hang, or wrong numbers, into an error that names the rank.
"""

import time
import zlib
from itertools import zip_longest
from typing import Protocol

import torch.distributed as dist

from .eager import eager
from .errors import RankError, by_text
from .monitor import Monitor
from .sockets import PeerSockets, connect
from .store import StoreExchange

_RETURNED = "returned without making this call"
_LONGEST_WORD = 2048  # macOS buffers 8 KiB


class Exchange(Protocol):
    """Short messages between all ranks. `what` names the call, for an error."""

    def send_to_all(self, message: str, what: str) -> None: ...

    def receive_from_all(self, what: str) -> dict[int, str]: ...


def connect_control(process_group: dist.ProcessGroup | None, monitor: Monitor, timeout: float) -> "Control":
    """Over sockets on one host, and otherwise over torch.distributed's store."""
    if process_group is None or process_group.size() == 1:
        return Control(1, None, monitor, timeout, PeerSockets(0, 1, timeout))
    store = StoreExchange(process_group.get_group_store(), process_group.rank(), process_group.size(), timeout)
    sockets = connect(store)
    return Control(store.size, sockets or store, monitor, timeout, sockets)


class Control:
    """With no `exchange`, every rank is taken to say what this one says."""

    def __init__(
        self, size: int, exchange: Exchange | None, monitor: Monitor, timeout: float, sockets: PeerSockets | None = None
    ) -> None:
        self._size, self._exchange, self._monitor, self.timeout = size, exchange, monitor, timeout
        self.sockets = sockets  # None when the ranks are on several hosts
        self.in_step = True  # False once the ranks can no longer be sure that they are at the same call

    @eager
    def agree(self, call: str, vote: int = 0) -> list[int]:
        """Wait until every rank has named its call, and raise on all if they differ. Returns each rank's vote."""
        return [int(number) for number in self._compare(call, str(vote))]

    def share(self, call: str, text: str) -> list[str]:
        """Like `agree`, with a text from each rank."""
        unsent, received = zlib.compress(text.encode()).hex(), list[str]()
        while True:  # all ranks send before any reads, so a message has to fit in a socket's buffer
            mine, unsent = unsent[:_LONGEST_WORD], unsent[_LONGEST_WORD:]
            words = self._compare(call, mine + "+" * bool(unsent))
            received = [old + new.rstrip("+") for old, new in zip_longest(received, words, fillvalue="")]
            if not any(word.endswith("+") for word in words):
                return [zlib.decompress(bytes.fromhex(each)).decode() for each in received]

    def _compare(self, call: str, vote: str) -> tuple[str, ...]:
        if self._exchange is None:
            return (vote,) * self._size
        if not self.in_step:
            raise RankError("this group cannot communicate after its earlier failure. Start a new run.")
        start, mine = time.monotonic(), f"{vote} {call}"
        try:
            self._exchange.send_to_all(mine, call)
            messages = self._exchange.receive_from_all(call) | {self._monitor.rank: mine}
        except BaseException:
            self.abort()
            raise
        self._monitor.note("main", "wait", "wait for peers", start, time.monotonic())

        if all(message == mine for message in messages.values()):  # the usual case, which has to be quick
            return (vote,) * len(messages)
        votes, calls = zip(*(messages[rank].split(" ", 1) for rank in sorted(messages)), strict=True)
        if len(set(calls)) > 1:
            if _RETURNED in calls:
                self.abort()
            lines = "".join(f"\n  {who}: {text}" for who, text in by_text(dict(enumerate(calls))))
            raise RankError(f"the ranks disagree. All must make the same call, with the same shape and dtype:{lines}")
        return votes

    def announce_return(self) -> None:
        """Say that this rank's function has returned, so that a peer which still expects it need not time out."""
        if self._exchange is not None:
            self._exchange.send_to_all(f"0 {_RETURNED}", "the end of the run")

    def clear_returns(self) -> None:
        """Discard the peers' `announce_return` from the run before."""
        if self._exchange is not None:
            self._exchange.receive_from_all("the start of the run")

    def abort(self) -> None:
        self.in_step = False
        if self.sockets is not None:
            self.sockets.shut_down()
