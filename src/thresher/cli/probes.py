"""`thresher run --health-port`: `/live` and `/ready`, which answer with a status and no data."""

import socket
import socketserver
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from thresher.core.errors import ConfigError
from thresher.worker.threads import start_thread


@contextmanager
def serving(host: str, port: int, probes: Mapping[str, Callable[[], bool]]) -> Iterator[None]:
    """`probes` says by path whether each passes."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5  # for a client that connects and says nothing

        def do_GET(self) -> None:
            status = HTTPStatus.NOT_FOUND
            if probe := probes.get(self.path.partition("?")[0]):
                status = HTTPStatus.OK if probe() else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response_only(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def send_error(self, code: int, *_: object, **__: object) -> None:
            """The usual page repeats the request, and names Python's version."""
            self.send_response_only(code)
            self.end_headers()

        def log_message(self, *_: object, **__: object) -> None:
            pass

    # Not HTTPServer, which asks DNS for this machine's name before it listens.
    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: object, **__: object) -> None:
            """A client has hung up."""

    try:
        Server.address_family, *_, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        server = Server(address, Handler)  # type: ignore[arg-type]
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --health-port."
        ) from None
    with server:
        start_thread("probes", lambda: server.serve_forever(0.1))
        try:
            yield
        finally:
            server.shutdown()
