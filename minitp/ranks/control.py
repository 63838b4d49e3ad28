"""Before any bytes move, every rank says what it is about to do. That turns a hang or wrong numbers into an error."""

import time
import zlib
from itertools import zip_longest

import torch.distributed as dist

from .errors import RankError, by_text
from .monitor import Ledger
from .sockets import Mesh, connect
from .store import StorePost

_RETURNED = "returned without making this call"
_LONGEST_WORD = 2048  # macOS buffers 8 KiB


class RollCall:
    def __init__(self, process_group: dist.ProcessGroup | None, ledger: Ledger, timeout: float) -> None:
        self._ledger, self.timeout = ledger, timeout
        self.mesh: Mesh | None  # None when the ranks are on several hosts
        self._post: Mesh | StorePost
        self.in_step = True  # False once the ranks can no longer be sure that they are at the same call
        if process_group is None:
            self._post = self.mesh = Mesh(0, 1, timeout)
        else:
            post = StorePost(process_group.get_group_store(), process_group.rank(), process_group.size(), timeout)
            self.mesh = connect(post)
            self._post = self.mesh or post

    def agree(self, call: str, vote: int = 0) -> list[int]:
        """Wait until every rank has named its call, and raise on all if they differ. Returns each rank's vote."""
        return [int(number) for number in self._exchange(call, str(vote))]

    def share(self, call: str, text: str) -> list[str]:
        """Like `agree`, with a text from each rank."""
        unsent, received = zlib.compress(text.encode()).hex(), list[str]()
        while True:  # all ranks send before any reads, so a message has to fit in a socket's buffer
            mine, unsent = unsent[:_LONGEST_WORD], unsent[_LONGEST_WORD:]
            words = self._exchange(call, mine + "+" * bool(unsent))
            received = [old + new.rstrip("+") for old, new in zip_longest(received, words, fillvalue="")]
            if not any(word.endswith("+") for word in words):
                return [zlib.decompress(bytes.fromhex(each)).decode() for each in received]

    def _exchange(self, call: str, vote: str) -> tuple[str, ...]:
        if not self.in_step:
            raise RankError("this group cannot communicate after its earlier failure. Start a new run.")
        start, mine = time.monotonic(), f"{vote} {call}"
        try:
            self._post.post(mine, call)
            messages = self._post.collect(call) | {self._post.rank: mine}
        except BaseException:
            self.give_up()
            raise
        self._ledger.note("main", "wait", "wait for peers", start, time.monotonic())

        if all(message == mine for message in messages.values()):  # the usual case, which has to be quick
            return (vote,) * len(messages)
        votes, calls = zip(*(messages[rank].split(" ", 1) for rank in sorted(messages)), strict=True)
        if len(set(calls)) > 1:
            if _RETURNED in calls:
                self.give_up()
            lines = "".join(f"\n  {who}: {text}" for who, text in by_text(dict(enumerate(calls))))
            raise RankError(f"the ranks disagree. All must make the same call, with the same shape and dtype:{lines}")
        return votes

    def sign_off(self) -> None:
        """Say that this rank's function has returned, so that a peer which still expects it need not time out."""
        self._post.post(f"0 {_RETURNED}", "the end of the run")

    def sign_on(self) -> None:
        """Discard the peers' `sign_off` from the run before."""
        self._post.collect("the start of the run")

    def give_up(self) -> None:
        self.in_step = False
        if self.mesh is not None:
            self.mesh.hang_up()
