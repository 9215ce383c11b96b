"""A wrong set-up is refused at once, with the fix."""

from __future__ import annotations

import enum
import functools
import sqlite3
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from itertools import combinations
from typing import TYPE_CHECKING
from uuid import UUID

import pytest

import thresher
from tests.support.messages import Job, Spy
from thresher import App, ConfigError, On, Probe
from thresher.core.keys import encode_key

if TYPE_CHECKING:
    from decimal import Decimal


@dataclass
class Order:
    id: int


def work(items: list[Job]): ...
def one(job: Job): ...
def bare(items): ...
def numbers(items: list[int]): ...
def extra(items: list[Job], client): ...
def unknown(items: list[Decimal]): ...
def generator(items: list[Job]): yield  # fmt: skip


async def locking(items: list[Job], db: sqlite3.Connection): ...
def lent(items: list[Job], db: sqlite3.Connection): ...
def order_id(order: Order): ...


batch = thresher.batch


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: batch(work, coalesce_by=order_id), "takes Order, but the handler takes Job"),
        (lambda: batch(work, group_by=order_id), "takes Order, but the handler takes Job"),
        (lambda: batch(bare), r"needs an annotation.*list\[Order\]"),
        (lambda: batch(one), r"needs an annotation.*list\[Order\]"),
        (lambda: thresher.handler(work), "@thresher.batch"),
        (lambda: batch(numbers), "int cannot be a message"),
        (lambda: batch(extra), "Nothing can fill the parameter 'client'"),
        (lambda: batch(unknown), "Decimal.*TYPE_CHECKING"),
        (lambda: batch(generator), "generator"),
        (lambda: batch(locking), "must be a plain def"),
        (lambda: batch(500), "by keyword"),
        (lambda: batch(sizes=5), "no option 'sizes'"),
        (lambda: thresher.handler(size=5), "no option 'size'"),
        (lambda: batch(work, size=0), "size must be"),
        (lambda: batch(work, size=10**6), "50,000"),
        (lambda: batch(work, max_wait="1s"), "seconds or a timedelta"),
        (lambda: batch(work, timeout=0), "above 0"),
        (lambda: batch(work, order_by="key"), "takes a function"),
        (lambda: batch(work, coalesce_by=id, order_by=id), "Keep one"),
        (lambda: batch(work, weigh=len), "together"),
        (lambda: batch(work, batcher=list), "together"),
        (lambda: batch(work, probe=Probe.bisect), r"Probe.bisect\(\)"),
        (lambda: batch(work, rules=[On(ValueError)]), "finished rules"),
        (lambda: Probe.individually(attempts=0), "attempts=1"),
        (lambda: On(ValueError()), "exception classes"),
        (lambda: App([work]), "work is not a handler"),
        (lambda: App(batch(work)), "list of handlers"),
        (lambda: App([batch(work), batch(work)]), "2 handlers are named work"),
        (lambda: App([], store="queue.db"), "sqlite:///path"),
        (lambda: App([], store="sqlite://queue.db"), "sqlite:///path"),
        (lambda: App([], lease=0), "lease must be"),
        (lambda: App([batch(lent)], store="postgresql:///x"), "psycopg.Connection"),
        (lambda: App([batch(work)]).publish(Job(0)), "THRESHER_STORE"),
        (lambda: App([], "memory://", lifespan=lambda app: None).drain(), "asynccontextmanager"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_fix(mistake, cause):
    with pytest.raises(ConfigError, match=cause):
        mistake()


def test_an_unknown_url_is_not_printed():
    with pytest.raises(ConfigError) as caught:
        App([], store="mysql://user:hunter2@host/db")
    assert "hunter2" not in str(caught.value)


def test_postponed_annotations_may_name_local_classes_and_the_function_still_works():
    @dataclass
    class Local:
        n: int

    def key(message: Local | Order):
        return message.n

    @batch(order_by=key)
    def total(items: list[Local], scale: Decimal = 2) -> Decimal:
        """Adds up."""
        return scale * sum(item.n for item in items)

    assert total.classes == (Local,)
    assert (total([Local(1), Local(2)]), total.__doc__) == (6, "Adds up.")


def test_methods_partials_and_callable_objects_can_be_handlers():
    class Indexer:
        def method(self, items: list[Job]): ...
        async def __call__(self, items: list[Job]): ...

    made = [
        batch(f, name="a")
        for f in (Indexer().method, functools.partial(extra, client=1), Indexer())
    ]
    assert [(h.classes, h.is_async) for h in made] == [((Job,), False)] * 2 + [((Job,), True)]


def test_building_an_app_opens_nothing_and_the_environment_names_the_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    named, unnamed = App([Spy().handler], store="sqlite:///a%20b.db"), App([Spy().handler])
    assert list(tmp_path.iterdir()) == []
    monkeypatch.chdir("/")
    monkeypatch.setenv("THRESHER_STORE", f"sqlite:///{tmp_path}/a b.db")
    named.publish(Job(0))
    assert unnamed.drain().handled == 1
    named.close()
    unnamed.close()


class Text(enum.StrEnum):
    A = "a"


class Plain(enum.Enum):
    A = "a"


def test_keys_are_equal_as_text_exactly_when_they_are_equal():
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    keys = [
        1, True, "1", b"1", "a", Text.A, Plain.A, "'a", "", (), (None,), ("a", "b"), ('a","b',),
        (("a",), "b"), (1,), UUID(int=1), str(UUID(int=1)), date(2026, 1, 1), noon,
        noon.astimezone(timezone(timedelta(hours=3))), noon.replace(tzinfo=None), "x" * 5000,
        "x" * 5001, "\0", "\ud800", None,
    ]  # fmt: skip
    for a, b in combinations(keys, 2):
        assert (encode_key(a) == encode_key(b)) == (a == b), (a, b)
    with pytest.raises(thresher.MessageError, match="returned a float"):
        encode_key(1.5)


@pytest.mark.parametrize("per", [5e-324, 1e-7, 1e13, 1.7e308])
def test_a_limit_with_an_absurd_window_is_refused(per):
    with pytest.raises(thresher.ConfigError, match="per must be from"):
        thresher.Limit("api", calls=1, per=per)
