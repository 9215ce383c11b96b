import asyncio
import signal
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from queue import SimpleQueue
from zoneinfo import ZoneInfo

import pytest

import thresher
from tests.support.messages import Job, Spy
from tests.support.processes import THRESHER, eventually
from tests.support.ticking import ticker_of
from tests.support.working import working
from thresher import ConfigError, Cron, Every, StoreError
from thresher.clock import VirtualClock
from thresher.stores.queue import publish
from thresher.stores.queue.schedules import ScheduleStatus
from thresher.testing import Sandbox
from thresher.worker import ticker

OSLO = ZoneInfo("Europe/Oslo")
DAY = 86_400
START = datetime(2026, 1, 1, tzinfo=UTC)


@dataclass
class Tick:
    at: datetime


def tick(at):
    return Tick(at)


def recorder(seen, name="record"):
    @thresher.batch(max_wait=0, name=name)
    def record(ticks: list[Tick]):
        seen.extend(tick.at for tick in ticks)

    return record


def seconds(times):
    return [(at - START).total_seconds() for at in times]


def play(clock, duration, *apps, step=10):
    """Each app has one worker. They look in turn, and the next step begins with another."""
    workers = [ticker_of(app) for app in apps]
    for turn in range(duration // step + 1):
        clock.advance(step * bool(turn))
        for worker in workers:
            worker.step()
        workers.append(workers.pop(0))


def rows(app):
    with app.runtime.database.read() as tx:
        return tx.run("next_ticks", keys=[timer.key for timer in app.runtime.timers])


@pytest.fixture
def clock():
    return VirtualClock(START.timestamp())


@pytest.fixture
def deploy(open_app, shared_url, clock):
    return lambda handlers, *schedules: open_app(
        shared_url, *handlers, clock=clock, schedules=schedules
    )


def test_three_workers_publish_each_tick_once(project, shared_url):
    project.env["THRESHER_STORE"] = shared_url
    project.write(
        "ticking.py",
        """
        import os, time
        from dataclasses import dataclass
        from pathlib import Path
        import thresher

        @dataclass
        class Tick:
            at: float

        def tick(at):
            with open("makers", "a") as file:
                print(at.timestamp(), os.getpid(), file=file)
            # No worker returns before all three have made the same tick, so they race for it.
            while Path("makers").read_text().count(f"{at.timestamp()} ") < 3:
                if time.time() > at.timestamp() + 0.2:
                    break
                time.sleep(0.002)
            return Tick(at.timestamp())

        @thresher.handler
        def record(tick: Tick):
            with open("ticks", "a") as file:
                print(tick.at, file=file)

        app = thresher.App([record], schedules=[thresher.Every(0.25, tick)])
        """,
    )

    def made():
        return [line.split()[0] for line in project.lines("makers")]

    def raced_for():
        ticks = made()
        return {at for at in ticks if ticks.count(at) == 3} & set(project.lines("ticks"))

    process = project.start(*THRESHER, "run", "ticking:app", "--processes", "3")
    eventually(lambda: len(raced_for()) >= 4)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0
    assert project.thresher("run", "ticking:app", "--drain").returncode == 0
    ticks = project.lines("ticks")
    assert len(ticks) == len(set(ticks))
    gaps = [(later - at) / 0.25 for at, later in pairwise(sorted(map(float, ticks)))]
    assert gaps == pytest.approx([round(gap) for gap in gaps], abs=0.001)


def test_after_an_hour_with_no_worker_one_tick_is_published(deploy, clock):
    for schedule in (Every(60, tick), Cron("* * * * *", tick)):
        seen, start = [], clock.now() - START.timestamp()
        apps = [deploy([recorder(seen)], schedule) for _ in range(3)]
        play(clock, 180, *apps)
        clock.advance(3630)
        play(clock, 30, *apps)
        apps[0].drain()
        assert [at - start for at in seconds(seen)] == [60, 120, 180, 3780, 3840]


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        ((2026, 3, 28), ["03-28 02:30 +0100", "03-29 03:00 +0200", "03-30 02:30 +0200"]),
        ((2026, 10, 24), ["10-24 02:30 +0200", "10-25 02:30 +0200", "10-26 02:30 +0100"]),
    ],
)
def test_a_daily_time_runs_once_on_the_days_that_the_clocks_change(deploy, clock, day, expected):
    clock.advance(datetime(*day, tzinfo=UTC).timestamp() - clock.now())
    seen = []
    app = deploy([recorder(seen)], Cron("30 2 * * *", tick, tz="Europe/Oslo"))
    for _ in range(52):  # new workers every hour, so some begin inside the repeated hour
        play(clock, 3600, app, app, app, step=1200)
    app.drain()
    assert [f"{at:%m-%d %H:%M %z}" for at in seen] == expected


@pytest.mark.parametrize(
    "expression", ["30 2 * * *", "0,30 1-3 * * *", "*/20 * * * *", "5 * * * *"]
)
@pytest.mark.parametrize("day", [(2026, 3, 29), (2026, 10, 25)])
def test_ticks_are_the_same_from_wherever_they_are_counted(expression, day):
    cron, midnight = Cron(expression, tick, OSLO), datetime(*day, tzinfo=OSLO).timestamp()
    ticks = [cron.tick_after(midnight - DAY)]
    while ticks[-1] < midnight + 2 * DAY:
        ticks.append(cron.tick_after(ticks[-1]))
    for now in range(int(midnight), int(midnight) + 6 * 3600, 300):
        assert cron.tick_after(now) == min(at for at in ticks if at > now)
        assert cron.latest_tick(ticks[0], now) == max(at for at in ticks if at <= now)
    if expression == "5 * * * *":
        assert {later - at for at, later in pairwise(ticks)} == {3600}


def test_the_last_of_ten_years_of_missed_minutes_is_found():
    now = START.timestamp() + 3650 * DAY
    assert Cron("* * * * *", tick).latest_tick(START.timestamp(), now + 59) == now


def test_a_schedule_that_is_removed_stops_and_is_forgotten(deploy, clock):
    seen = []
    old = deploy([recorder(seen)], Every(60, tick), Every(100 * DAY, tick))
    play(clock, 60, old)
    new = deploy([recorder(seen)], Every(100 * DAY, tick))
    play(clock, 600, new)
    new.drain()
    assert (seconds(seen), len(rows(old))) == ([60], 2)
    clock.advance(200 * DAY)
    new.drain()
    assert (seconds(seen), len(rows(old))) == ([60, 200 * DAY], 1)


def test_a_tick_and_its_message_commit_together(deploy, clock, monkeypatch):
    seen, insert = [], publish.begin_insert
    app = deploy([recorder(seen)], Every(60, tick))
    worker = ticker_of(app)
    clock.advance(60)

    def fail(tx, drafts):
        insert(tx, drafts)()
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(publish, "begin_insert", fail)
        with pytest.raises(StoreError):
            worker.step()
    assert app.status()["record"].pending == 0
    worker.step()
    app.drain()
    assert seconds(seen) == [60]


def test_ticks_follow_the_servers_clock(open_app, postgres_url, monkeypatch):
    app = open_app(postgres_url, Spy().handler, schedules=[Every(3600, Job(1))])
    app.drain()
    tomorrow = app.runtime.clock.now() + DAY
    monkeypatch.setattr(app.runtime.clock, "now", lambda: tomorrow)
    assert app.drain().handled == 0


def test_old_and_new_workers_give_each_handler_each_tick_once(deploy, clock):
    kept, added = [], []
    old = deploy([recorder(kept)], Every(60, lambda at: Tick(at)))
    play(clock, 90, old)
    new = deploy([recorder(kept), recorder(added, "added")], Every(60, lambda t: Tick(at=t)))
    play(clock, 150, old, new)
    new.drain()
    assert (seconds(kept), seconds(added)) == ([60, 120, 180, 240], [120, 180, 240])


def test_a_name_keeps_a_schedule_whose_message_changes(deploy, clock):
    spy = Spy()
    old = deploy([spy.handler], Every(60, Job(1), name="sweep"))
    new = deploy([spy.handler], Every(60, lambda at: Job(2), name="sweep"))
    play(clock, 180, old, new, step=60)
    new.drain()
    assert spy.handled == [2, 1, 2]


def test_a_changed_expression_makes_up_for_no_earlier_time(deploy, clock):
    seen = []
    play(clock, 12 * 3600, deploy([recorder(seen)], Cron("0 3 * * *", tick)), step=3600)
    new = deploy([recorder(seen)], Cron("0 9 * * *", tick))
    play(clock, DAY, new, step=3600)
    new.drain()
    assert seconds(seen) == [3 * 3600, DAY + 9 * 3600]


def test_two_apps_on_one_store_keep_their_own_ticks(deploy, clock):
    ours, theirs, shared = [], [], Spy()
    one = deploy([recorder(ours, "ours"), shared.handler], Every(60, lambda at: Tick(at)))
    two = deploy(
        [recorder(theirs, "theirs"), shared.handler],
        Every(60, lambda at: Tick(at)),
        Every(60, lambda at: Job(7)),
    )
    play(clock, 120, one, two, step=60)
    one.drain()
    two.drain()
    assert (seconds(ours), seconds(theirs), shared.handled) == ([60, 120], [60, 120], [7, 7])


def test_schedules_that_differ_in_any_way_all_run(make_app, clock):
    spy = Spy()
    schedules = [Every(60, Job(1)), Every(120, Job(1)), Every(60, Job(2))]
    schedules += [Every(120, lambda at: Job(3), tenant=tenant) for tenant in "ab"]
    app = make_app(spy.handler, schedules=schedules)
    play(clock, 120, app, step=60)
    app.drain()
    calls = zip(spy.contexts, spy.calls, strict=True)
    assert {c.tenant: sorted(n) for c, n in calls} == {None: [1, 1, 1, 2, 2], "a": [3], "b": [3]}


def test_a_drain_publishes_what_is_due_as_it_starts(make_app, clock):
    spy = Spy(lambda items: clock.advance(100), timeout=1000)
    app = make_app(spy.handler, schedules=[Every(60, Job(1)), Every(60, lambda at: Job(2))])
    assert app.drain().handled == 0
    clock.advance(600)
    assert app.drain().handled == 2


def test_status_gives_the_next_tick_once_a_worker_has_run(make_app):
    schedules = [Every(timedelta(hours=1), Job(1), tenant="a"), Cron("30 2 * * fri", tick, OSLO)]
    app = make_app(Spy().handler, recorder([]), schedules=schedules)
    assert [status.next_tick for status in app.runtime.status().schedules] == [None, None]
    app.drain()
    assert app.runtime.status().schedules == [
        ScheduleStatus("Job every 3600 s for tenant a", ("work",), START + timedelta(hours=1)),
        ScheduleStatus(
            "tick at '30 2 * * FRI' Europe/Oslo", (), datetime(2026, 1, 2, 2, 30, tzinfo=OSLO)
        ),
    ]


@pytest.mark.parametrize("hook", [None, lambda letter: letter])
def test_a_function_that_raises_or_hangs_stops_nothing_else(
    open_app, shared_url, caplog, monkeypatch, hook
):
    monkeypatch.setattr(ticker, "FUNCTION_TIMEOUT", 0.2)
    handled, released = SimpleQueue(), threading.Event()

    def raises(at):
        raise SystemExit("secret")

    async def healthy(at):
        await asyncio.sleep(0)
        return Job(1)

    functions = [lambda at: released.wait(), raises, healthy]
    app = open_app(
        shared_url,
        Spy(handled.put, max_wait=0).handler,
        schedules=[Every(0.05, function) for function in functions],
        on_dead_letter=hook,
    )
    with working(app):
        eventually(lambda: "lambda every 0.05 s could not make" in caplog.text)
        eventually(lambda: "SystemExit" in caplog.text)
        for _ in range(handled.qsize() + 2):
            assert handled.get(timeout=60)
    released.set()
    # On a slow machine, one of its tries may also have run out of time.
    [record] = [record for record in caplog.records if "SystemExit" in record.message]
    assert "raises every" in record.message
    assert ("secret" in caplog.text, bool(record.exc_info)) == (hook is None,) * 2


def test_a_function_that_always_hangs_takes_few_threads(make_app, clock):
    seen, started, errors = [], [], []
    app = make_app(recorder(seen), schedules=[Every(60, tick)])
    worker = ticker_of(app, started.append, errors.append)
    for _ in range(60):
        clock.advance(30)
        worker.step()
    assert len(started) == 3
    assert "have not returned" in str(errors[-1])
    started[0]()
    clock.advance(60)
    worker.step()
    started[3]()
    worker.step()
    app.drain()
    assert seconds(seen) == [1860]


def test_a_drain_leaves_a_tick_whose_function_fails(make_app, clock, caplog):
    messages = [Job(1), None]
    app = make_app(Spy().handler, schedules=[Every(60, lambda at: messages.pop())])
    app.drain()
    clock.advance(60)
    assert [app.drain().handled for _ in range(3)] == [0, 1, 0]
    assert "No handler takes a builtins.NoneType" in caplog.text


def test_an_app_without_schedules_never_asks_for_them(make_app, monkeypatch):
    monkeypatch.delattr(ticker, "schedules")
    app = make_app(Spy().handler)
    app.publish(Job(1))
    assert app.drain().handled == 1


def test_the_harness_publishes_ticks_at_their_times():
    schedules = [Every(90, tick), Cron("0 * * * *", Job(1)), Every(0.1, Job(2), tenant="fast")]
    with Sandbox() as sandbox:
        handlers = [recorder([]), Spy().handler]
        test = sandbox.harness(thresher.App(handlers, schedules=schedules[:2]))
        start = test.now
        assert test.drain().handled == test.advance(0).handled == 0
        test.advance(7200)
        calls = test.calls_of("record")
        assert [call.items[0].at - start for call in calls] == [
            timedelta(seconds=90 * n) for n in range(1, 81)
        ]
        assert all(call.at - call.items[0].at < timedelta(seconds=0.001) for call in calls)
        assert test.published.count(Job(1)) == 2
        fast = sandbox.harness(thresher.App(handlers, schedules=schedules[2:]))
        fast.advance(10)
        assert len(fast.published) == 100


def test_the_harness_raises_a_functions_error_unless_it_is_expected():
    messages = []
    app = thresher.App([Spy(max_wait=0).handler], schedules=[Every(60, lambda at: messages.pop())])
    with Sandbox() as sandbox:
        test = sandbox.harness(app)
        with pytest.raises(IndexError, match="Raised by the schedule lambda every 60 s"):
            test.advance(60)
        with test.expect(IndexError):
            test.advance(10)
        messages.append(Job(1))
        assert test.advance(10).handled == 1


@pytest.mark.parametrize(
    ("schedules", "says"),
    [
        (lambda: Every(60, Job(1)), "takes a list of Every and Cron"),
        (lambda: [(60, Job(1))], "takes a list of Every and Cron"),
        (lambda: [Every(0, Job(1))], "above 0"),
        (lambda: [Every("5m", Job(1))], "seconds or a timedelta"),
        (lambda: [Every(1e-9, Job(1))], "at least 0.01 s"),
        (lambda: [Every(60, Job)], r"a class. Give it a message, as in Job\(\)"),
        (lambda: [Every(60, [Job(1)])], "takes one message"),
        (lambda: [Every(60, Tick(START))], "Tick every 60 s cannot publish. No handler takes"),
        (lambda: [Every(60, Job("one"))], "Job every 60 s cannot publish"),
        (lambda: [Every(60, lambda: Job(1))], "must take one argument"),
        (lambda: [Every(60, lambda at: Job(1)), Every(60, lambda at: Job(2))], "its own name="),
        (lambda: [Every(60, Job(1), name="")], "name must be printable text of 1 to 200"),
        (lambda: [Every(60, Job(1), tenant=7)], "tenant must be a str"),
        (lambda: [Cron("@reboot", Job(1))], "nor one of @hourly, .* Give five fields"),
        (lambda: [Cron("0 30 2 * * *", Job(1))], "For seconds, use Every"),
        (lambda: [Cron("61 * * * *", Job(1))], "bad minute"),
        (lambda: [Cron("0 0 30 2 *", Job(1))], "can match no time: bad day-of-month"),
        (lambda: [Cron("0 0 */20 * 1L", Job(1))], "no time in the next 50 years"),
        (lambda: [Cron("0 0 * * *", Job(1), tz="Oslo")], "not a time zone"),
        (lambda: [Cron("0 0 * * *", Job(1), tz="Europe")], "not a time zone"),
        (lambda: [Cron("0 0 * * *", Job(1), tz=None)], "not a time zone"),
    ],
)
def test_a_wrong_schedule_is_refused_with_its_fix(schedules, says):
    with pytest.raises(ConfigError, match=says):
        thresher.App([Spy().handler], schedules=schedules())


def test_a_schedule_goes_on_after_its_store_has_been_away(open_app, shared_url, monkeypatch):
    handled, faults, insert = SimpleQueue(), [StoreError("away")], publish.insert

    def flaky(tx, drafts):
        if faults:
            raise faults.pop()
        return insert(tx, drafts)

    monkeypatch.setattr(publish, "insert", flaky)
    app = open_app(shared_url, Spy(handled.put, size=1).handler, schedules=[Every(0.05, Job(1))])
    with working(app):
        assert handled.get(timeout=60) == [Job(1)]
    assert not faults


@pytest.mark.parametrize(
    ("expression", "plain"),
    [
        ("@hourly", "0 * * * *"),
        (" @Daily ", "0 0 * * *"),
        ("@midnight", "0 0 * * *"),
        ("@weekly", "0 0 * * SUN"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 JAN *"),
        ("@annually", "0 0 1 JAN *"),
        ("0 9 * * SAT-SUN", "0 9 * * SAT,SUN"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * SUN-SUN", "0 9 * * SUN"),
        ("0 9 * * WED,6-0", "0 9 * * WED,SAT,SUN"),
        ("0 9 * * 7-2", "0 9 * * SUN-TUE"),
        ("0 9 * * FRI-TUE/2", "0 9 * * FRI,SUN,TUE"),
        ("58-01 22-02 * * *", "58,59,0,1 22,23,0,1,2 * * *"),
        ("0 0 30-2 NOV-FEB *", "0 0 30,31,1,2 11,12,1,2 *"),
    ],
)
def test_nicknames_and_ranges_that_wrap_tick_as_their_plain_forms(expression, plain):
    one, other, at = Cron(expression, Job(1)), Cron(plain, Job(1)), 1_700_000_000
    for _ in range(30):
        assert one.tick_after(at) == (at := other.tick_after(at))
