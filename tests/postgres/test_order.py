"""A key keeps its order, whatever the server's settings and however far away a publisher is."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support import own, postgres
from tests.support.messages import Job, Spy, by_key, jobs
from tests.support.processes import eventually
from tests.support.slow_link import SlowLink
from tests.support.working import working


def test_never_stale_when_the_server_rounds_the_floats_that_it_prints(open_app):
    with postgres.new_database() as url:
        [(name,)] = own.run(url, "SELECT current_database()")
        own.run(url, f"ALTER DATABASE {name} SET extra_float_digits = 0")
        spy = Spy(lambda _: time.sleep(0.01), size=20, max_wait=0, concurrency=2, order_by=by_key)
        app = open_app(url, spy.handler)
        for start in range(0, 2000, 50):
            app.publish_many(jobs(50, keys=50, start=start))
        with working(app):
            eventually(lambda: len(spy.handled) >= 2000, timeout=20)
        app.close()
    for key in range(50):
        assert [n for n in spy.handled if n % 50 == key] == list(range(key, 2000, 50))


def test_never_stale_after_a_publish_with_an_id_over_a_slow_link(open_app, quiet_postgres_url):
    spy = Spy(max_wait=0, order_by=by_key)
    near = open_app(quiet_postgres_url, spy.handler)
    with closing(SlowLink(quiet_postgres_url)) as link, working(near), ThreadPoolExecutor() as pool:
        far = open_app(link.url, spy.handler)
        far.publish(Job(0, "slow"), id="0")  # connects while the link is quick
        link.round_trip = 0.4
        publishing, others = pool.submit(far.publish, Job(1, "slow"), id="1"), itertools.count(3)
        while not publishing.done():
            near.publish(Job(n := next(others)))  # with no key, so that it moves no key's clock
            eventually(lambda n=n: n in spy.handled)
        publishing.result()
        near.publish(Job(2, "slow"))
        eventually(lambda: 2 in spy.handled, timeout=20)
    assert [n for n in spy.handled if n < 3] == [0, 1, 2]
