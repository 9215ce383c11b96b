"""A subclass of a builtin value is stored as its base."""

from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import freezegun
import pytest
from django.utils.safestring import SafeString

import thresher
from tests.support.messages import Job, Spy
from thresher.core.codec import codec_for

ARGUMENTS = {
    str: ["text"], int: [7], float: [0.1], bytes: [b"\xff"], Decimal: ["1.50"],
    datetime: [2026, 1, 2, 3, 4, 5, 6, UTC], date: [2026, 1, 2], time: [3, 4, 5],
    timedelta: [1, 2, 3], UUID: ["0" * 32], list: [[1]], dict: [{"a": 1}],
}  # fmt: skip


@pytest.mark.parametrize("base", ARGUMENTS)
def test_a_subclass_arrives_as_its_base(base):
    value = type("Special", (base,), {"__str__": lambda self: "for people"})(*ARGUMENTS[base])
    holder = make_dataclass("Holder", [("one", base), ("many", list[base])])
    codec = codec_for(holder)
    copy = codec.decode(codec.encode(holder(value, [value])))
    assert (copy, type(copy.one)) == (holder(value, [value]), base)


@dataclass
class Page:
    html: str
    at: datetime
    day: date
    links: dict[str, str]


def test_a_safe_string_and_a_frozen_time():
    codec, html = codec_for(Page), SafeString("<p>")
    with freezegun.freeze_time("2025-01-02 03:04:05"):
        body = codec.encode(Page(html, datetime.now(UTC), date.today(), {html: html}))
    at = datetime(2025, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert codec.decode(body) == Page("<p>", at, at.date(), {"<p>": "<p>"})


def test_a_safe_string_in_a_header_an_id_or_a_tenant(make_app):
    spy, text = Spy(), SafeString("x")
    app = make_app(spy.handler)
    app.publish(Job(1), id=text, tenant=text, headers={text: text})
    app.drain()
    [member] = spy.contexts[0].members
    assert (member.id, member.tenant, member.headers) == ("x", "x", {"x": "x"})


def test_a_subclass_that_would_lose_what_makes_it_equal_is_refused():
    class Money(int):
        def __eq__(self, other):
            return isinstance(other, Money) and int(self) == int(other)

        __hash__ = int.__hash__

    with pytest.raises(thresher.MessageError, match="is a Money and would come back as int"):
        codec_for(Job).encode(Job(Money(3)))
