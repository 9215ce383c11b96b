import dataclasses
from datetime import UTC, datetime

import pytest

import thresher
from tests.support.messages import Job, Spy, by_key, dead, jobs
from thresher import On

ISOLATE = [On(Exception).isolate()]


class Fixable:
    """Refuses bad jobs until it has been fixed."""

    fixed = False

    def __call__(self, items):
        for job in items:
            if job.bad and not self.fixed:
                raise (KeyError if job.n % 2 else ValueError)(f"secret {job.key}")


def test_a_letter_tells_all_about_its_message(make_app, clock):
    app = make_app(Spy().handler, rules=ISOLATE)
    sent = datetime.fromtimestamp(clock.now(), UTC)
    app.publish(Job(0, bad=True), id="x", tenant="a", headers={"h": "v"})
    clock.advance(5)
    app.drain()
    [letter] = app.dead_letters.find()
    assert (letter.id, letter.handler, letter.tenant, letter.headers) == (
        "x",
        "work",
        "a",
        {"h": "v"},
    )
    assert (letter.message, letter.body) == (Job(0, bad=True), b'{"n":0,"key":null,"bad":true}')
    assert (letter.error_type, letter.error, letter.attempts) == ("ValueError", "a bad job", 1)
    assert "in refuse_bad" in letter.traceback
    assert (letter.sent_at, round((letter.failed_at - sent).total_seconds())) == (sent, 5)
    assert app.status()["work"].last_error == "ValueError: a bad job"


def test_filters_combine(make_app, clock):
    app = make_app(Spy(Fixable()).handler, rules=ISOLATE)
    app.publish_many(jobs(4, bad=range(4)), tenant="a", id=lambda job: str(job.n))
    app.drain()
    clock.advance(10)
    middle = datetime.fromtimestamp(clock.now() - 5, UTC)
    app.publish(Job(4, bad=True), tenant="b")
    app.drain()
    count = app.dead_letters.count
    assert [count(), count(handler="work"), count(handler="gone"), count(tenant="b")] == [
        5,
        5,
        0,
        1,
    ]
    assert [count(error_type="KeyError"), count(error_type=ValueError, tenant="a")] == [2, 2]
    assert [count(ids=["0", "3", "9"]), count(ids=[]), count(since=middle)] == [2, 0, 1]
    assert app.dead_letters.discard(ids=[]) == 0
    assert app.dead_letters.discard(until=middle, error_type="KeyError") == 2
    assert dead(app) == [0, 2, 4]
    with pytest.raises(thresher.ConfigError, match="no filter 'id'"):
        app.dead_letters.discard(id="0")


def test_a_replay_queues_as_newly_published(make_app):
    act = Fixable()
    spy = Spy(act)
    app = make_app(spy.handler, rules=ISOLATE)
    app.publish(Job(0, bad=True), id="x")
    app.drain()
    app.publish(Job(1))
    act.fixed = True
    assert app.dead_letters.replay() == 1
    app.drain()
    assert spy.calls[-1] == [1, 0]
    assert (spy.contexts[-1].members[1].id, spy.contexts[-1].members[1].attempts) == ("x", 1)
    assert dead(app) == []


def test_unfixed_poison_returns_to_the_dead_letters(make_app):
    app = make_app(Spy(size=2000).handler, rules=[On(ValueError).dead_letter()])
    app.publish_many(jobs(1100, bad=range(1100)))
    app.drain()
    assert app.dead_letters.replay(progress=lambda count: app.drain()) == 1100
    assert dead(app) == list(range(1100))


@pytest.mark.parametrize("newer_is_handled", [True, False])
def test_never_stale_a_replay_skips_a_key_that_has_moved_on(make_app, newer_is_handled):
    app = make_app(Spy(coalesce_by=by_key).handler, rules=ISOLATE)
    app.publish_many([Job(0, "a", True), Job(1, "b", True)])
    app.drain()
    app.publish(Job(2, "a"))
    if newer_is_handled:
        app.drain()
    assert app.dead_letters.replay() == 1
    assert dead(app) == [0]
    assert app.dead_letters.replay(force=True) == 1


def test_never_stale_older_values_are_replayed_only_with_the_newest(make_app):
    act = Fixable()
    spy = Spy(act, coalesce_by=by_key)
    app = make_app(spy.handler, rules=ISOLATE)
    ids = app.publish_many(jobs(1200, bad=[1199], keys=1))
    app.drain()
    act.fixed = True
    assert app.dead_letters.replay(ids=ids[:2]) == 0
    assert app.dead_letters.replay(dry_run=True) == 1200
    assert app.dead_letters.replay(progress=lambda count: app.drain()) == 1200
    assert spy.calls == [[1199], [1199]]


def redact_by_copy(letter):
    message = dataclasses.replace(letter.message, key=None)
    return dataclasses.replace(letter, message=message, error="", traceback="", headers={})


async def redact_in_place(letter):
    letter.message.key = None
    return dataclasses.replace(letter, error="", traceback="", headers={})


@pytest.mark.parametrize("hook", [redact_by_copy, redact_in_place])
def test_a_hook_redacts_and_a_redacted_letter_is_not_replayed(make_app, hook, caplog):
    spy = Spy(Fixable(), coalesce_by=by_key, group_by=by_key)
    app = make_app(spy.handler, rules=ISOLATE, on_dead_letter=hook)
    app.publish(Job(0, "secret", True), headers={"token": "secret"})
    app.drain()
    [letter] = app.dead_letters.find()
    assert letter.message == Job(0, None, True)
    with app.runtime.database.read() as tx:
        stored = tx.run("dead_rows", numbers=[1])
    assert stored
    assert "secret" not in repr(stored)
    assert app.status()["work"].last_error == "ValueError"
    assert "ValueError" in caplog.text
    assert "secret" not in caplog.text.replace("(group secret)", "")
    assert (app.dead_letters.replay(), app.dead_letters.replay(force=True)) == (0, 1)


def test_if_the_hook_raises_the_letter_is_stored_less_its_error_text(make_app):
    app = make_app(Spy().handler, rules=ISOLATE, on_dead_letter=lambda letter: 1 / 0)
    app.publish(Job(0, bad=True))
    app.drain()
    [letter] = app.dead_letters.find()
    assert (letter.message.n, letter.error_type) == (0, "ValueError")
    assert (letter.error, letter.traceback) == ("", "")


def test_never_stale_older_values_are_not_replayed_for_a_redacted_newest(make_app):
    def hook(letter):
        return redact_by_copy(letter) if letter.message.bad else letter

    app = make_app(Spy(coalesce_by=by_key).handler, rules=ISOLATE, on_dead_letter=hook)
    app.publish_many(jobs(3, bad=[2], keys=1))
    assert app.drain().dead == 3
    assert app.dead_letters.replay() == 0
