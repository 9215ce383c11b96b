"""A loopback proxy that puts a server far away."""

import threading
import time

from tests.brokers.proxy import Proxy


class SlowLink(Proxy):
    """Adds about `round_trip` seconds to each round trip. A test may change that at any time."""

    def __init__(self, url, round_trip=0.005):
        super().__init__(url)
        self.round_trip = round_trip
        self._flowing = _Gate(self)


class _Gate(threading.Event):
    """What the proxy waits on before it passes data on, in either direction."""

    def __init__(self, link):
        super().__init__()
        self._link = link
        self.set()

    def wait(self, timeout=None):
        time.sleep(self._link.round_trip / 2)
        return super().wait(timeout)
