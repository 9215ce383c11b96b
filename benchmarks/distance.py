"""A loopback proxy that puts PostgreSQL 5 ms away.

It shares the cores with what it measures, so it is one thread that never looks at the bytes.
"""

import select
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from benchmarks.children import killed_afterwards
from benchmarks.proxy import Upstream
from benchmarks.workload import Place

ROUND_TRIP = 0.005


@contextmanager
def far_from(place: Place) -> Iterator[Place]:
    """The same place, reached through the proxy."""
    upstream, parts = Upstream(place.postgres), urlsplit(place.postgres)
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        login, at, _ = parts.netloc.rpartition("@")
        url = parts._replace(netloc=f"{login}{at}127.0.0.1:{listener.getsockname()[1]}").geturl()
        with killed_afterwards(lambda: _Relay(listener, upstream).run()):
            yield replace(place, postgres=url)


class _Relay:
    def __init__(self, listener: socket.socket, upstream: Upstream) -> None:
        self._listener, self._upstream = listener, upstream
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        # When each piece arrives, and where. All take as long, so the first is always due first.
        self._travelling: deque[tuple[float, socket.socket, bytes]] = deque()
        self._arrived: dict[socket.socket, deque[bytes]] = {}  # not yet taken by its receiver

    def run(self) -> None:
        while True:
            # The selector's own timeout would be rounded up to a whole millisecond.
            if select.select([self._selector], [], [], self._timeout())[0]:
                for key, _ in self._selector.select(0):
                    if key.fileobj is self._listener:
                        self._accept()
                    else:
                        self._read(key.fileobj, key.data)
            while self._travelling and self._travelling[0][0] <= time.monotonic():
                _, receiver, data = self._travelling.popleft()
                self._arrived.setdefault(receiver, deque()).append(data)
            for receiver in list(self._arrived):
                self._write(receiver)

    def _timeout(self) -> float | None:
        if self._arrived:  # a receiver's buffer is full, which is rare enough to poll for
            return ROUND_TRIP / 50
        return max(0, self._travelling[0][0] - time.monotonic()) if self._travelling else None

    def _accept(self) -> None:
        client, server = self._listener.accept()[0], self._upstream.connect()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for sender, receiver in [(client, server), (server, client)]:
            sender.setblocking(False)
            self._selector.register(sender, selectors.EVENT_READ, receiver)

    def _read(self, sender: socket.socket, receiver: socket.socket) -> None:
        data = b""  # which stands for the end of the stream
        with suppress(ConnectionError):
            data = sender.recv(1 << 16)
        if not data:  # both sockets close once both have ended, and nothing refers to them
            self._selector.unregister(sender)
        self._travelling.append((time.monotonic() + ROUND_TRIP / 2, receiver, data))

    def _write(self, receiver: socket.socket) -> None:
        pieces = self._arrived[receiver]
        try:
            while pieces:
                if not pieces[0]:
                    receiver.shutdown(socket.SHUT_WR)
                if not pieces[0] or (sent := receiver.send(pieces[0])) == len(pieces[0]):
                    pieces.popleft()
                else:
                    pieces[0] = pieces[0][sent:]
        except BlockingIOError:
            return
        except OSError:  # the receiver has gone
            pass
        del self._arrived[receiver]
