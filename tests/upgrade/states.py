"""Every state in which a release can leave messages, each in a queue of its own.

A state's function runs under the old release, and is given a `writer.Queue`. They run in this
order on one clock, so the slow ones come first. Each checks the old release's tables for what it
set out to store. Today's code imports this file only for the handlers.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import thresher

WAIT = 600  # seconds, for whatever is told to wait


@dataclass
class Job:
    n: int  # counts a queue's messages, as they are published
    key: str
    bad: bool = False
    version: int = 0


class State(NamedTuple):
    write: Callable
    since: int  # the first format that has it
    options: dict


STATES = {}


def state(since=1, **options):
    def add(write, name=None):
        STATES[name or write.__name__] = State(write, since, options)

    return add


def by_key(job):
    return job.key


def as_time(job):
    return datetime(2020, 1, 1, tzinfo=UTC) + timedelta(microseconds=job.version)


def as_number(job):
    return 2**70 + job.version  # a float would make them all equal


def handler(name, act, changed=None):
    """The queue's handler. It calls `act(items, batch, outcome)`."""
    options = {"size": 8, "max_wait": 0, **STATES[name].options, **(changed or {})}
    if "probe" in options:  # these two are built late, because 0.1.0 lacks some of their names
        options["probe"] = options["probe"]()
    if "limits" in options:
        options["limits"] = [thresher.Limit(name, per=WAIT, **options["limits"])]

    @thresher.batch(name=name, **options)
    def work(items: list[Job], batch: thresher.BatchContext, outcome: thresher.Outcome):
        act(items, batch, outcome)

    return work


def refuse_bad(items, *_):
    if any(job.bad for job in items):
        raise ValueError("a bad job")


def poison_bad(items, *_):
    if bad := [job for job in items if job.bad]:
        raise thresher.Poison(*bad)


def raising(error, when=lambda items: True):
    def act(items, *_):
        if when(items):
            raise error

    return act


def retry_first(items, outcome):
    outcome.retry(items[0], WAIT)


class TooManyRequests(Exception):
    status_code = 429


ORDERED, COALESCED = {"order_by": by_key}, {"coalesce_by": by_key}

# Suspects, outages and whatever else takes time


@state(**ORDERED)
def lone_suspect(q):
    q.publish(bad=[0])
    q.work_until("batches", "state=suspect")
    q.work(5)


@state(since=2, **ORDERED)
def singled_out_suspect(q):
    q.publish(16, keys=4, bad=[1])
    q.work(5)
    q.publish(4, keys=4)
    q.work(30)
    q.check("batches", "state=suspect")
    q.check("batches", "singled_out_at")
    q.check("messages", "state=blocked")


@state(since=2, **COALESCED, debounce=WAIT, max_wait=10 * WAIT)
def debounced(q):
    q.publish(6, keys=2)
    q.clock.advance(2 * WAIT)  # which also ages the suspects, so an age that starts over shows
    q.publish(2, keys=2)
    q.work(1)
    q.check("messages", "state=blocked")


@state(**ORDERED)
def crashed_suspect(q):
    q.publish(3)
    while not q.holds("batches", "state=suspect"):
        q.crash()
    q.check("batches", '"solo"' if q.format == 1 else '"crashes"')


@state(**ORDERED)
def down(q):
    q.act = raising(ConnectionError("refused"))
    q.publish(80, keys=60, tenant="a")
    q.work(80)
    assert q.app.status()["down"].state == "down"


@state()
def down_for_all_tenants(q):
    q.act = raising(ConnectionError("refused"))
    for tenant in "abcde":
        q.publish(3, tenant=tenant)
    q.work(5)
    q.check("queues", "ConnectionError")


@state(since=2, **ORDERED)
def transient_suspect(q):
    q.act = raising(ConnectionError("refused"), lambda items: any(job.bad for job in items))
    q.publish(12, keys=4, bad=[2])
    q.work(5)
    q.check("batches", "state=suspect")


@state(**COALESCED)
def coalesced_suspect(q):
    q.publish(9, keys=3, bad=[7])
    q.work_until("batches", "state=suspect")


@state(since=2, probe=lambda: thresher.Probe.none(attempts=1, retry_for=3600))
def suspect_batch(q):
    q.publish(4, bad=[1])
    q.work_until("batches", "state=suspect")


@state(**ORDERED)
def woken_suspect(q):
    q.publish(2, bad=[0])
    q.work_until("batches", "state=suspect")
    q.publish(key="other")
    while not q.handled:
        q.call()
    q.check("batches", "state=suspect awaits=None", since=2)


@state(**ORDERED)
def leased_suspect(q):
    q.publish(3, bad=[0])
    q.work_until("batches", "state=suspect")
    assert q.abandon().lease.batch.suspect


@state(**ORDERED)
def leased_canary(q):
    q.act = raising(ConnectionError("refused"))
    q.publish(40, keys=20)
    while (call := q.claim()).lease.kind.name not in ("CANARY", "SCOUT"):
        q.call(call)


# Guessed limits


@state(**ORDERED)
def guessed_size_limit(q):
    q.act = raising(ValueError("too large"), lambda items: len(items) > 3)
    q.publish(60, keys=20)
    while len(q.handled) < 20:
        q.call()
    q.check("scopes", "size_limit", since=2)


@state(**ORDERED)
def guessed_rate_limit(q):
    q.publish(30, keys=10)
    q.call()
    q.act = raising(TooManyRequests())
    q.call()
    q.call()
    q.check("scopes", "throttle", since=2)


# Batches that wait for another call


@state(since=2, **ORDERED)
def canary(q):
    q.act = raising(ConnectionError("refused"))
    q.publish(40, keys=20)
    q.work_until("batches", 'state=waiting "canary":true')


@state(**ORDERED)
def probing(q):
    q.publish(12, keys=6, bad=[5])
    while not q.handled:
        q.call()
    q.check("batches", '"probing":true')


@state(**COALESCED, probe=thresher.Probe.individually)
def probing_one_by_one(q):
    q.publish(12, keys=6, bad=[10])
    while not q.handled:
        q.call()
    q.check("batches", '"probing":true')


@state(**ORDERED)
def leased_probe_step(q):
    q.publish(12, keys=6, bad=[5])
    while not q.handled:
        q.call()
    while not (call := q.claim()).lease.batch.probing:
        q.call(call)


@state(**ORDERED)
def crashed_batch(q):
    q.publish(12, keys=3)
    q.crash()
    q.work_until("batches", 'state=waiting ("solo":true|"crashes":1)')


@state(**ORDERED)
def retrying(q):
    q.publish(12, keys=3, bad=[4])
    q.call()
    q.check("batches", '"failures":1')


@state(**ORDERED, rules=[thresher.On(ValueError).retry(WAIT, WAIT)])
def retrying_by_rule(q):
    q.publish(12, keys=3, bad=[4])
    q.work(1)
    q.check("batches", '"failures":1')


@state(**ORDERED)
def retry_later(q):
    q.act = raising(thresher.RetryLater(WAIT))
    q.publish(12, keys=3, tenant="a")
    q.call()
    q.check("scopes", "paused_until")


@state()
def retry_later_for_all(q):
    q.act = raising(thresher.RetryLater(WAIT, all_scopes=True))
    q.publish(3, tenant="a")
    q.call()
    q.publish(3, tenant="b")
    q.check("queues", "paused_until")


@state(**ORDERED)
def outcome_retry(q):
    q.act = retry_first
    q.publish(20)
    q.work(1)
    q.check("messages", "state=blocked")


@state(**COALESCED)
def coalesced_outcome_retry(q):
    q.act = retry_first
    q.publish(3)
    q.call()


# Rows in no batch


@state()
def ready(q):
    q.publish(10, headers={"by": "é"})
    q.publish(10, tenant="a", expires_in=86_400)


@state(**ORDERED, group_by=lambda job: job.key < "k2")
def ordered(q):
    q.publish(30, keys=4, tenant="a")
    q.call()
    q.publish(10, keys=4)


@state(**COALESCED)
def coalesced(q):
    q.publish(30, keys=12)


@state(**ORDERED)
def scheduled(q):
    q.publish(6, keys=2, delay=WAIT)


@state()
def expiring(q):
    q.publish(2, expires_in=WAIT)


@state(since=2, **ORDERED, size=1)
def priorities(q):
    q.publish(4, keys=4)
    q.publish(key="low", priority=-1)
    q.publish(key="high", priority=5)
    q.publish(key="k2", priority=3)  # which takes the older row of its key along


@state(since=2, **ORDERED, size=2)
def priorities_half_drained(q):
    q.publish(20, keys=4, bad=[1])
    q.publish(2, keys=2, priority=3)
    q.work_until("batches", "state=suspect priority=3")
    q.publish(8, keys=4, priority=7)
    q.publish(4, keys=4, priority=-2)
    q.work(0.01, most_calls=1)
    q.publish(4, keys=2, tenant="a")
    q.check("messages", "ordered=2")
    q.check("messages", "ordered=1")


# What is remembered beside the messages


@state()
def ids(q):
    q.publish(id="handled")
    q.call()
    q.publish(id="pending", delay=WAIT)


@state(**COALESCED)
def dead_letters(q):
    q.act = poison_bad
    for name in ("plain", "redacted", "hidden", "superseded"):
        q.publish(key=name, id=name, bad=range(4), tenant="a", headers={"by": "é"})
    q.work(1)
    q.publish(key="superseded", tenant="a")
    q.work(1)
    q.check("dead", "hidden=1", since=2)


def on_dead_letter(letter):
    if letter.id == "hidden":
        raise RuntimeError("the hook is broken")
    if letter.id == "redacted":
        return replace(letter, message=replace(letter.message, key="[redacted]"))
    return letter


def versions(q):
    q.publish(key="handled", version=5)
    q.call()
    for version in (2, 3, 1):
        q.publish(key="pending", version=version)
    q.check("versions", "handled")


state(since=2, **COALESCED, version_by=as_time)(versions, "time_versions")
state(since=2, **COALESCED, version_by=as_number)(versions, "number_versions")


@state(since=2, limits={"calls": 2})
def used_calls(q):
    q.publish(20)
    q.work(1)
    q.check("limit_waiters", "used_calls")


@state(since=2, limits={"items": 5, "per_tenant": True})
def used_items(q):
    q.publish(8, tenant="a")
    q.work(1)


@state(since=2, limits={"weight": 10}, weigh=lambda job: 2.5)
def used_weight(q):
    q.publish(6)
    q.work(1)


@state(since=2)
def paused(q):
    q.publish(3)
    q.app.pause("paused")


@state(since=2)
def paused_tenant(q):
    q.publish(3, tenant="a")
    q.app.pause("paused_tenant", "a")


def schedules():
    return [thresher.Every(WAIT, Job(-1, "every")), thresher.Cron("0 0 1 1 *", Job(-2, "cron"))]


@state(since=2)
def ticks(q):
    q.reopen(schedules=schedules())
    q.app.drain()


@state(since=2)
def requests(q):
    def ask(**options):
        [job] = q.jobs(bad=options.pop("bad", ()))
        with suppress(TimeoutError):
            q.app.request(job, timeout=0.001, **options)
        q.reopen()  # which waits until the message is stored
        return job

    def reply(items, outcome):
        poison_bad(items)
        for job in items:
            outcome.reply(job, f"old reply to {job.n}")

    q.act = reply
    ask(id="unread")
    ask()
    ask(id="died", bad=[2])
    q.work(1)
    ask(id="pending")
    ask(id="with spaces ?", tenant="a b")
    ask(id="twice")
    q.published.remove(ask(id="twice"))
    ask()
    q.check("messages", r"token=\?")


# Leases whose worker died


@state(**ORDERED)
def leased(q):
    q.publish(20, keys=2)
    q.abandon()
    q.check("leases", r"unmarked=\[", since=2)


@state(**COALESCED)
def leased_coalesced(q):
    q.publish(6, keys=3)
    q.abandon()
    q.publish(3, keys=3)


@state(**ORDERED)
def lost_lease(q):
    q.publish(20, keys=2)
    q.crash()


@state(since=2, size=2)
def leased_ahead(q):
    q.publish(40)
    q.new_worker(leases_ahead=True)
    while not q.holds("leases", "ahead=1 call_count=[2-9]"):
        q.call(leasing=True)


@state(since=2, limits={"concurrency": 1})
def leased_under_a_limit(q):
    q.publish(12)
    q.abandon()
    q.check("leases", r"accounts=\[")
