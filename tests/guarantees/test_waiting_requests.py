"""A crowd of requests that only wait costs little, and holds back no other."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import thresher
from tests.support.messages import Spy, jobs
from thresher import requester
from thresher.stores.queue import replies


@dataclass
class Quick:
    n: int


def test_a_crowd_sits_out_polls_and_still_gets_its_replies(open_app, shared_url, monkeypatch):
    @thresher.handler
    def double(quick: Quick):
        return 2 * quick.n

    app = open_app(shared_url, Spy(max_wait=0).handler, double)
    lookups, collect, now, sleep = Counter(), replies.collect, [0.0], requester.time.sleep

    def counted(tx, requests):
        lookups[int(now[0])] += len(requests)
        return collect(tx, requests)

    def pass_time(seconds):
        now[0] += seconds
        sleep(0.0001)

    monkeypatch.setattr(replies, "collect", counted)
    monkeypatch.setattr(
        requester, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=pass_time)
    )

    async def ask():
        crowd = asyncio.gather(*(app.request_async(job, timeout=1e6) for job in jobs(1_000)))
        while now[0] < 4:
            await asyncio.sleep(0.01)
        quick = asyncio.ensure_future(app.request_async(Quick(2), timeout=1e6))
        while not quick.done():
            await asyncio.to_thread(open_app(shared_url, double).drain)
        assert (quick.result(), crowd.done()) == (4, False)
        await asyncio.to_thread(app.drain)
        assert await crowd == [None] * 1_000

    asyncio.run(ask())
    assert 0 < lookups[3] <= 1.1 * requester.LOOKUPS_PER_SECOND
