"""A loopback proxy that counts the points where PostgreSQL's clients wait for an answer."""

import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Self
from urllib.parse import quote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict

WAITS = (b"S", b"H", b"Q")  # the protocol's Sync, Flush and simple Query


class Upstream:
    """The server that a URL leads to."""

    def __init__(self, url: str) -> None:
        with psycopg.connect(url) as connection:
            self._host, self._port = connection.info.host, connection.info.port

    def connect(self) -> socket.socket:
        if self._host.startswith("/"):
            upstream = socket.socket(socket.AF_UNIX)
            upstream.connect(f"{self._host}/.s.PGSQL.{self._port}")
        else:
            upstream = socket.create_connection((self._host, self._port))
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return upstream


class CountingProxy(ThreadingTCPServer):
    """Connect to its `url` in place of the given one, and read `trips`."""

    daemon_threads = True

    def __init__(self, url: str) -> None:
        self.upstream = Upstream(url)
        super().__init__(("127.0.0.1", 0), _Relay)
        host, port = self.server_address
        settings = conninfo_to_dict(url, host=host, hostaddr=host, port=port)
        settings |= {"sslmode": "disable", "gssencmode": "disable"}  # it must read the messages
        self.url = f"postgresql://?{urlencode(settings, quote_via=quote)}"
        self.trips = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def count_trip(self) -> None:
        with self._lock:
            self.trips += 1


class _Relay(StreamRequestHandler):
    server: CountingProxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with self.server.upstream.connect() as upstream, suppress(ConnectionError):
            threading.Thread(target=self._answer, args=(upstream,), daemon=True).start()
            upstream.sendall(self._read_body())  # only the first message has no type
            last = b""
            while kind := self.rfile.read(1):
                if kind in WAITS and (kind, last) != (b"H", b"S"):  # those two share one wait
                    self.server.count_trip()
                last = kind
                upstream.sendall(kind + self._read_body())

    def _read_body(self) -> bytes:
        length = self.rfile.read(4)  # which counts itself
        return length + self.rfile.read(max(0, int.from_bytes(length) - 4))

    def _answer(self, upstream: socket.socket) -> None:
        with suppress(OSError):  # the client has gone
            while data := upstream.recv(1 << 16):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
