"""Handlers of `DeadLetter`."""

from dataclasses import dataclass, replace

import thresher
from tests.brokers.support import Event
from tests.brokers.test_consumer import Listed
from tests.support import own
from tests.support.messages import AT_ONCE, Job, Spy, jobs
from thresher.brokers import Record
from thresher.testing import Sandbox


def digest(mails, **options):
    @thresher.batch(**options)
    def alert(letters: list[thresher.DeadLetter]):
        mails.extend(letters)

    return alert


def test_a_digest_gets_each_letter_once_from_a_worker_an_operator_and_a_source(open_app, url):
    @thresher.handler
    def read(event: Event): ...

    mails = []
    handlers = Spy(probe=AT_ONCE).handler, read, digest(mails)
    app = open_app(url, *handlers, sources=[Listed([Record(b"not JSON", "record")])])
    app.publish_many(jobs(4, bad=[2]), tenant="acme", headers={"h": "v"})
    app.publish(Job(9), id="unwanted")
    app.messages.dead_letter(ids=["unwanted"])
    app.drain(give_up=True)
    app.drain()
    assert sorted(mails, key=repr) == sorted(app.dead_letters.find(), key=repr)
    assert {(mail.error_type, mail.error[:9], repr(mail.message)) for mail in mails} == {
        ("ValueError", "a bad job", repr(Job(2, bad=True))),
        ("Operator", "", repr(Job(9))),
        ("DecodeError", "JSON is m", "None"),
    }
    assert app.history.count(fate="dead") == 3


def test_if_it_fails_itself_nothing_loops(make_app):
    @thresher.handler
    def alert(letter: thresher.DeadLetter):
        raise thresher.Poison(letter)

    mails = []
    app = make_app(Spy().handler, alert, digest(mails, name="second"))
    app.publish(Job(0, bad=True))
    assert app.drain(give_up=True) == thresher.Drained(handled=1, dead=2)
    [letter] = app.dead_letters.find(handler="alert")
    assert letter.message == mails[0]
    assert letter.message.message == Job(0, bad=True)


def test_a_copy_is_redacted_and_has_no_body_if_the_hook_failed(make_app):
    def redact(letter):
        if letter.message.n:
            raise RuntimeError
        return replace(letter, message=replace(letter.message, key="hidden"), error="")

    mails = []
    app = make_app(Spy().handler, digest(mails), on_dead_letter=redact)
    app.publish_many([Job(0, "secret", True), Job(1, "secret", True)], headers={"h": "v"})
    app.drain(give_up=True)
    assert {(repr(mail.message), mail.error, bool(mail.headers)) for mail in mails} == {
        (repr(Job(0, "hidden", True)), "", True),
        ("None", "", False),
    }
    assert not any(b"secret" in mail.body for mail in mails)


def test_a_copy_does_not_hold_a_records_key_if_the_hook_failed(open_app, sqlite_url):
    @thresher.handler
    def read(event: Event): ...

    source = Listed([Record(b"not JSON", key="secret")])
    app = open_app(sqlite_url, read, digest([]), sources=[source], on_dead_letter=lambda _: 1 / 0)
    app.pause("alert")
    app.drain()
    [(body,)] = own.run(sqlite_url, "SELECT body FROM thresher_messages")
    assert b"secret" not in body


def test_a_key_function_sees_the_message_and_may_raise(make_app):
    @dataclass
    class Other:
        pass

    @thresher.handler
    def other(message: Other):
        raise thresher.Poison(message)

    mails = []
    alert = digest(mails, coalesce_by=lambda letter: letter.message.key)
    app = make_app(Spy().handler, other, alert)
    app.publish_many([Job(0, "k", True), Job(1, "k", True), Other()])
    app.drain(give_up=True, exclude=alert)
    app.drain()
    assert sorted(mail.handler for mail in mails) == ["other", "work"]


def test_in_the_harness():
    mails = []
    with Sandbox() as sandbox:
        harness = sandbox.harness(thresher.App([digest(mails), Spy().handler]))
        harness.publish(Job(0, bad=True))
        with harness.expect(ValueError):
            harness.drain(give_up=True)
        assert mails == harness.dead_letters == harness.published[1:]
