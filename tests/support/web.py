"""A real HTTP server on loopback."""

import socket
import threading
from contextlib import contextmanager

import uvicorn


@contextmanager
def serving(asgi):
    """Gives the server's URL. Requests queue on the socket until it has started."""
    server = uvicorn.Server(uvicorn.Config(asgi, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
