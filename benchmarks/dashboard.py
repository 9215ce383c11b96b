"""Times the dashboard's pages with 30 queues, 200 failing tenants and a million ended messages.

    python -m benchmarks.dashboard [URL]

The URL names an empty store. The default is a temporary SQLite file.
"""

import logging
import sys
import time
from contextlib import closing
from statistics import median
from tempfile import TemporaryDirectory

import httpx

import thresher
from tests.dashboard.crowd import QUEUES, Crowd
from tests.support.web import serving
from thresher.clock import VirtualClock
from thresher.dashboard import create_app, views

PAGES = [
    "/", "/queue?handler=send_webhooks", "/messages", "/messages/discard?state=retrying", "/dead",
    "/ended", "/bundles", "/schedules", "/search?q=shop-007", "/search?q=absent",
]  # fmt: skip


def measure(url: str) -> None:
    crowd = Crowd()
    with closing(thresher.App(crowd.handlers, store=url, schedules=crowd.schedules)) as app:
        app.runtime.clock = VirtualClock(time.time())
        for queue in QUEUES[4:14]:
            crowd.publish(app, queue, 100_000)
            app.drain()
        crowd.go_wrong(app)
        views.REST = 0  # so that no page is spared its counting by the one before
        site = create_app(app, auth=lambda request: True)
        with serving(site) as root, httpx.Client(base_url=root, trust_env=False) as web:
            for page in PAGES:
                times = [web.get(page).raise_for_status().elapsed.total_seconds() for _ in range(5)]
                print(f"{page:<36}{median(times):>8.2f} s", flush=True)


if __name__ == "__main__":
    logging.disable()
    with TemporaryDirectory() as folder:
        measure(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/store.db")
