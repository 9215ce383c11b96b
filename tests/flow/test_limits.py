"""A `Limit` is never passed, is nearly used up under a backlog, and is shared fairly."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

import pytest

import thresher
from tests.support.messages import AT_ONCE, Job, Spy, by_key, jobs, refuse_bad
from tests.support.stepper import Stepper
from thresher import Limit
from thresher.stores.queue import leases


@dataclass
class Note:
    n: int


class Service:
    """It records each call's time and its items' weights, by tenant."""

    def __init__(self, clock):
        self.clock, self.calls, self.by_tenant = clock, [], defaultdict(list)

    def handler(self, limits, cls=Job, weigh=None, act=lambda items: None, **options):
        def work(items, batch: thresher.BatchContext):
            call = self.clock.now(), [weigh(item) if weigh else 0 for item in items], cls
            self.calls.append(call)
            self.by_tenant[batch.tenant].append(call)
            act(items)

        work.__annotations__["items"] = list[cls]
        return thresher.batch(work, name=cls.__name__, limits=limits, weigh=weigh, **options)

    def most(self, per, calls=None):
        """The most calls, items and weight in any window."""
        calls = calls or self.calls
        windows = [[w for at, w, _ in calls if start <= at < start + per] for start, *_ in calls]
        counts = [(len(w), sum(map(len, w)), sum(map(sum, w))) for w in windows]
        return tuple(map(max, zip(*counts, strict=True)))


@pytest.mark.parametrize(
    ("limit", "options", "which", "allowed"),
    [
        (Limit("api", calls=4, per=10), {"size": 5}, 0, 4),
        (Limit("api", items=70, per=10), {"size": 50}, 1, 70),
        (Limit("api", items=30, per=10), {"size": 100, "coalesce_by": by_key}, 1, 30),
        (Limit("api", weight=500, per=10), {"size": 40, "weigh": lambda j: 3 + j.n % 9}, 2, 500),
        (Limit("api", calls=9, weight=500, per=10), {"size": 9, "weigh": lambda j: 8}, 2, 500),
    ],
)
def test_within_limits_no_window_has_more_and_a_backlog_uses_nine_tenths(
    make_app, clock, limit, options, which, allowed
):
    service = Service(clock)
    app = make_app(service.handler([limit], concurrency=3, **options))
    app.publish_many(jobs(2_000, keys=1_000), tenant=lambda job: f"t{job.n % 2}")
    Stepper(app).run(99, latency=0.1)
    assert service.most(10)[which] <= allowed
    assert service.most(100)[which] >= 0.9 * 10 * allowed


def test_within_limits_a_call_that_is_slow_to_reach_the_service_counts_for_longer(make_app, clock):
    arrivals = []

    def connect_and_send(items):
        clock.advance(0.5 if len(arrivals) in (0, 6) else 0.01)
        arrivals.append(clock.now())

    app = make_app(Spy(connect_and_send, size=1, limits=[Limit("api", calls=1, per=1)]).handler)
    app.publish_many(jobs(10))
    Stepper(app).run(20)
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    assert len(gaps) == 9
    assert min(gaps) >= 1


def test_work_that_waits_holds_no_lease_and_uses_no_attempt(make_app, clock):
    spy = Spy(size=1, concurrency=5, limits=[Limit("api", calls=2, per=3600)])
    app = make_app(spy.handler)
    app.publish_many(jobs(5))
    (worker := Stepper(app, leases_ahead=True)).run(60)
    worker.heartbeat.renew()
    status = app.status()["work"]
    assert (status.waiting, status.running, status.retrying, status.state) == (3, 0, 0, "ok")
    assert app.drain().handled == 3
    assert {context.attempt for context in spy.contexts} == {1}


def test_retries_and_probes_count(make_app, clock):
    service = Service(clock)
    limit = Limit("api", calls=3, items=40, per=5)
    app = make_app(service.handler([limit], act=refuse_bad, size=32, probe=AT_ONCE))
    app.publish_many(jobs(100, bad=[7, 70]))
    Stepper(app).run(600)
    calls, items, _ = service.most(5)
    assert (calls, len(service.calls) > 15) == (3, True)
    assert items <= 40
    assert (app.status()["Job"].pending, app.dead_letters.count()) == (0, 2)


def test_an_item_heavier_than_the_whole_limit_is_dead_and_says_so(make_app):
    spy = Spy(weigh=lambda job: job.n, limits=[Limit("tokens", weight=5_000)])
    app = make_app(spy.handler)
    app.publish_many([Job(10), Job(5_001), Job(5_000)])
    assert app.drain() == thresher.Drained(handled=2, dead=1)
    [letter] = app.dead_letters.find()
    assert "weighs 5,001, and the limit tokens allows 5,000 in 60 s" in letter.error
    assert (letter.attempts, spy.calls) == (0, [[10], [5_000]])


def test_a_limit_that_a_deploy_adds_holds_for_what_is_queued(open_app, shared_url, clock):
    def fail(items):
        raise ValueError

    old = open_app(shared_url, Spy(fail, name="Job", max_wait=0).handler, clock=clock)
    old.publish_many(jobs(130))
    worker = Stepper(old)
    worker.finish(worker.claim())
    service = Service(clock)
    handler = service.handler([Limit("api", weight=100, per=1)], weigh=lambda job: 10)
    assert open_app(shared_url, handler, clock=clock).drain() == thresher.Drained(handled=130)
    assert service.most(1)[2] == 100


def test_handlers_share_a_limit_and_light_calls_do_not_starve_a_heavy_one(make_app, clock):
    service, limit = Service(clock), Limit("api", weight=100, per=1)
    light = service.handler([limit], Job, lambda job: 3, size=1, concurrency=10)
    app = make_app(light, service.handler([limit], Note, lambda note: 90))
    app.publish_many([*jobs(2_000), *map(Note, range(50))])
    Stepper(app).run(20, latency=0.013)
    assert service.most(1)[2] <= 100
    counts = Counter(cls for *_, cls in service.calls)
    assert min(counts[Note], counts[Job]) >= 8


def test_a_higher_priority_is_first_to_a_limit_across_handlers(make_app, clock):
    service, limit = Service(clock), Limit("api", calls=1, per=1)
    app = make_app(*(service.handler([limit], cls, size=1) for cls in (Job, Note)))
    app.publish_many(jobs(200), priority=-1)
    worker = Stepper(app)
    worker.run(3.5)
    app.publish_many(map(Note, range(200)))
    worker.run(100)
    later = [cls for *_, cls in service.calls[4:]]
    assert later[:9] == [Note] * 9
    assert 8 <= later.count(Job) <= 12


def test_two_limits_that_two_handlers_share_never_stall_them(make_app, clock):
    service = Service(clock)
    limits = [Limit("second", calls=2, per=1), Limit("minute", calls=30, concurrency=1)]
    app = make_app(service.handler(limits, size=1), service.handler(limits[::-1], Note, size=1))
    app.publish_many([*jobs(50), *map(Note, range(50))])
    start = clock.now()
    assert app.drain().handled == 100
    assert (service.most(1)[0], service.most(60)[0]) == (2, 30)
    assert clock.now() - start < 200


def test_with_per_tenant_one_tenants_quota_delays_no_other(make_app, clock):
    service = Service(clock)
    app = make_app(service.handler([Limit("api", calls=2, per_tenant=True)], size=1, max_wait=0))
    app.publish_many(jobs(100), tenant="big")
    worker = Stepper(app)
    worker.run(10)
    app.publish_many(jobs(2), tenant="small")
    worker.run(0.1)
    assert [len(service.by_tenant[tenant]) for tenant in ("big", "small")] == [2, 2]
    worker.run(300)
    assert service.most(60, service.by_tenant["big"])[0] == 2
    assert len(service.by_tenant["big"]) == 12


def test_a_dead_workers_share_of_the_concurrency_comes_back_with_its_lease(make_app, clock):
    spy = Spy(size=1, concurrency=5, max_wait=0, limits=[Limit("api", concurrency=3)])
    app = make_app(spy.handler)
    app.publish_many(jobs(10))
    dying, other = Stepper(app), Stepper(app)
    assert len(list(iter(dying.claim, None))) == 3
    other.run(1)
    assert not spy.calls
    assert app.status()["work"].waits[0].detail == "The limit api has all its calls running."
    clock.advance(30)
    leases.reap(app.runtime.database)
    other.run(1)
    assert sorted(spy.handled) == list(range(10))


def test_what_is_stored_of_a_limit_stays_bounded(open_app, clock):
    spy = Spy(size=1, max_wait=0, limits=[Limit("api", calls=1_000, per=1, per_tenant=True)])
    app = open_app("memory://", spy.handler, clock=clock)
    app.publish_many(jobs(1_500))

    def stored():
        tables = "thresher_limit_uses", "thresher_limit_waiters"
        connection = app.runtime.database._open_reader()
        return sum(connection.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in tables)

    Stepper(app).run(0.9, latency=0.0005)
    assert 0 < stored() <= 110
    clock.advance(120)
    app.runtime.store.purge(["work"])
    assert stored() == 0


def by_weight(job):
    return job.n


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: Limit("api"), "limits nothing"),
        (lambda: Limit("", calls=1), "name"),
        (lambda: Limit("api", calls=0), "calls must be a whole number"),
        (lambda: Limit("api", items=1.5), "items must be a whole number"),
        (lambda: Limit("api", weight=float("nan")), "weight must be a number"),
        (lambda: Limit("api", calls=1, per=0), "per must be seconds"),
        (lambda: Spy(limits=Limit("api", calls=1)), "takes a list"),
        (lambda: Spy(limits=[Limit("api", weight=1)]), "needs weigh="),
        (lambda: Spy(limits=[Limit("a", calls=1), Limit("a", calls=2)]), "Two different limits"),
        (
            lambda: thresher.App(
                [Spy(name=str(n), limits=[Limit("a", calls=n)]).handler for n in (1, 2)]
            ),
            "Two different limits",
        ),
        (
            lambda: Spy(
                limits=[Limit("api", weight=1)], weigh=by_weight, batcher=list, message_type=Job
            ),
            "Limit items or calls",
        ),
        (lambda: Spy(version_by=by_weight), "needs coalesce_by"),
        (lambda: Spy(debounce=5, max_wait=1), "cannot be shorter"),
        (lambda: Spy(debounce=0), "above 0"),
    ],
)
def test_what_makes_no_sense_is_refused(build, error):
    with pytest.raises(thresher.ConfigError, match=error):
        build()
