"""A plain row is read with few columns, and any other row whole."""

import pytest

from tests.support import own
from tests.support.messages import Spy, jobs
from thresher.core.messages import FRONT
from thresher.stores.queue import rows

DETAILS = {
    "key": "'k'",
    "weight": "0",
    "headers": "'{}'",
    "token": "'t'",
    "reply_to": "'r'",
    "expires_at": "2e9",
    "bundles": "'b'",
    "failing_since": "1e9",
    "last_call": "'1 c'",
}


def read(app, reader):
    with app.runtime.database.exchange("work", True) as tx:
        whole = rows.ready(tx, rows.Line(app.handlers["work"], 0, ""), 10)
        return reader.ready(tx, 0, {"": FRONT}, 10, 10)[""], whole


def test_a_row_with_any_detail_is_read_whole_among_plain_ones(open_app, shared_url):
    app = open_app(shared_url, Spy().handler)
    app.publish_many(jobs(3))
    _, _, schema = shared_url.partition("schema=")
    table = f"{schema}.messages" if schema else "thresher_messages"
    found, plain = read(app, rows.Reader(app.handlers["work"]))
    assert found == plain
    for column, value in DETAILS.items():
        own.run(shared_url, f"UPDATE {table} SET {column} = {value} WHERE seq = {plain[1].seq}")
        found, whole = read(app, rows.Reader(app.handlers["work"]))
        assert found == whole != plain, column
        own.run(shared_url, f"UPDATE {table} SET {column} = NULL")


@pytest.mark.parametrize(("headers", "full_reads"), [(None, 0), ({"a": "b"}, 100)])
def test_reads_are_plain_again_after_a_row_that_was_not(make_app, monkeypatch, headers, full_reads):
    asked, statement = [], rows._statement
    monkeypatch.setattr(rows, "_statement", lambda h: asked.append(h) or statement(h))
    app = make_app(Spy(size=1).handler)
    app.publish_many(jobs(1), headers=headers)
    reader = rows.Reader(app.handlers["work"])
    for _ in range(120):
        with app.runtime.database.exchange("work", True) as tx:
            reader.ready(tx, 0, {"": FRONT}, 1, 1)
        if len(asked) == 1:
            app.messages.discard(handler="work")
            app.publish_many(jobs(1))
    assert len(asked) == full_reads
