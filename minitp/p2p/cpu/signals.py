"""Signals on the CPU. Each is a message on a socket that only one stream of one peer writes to."""

import struct
import threading
import time
from collections import defaultdict
from select import POLLIN, poll

from ...ranks.sockets import PeerSockets

_TOKEN = struct.Struct("d")  # when it was sent


def channel_of(stream: int, barrier: bool) -> int:
    return 1 + 2 * stream + barrier


class Signals:
    """The signals of one run of a schedule."""

    def __init__(self, sockets: PeerSockets, name: str) -> None:
        self._sockets, self.name = sockets, name
        self._sent_at: defaultdict[tuple[int, int], list[float]] = defaultdict(list)  # by (peer, channel)
        self._lock = threading.Lock()  # both threads may wait for the same sender

    def send(self, peer: int, channel: int) -> None:
        self._sockets.send(peer, channel, _TOKEN.pack(time.monotonic()), self.describe(channel))

    def receive(self, peer: int, channel: int) -> float:
        """Wait for the peer's next signal, and return when it was sent."""
        return _TOKEN.unpack(self._sockets.receive(peer, channel, _TOKEN.size, self.describe(channel)))[0]

    def sent_at(self, peer: int, channel: int, number: int) -> float | None:
        """When the peer sent its signal `number`, counting from 0, or None if it has not yet. Does not wait."""
        with self._lock:
            times = self._sent_at[peer, channel]
            while len(times) <= number and self._has_message(peer, channel):
                times.append(self.receive(peer, channel))
            return times[number] if number < len(times) else None

    def has_read(self, peer: int, channel: int, number: int) -> bool:
        """Whether `sent_at` has taken that signal out of its socket."""
        return number < len(self._sent_at[peer, channel])

    def descriptor(self, peer: int, channel: int) -> int:
        """What to sleep on until a signal comes."""
        return self._sockets.connections[peer, channel].fileno()

    def describe(self, channel: int) -> str:
        return f"a {'signal' if channel % 2 else 'barrier'} in {self.name}"

    def _has_message(self, peer: int, channel: int) -> bool:
        poller = poll()
        poller.register(self.descriptor(peer, channel), POLLIN)
        return bool(poller.poll(0))
