"""Unix sockets between every two ranks of one host.

They carry what must not wait for torch.distributed: who is about to do what, the P2P layer's signals, and the file
descriptors of shared memory. A socket suits all three. A waiting rank sleeps, the kernel orders memory around each
message on any processor, a dead peer is noticed at once, and nothing is left behind.
"""

import json
import os
import socket
import struct
import tempfile
from contextlib import suppress

from .errors import PeerLost, RankError, timed_out
from .store import START_UP_TIMEOUT, StoreExchange

CHANNELS = 9  # channel 0 for messages; the P2P layer takes two for each of its four streams
_HELLO = struct.Struct("II")  # rank, channel
_LENGTH = struct.Struct("I")
_LONGEST_TEMP_FOLDER = 70  # a socket's whole path may have about 100 bytes


class PeerSockets:
    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.peers = [peer for peer in range(size) if peer != rank]
        self.connections: dict[tuple[int, int], socket.socket] = {}  # by (peer, channel)

    def send(self, peer: int, channel: int, data: bytes, what: str) -> None:
        try:
            self.connections[peer, channel].sendall(data)
        except (TimeoutError, ConnectionError) as error:
            raise self._explained(error, peer, what) from None

    def receive(self, peer: int, channel: int, nbytes: int, what: str) -> bytes:
        data = b""
        try:
            while len(data) < nbytes:
                more = self.connections[peer, channel].recv(nbytes - len(data))
                if not more:
                    raise ConnectionResetError
                data += more
        except (TimeoutError, ConnectionError) as error:
            raise self._explained(error, peer, what) from None
        return data

    def send_to_all(self, message: str, what: str) -> None:
        """Send every peer a short message, without waiting for theirs."""
        data = message.encode()
        for peer in self.peers:
            self.send(peer, 0, _LENGTH.pack(len(data)) + data, what)

    def receive_from_all(self, what: str) -> dict[int, str]:
        """The next message of each peer."""
        messages = {}
        for peer in self.peers:
            (length,) = _LENGTH.unpack(self.receive(peer, 0, _LENGTH.size, what))
            messages[peer] = self.receive(peer, 0, length, what).decode()
        return messages

    def swap_files(self, descriptor: int, what: str) -> dict[int, int]:
        """Give every peer this open file, and take theirs. The caller closes them."""
        theirs = {}
        try:
            for peer in self.peers:
                socket.send_fds(self.connections[peer, 0], [b"f"], [descriptor])
            for peer in self.peers:
                received = socket.recv_fds(self.connections[peer, 0], 1, 1)[1]
                if not received:
                    raise ConnectionResetError
                theirs[peer] = received[0]
        except (TimeoutError, ConnectionError) as error:
            raise self._explained(error, peer, what) from None
        return theirs

    def shut_down(self) -> None:
        """Wake every peer that waits for this rank. What was already sent can still be read."""
        for connection in self.connections.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def __del__(self) -> None:
        for connection in self.connections.values():
            connection.close()

    def _explained(self, error: OSError, peer: int, what: str) -> RankError:
        if isinstance(error, TimeoutError):
            return timed_out([peer], what, self.timeout)
        return PeerLost(f"rank {peer} failed or exited while rank {self.rank} needed it for {what}.")


def connect(exchange: StoreExchange) -> PeerSockets | None:
    """Join the ranks that share `exchange`. Returns None, on all of them, unless they are all on one host."""
    rank, what, patience = exchange.rank, "minitp's start-up", max(exchange.timeout, START_UP_TIMEOUT)
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER else "/tmp"
    # The folder is private to this user, and goes as soon as everyone has connected.
    with tempfile.TemporaryDirectory(prefix="minitp-", dir=parent) as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, "socket"))
        listener.listen(socket.SOMAXCONN)
        listener.settimeout(patience)

        exchange.send_to_all(json.dumps([socket.gethostname(), listener.getsockname()]), what)
        addresses = {peer: json.loads(address) for peer, address in exchange.receive_from_all(what, patience).items()}
        near = all(host == socket.gethostname() and os.path.exists(path) for host, path in addresses.values())
        exchange.send_to_all("near" if near else "far", what)
        if "far" in exchange.receive_from_all(what, patience).values() or not near:
            return None

        sockets = PeerSockets(rank, exchange.size, exchange.timeout)
        for peer in range(rank):
            for channel in range(CHANNELS):
                sockets.connections[peer, channel] = connection = socket.socket(socket.AF_UNIX)
                connection.settimeout(exchange.timeout)
                connection.connect(addresses[peer][1])
                connection.sendall(_HELLO.pack(rank, channel))
        for _ in range((exchange.size - rank - 1) * CHANNELS):
            connection, _address = listener.accept()
            connection.settimeout(patience)
            peer, channel = _HELLO.unpack(connection.recv(_HELLO.size))
            connection.settimeout(exchange.timeout)
            sockets.connections[peer, channel] = connection
    return sockets
