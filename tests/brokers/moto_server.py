"""moto's SQS server on a port of loopback, mended for several clients at once.

As it comes, it loses messages to concurrent requests, and a long poll or a lapsed visibility
timeout can hand out a FIFO group's messages out of order.
"""

import logging
import sys
import threading
import time

from moto.server import create_backend_app
from moto.sqs import models
from werkzeug.serving import run_simple

turn = threading.Condition()
receive, moto = models.SQSBackend.receive_message, create_backend_app("sqs")
now = 0.0  # it stands still for a turn, so that the messages of one answer lapse together
models.unix_time_millis = lambda: now


def poll(backend, name, count, seconds, *rest, **more):
    global now
    until = time.monotonic() + seconds
    while True:
        pending = backend.get_queue(name).pending_messages
        pending -= {message for message in pending if message.visible}
        if (found := receive(backend, name, count, 0, *rest, **more)) or time.monotonic() > until:
            return found
        turn.wait(0.05)
        now = time.time() * 1000


def app(environ, start_response):
    global now
    with turn:
        now = time.time() * 1000
        return moto(environ, start_response)


if __name__ == "__main__":
    models.SQSBackend.receive_message = poll
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple("127.0.0.1", int(sys.argv[1]), app, threaded=True)
