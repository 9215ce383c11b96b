"""A TCP proxy on loopback, so that a test can cut off a server that others share."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, url):
        parts = urlsplit(url)
        self.redirect(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._lock = threading.Lock()
        self._open = True
        self._flowing = threading.Event()
        self._flowing.set()
        login, at, _ = parts.netloc.rpartition("@")
        netloc = f"{login}{at}127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = parts._replace(netloc=netloc).geturl()
        threading.Thread(target=self._accept, daemon=True).start()

    def redirect(self, url):
        """New connections go to this server, as after a failover."""
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port)

    def cut(self):
        """Drop every connection, and each new one until `mend`."""
        with self._lock:
            self._open = False
            while self._sockets:
                _hang_up(self._sockets.pop())

    def mute(self):
        """Keep the connections, but pass nothing on until `mend`."""
        self._flowing.clear()

    def mend(self):
        self._open = True
        self._flowing.set()

    def close(self):
        self.cut()
        self._flowing.set()
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._lock:
                    if not self._open:
                        _hang_up(client)
                        continue
                    server = socket.create_connection(self._target)
                    self._sockets += [client, server]
                    for end in (client, server):  # while no cut can close them
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=_copy, args=(*pair, self._flowing), daemon=True).start()


def _copy(source, target, flowing):
    with suppress(OSError):
        while data := source.recv(2**16):
            flowing.wait()
            target.sendall(data)
    _hang_up(target)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
