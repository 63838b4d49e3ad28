"""Pickled messages over a socket, between the launcher and a process that it started."""

import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("Q")


class Channel:
    """The socket's time-out limits each pause, and not the whole message: a large one is fine while it moves."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        for unsent in (memoryview(_LENGTH.pack(len(data))), memoryview(data)):
            while unsent:
                unsent = unsent[self.socket.send(unsent) :]

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        unread = memoryview(data)
        while unread:
            if not (count := self.socket.recv_into(unread)):
                raise ConnectionResetError
            unread = unread[count:]
        return data
