import json
import sys
import tracemalloc

import pydantic
import pytest

import thresher
from tests.support.orders import Desk, Order
from thresher.cli import publish
from thresher.stores.queue import publish as storing

CLEAN = b'{"number": 1}\n{"number": 2, "note": "\xc3\xa9\xe2\x80\xa8"}\n'

on_sqlite = pytest.mark.parametrize("shared_url", ["sqlite"], indirect=True)  # of input alone


def recorder(seen):
    @thresher.batch
    def ship(orders: list[Order], batch: thresher.BatchContext):
        seen.extend(batch.members)

    return ship


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n"),
    ],
    ids=["clean", "no last newline", "BOM and CRLF", "blank lines"],
)
def test_a_file_and_standard_input_read_as_a_clean_file_does(shop, cli, tmp_path, content):
    seen = []
    app = shop(recorder(seen))
    (tmp_path / "orders").write_bytes(content)

    assert "Published 2 Order" in cli("publish shop:app Order", tmp_path / "orders").stdout
    cli("publish Order", input=content, env={"THRESHER_APP": "shop:app"})

    app.drain()
    assert [member.message for member in seen] == [Order(1), Order(2, note="é\u2028")] * 2


@on_sqlite
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"number": "two"}', "$.number"),
        (b'{"note": ""}', "missing required field `number`"),
        (b'{"number": 2', "one whole JSON object"),
        (b'{"number": 2} {"number": 3}', "trailing"),
        (b"[]", "one whole JSON object"),
        (b'{"number": 2, "note": "\xe9"}', "not UTF-8"),
        (b'{"number": 2, "x": ' + b"[" * 100_000, "nested too deeply"),
        (b'{"number": 0}', "ZeroDivisionError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_nothing_is_stored(shop, cli, line, cause):
    app = shop(Desk().handler(order_by=lambda order: 1 // order.number))

    result = cli("publish shop:app Order", input=b'{"number": 1}\n\n' + line + b"\n", code=1)

    assert "line 3: " in result.stderr
    assert cause in result.stderr
    assert app.status()["ship"].pending == 0


def test_a_bad_line_after_many_good_ones_stores_none(shop, cli):
    app = shop(Desk().handler())

    result = cli("publish shop:app Order", input=CLEAN * 2_500 + b"oops", code=1)

    assert "line 5001: " in result.stderr
    assert app.status()["ship"].pending == 0


@on_sqlite
def test_a_line_over_the_limit_is_refused(shop, cli, monkeypatch):
    shop(Desk().handler())
    monkeypatch.setattr(publish, "MAX_BODY", 2**20)

    result = cli("publish shop:app Order", input=b" " * 2**21, code=1)

    assert "line 1: it is over the limit of 1 MiB" in result.stderr


@on_sqlite
def test_a_pydantic_models_field_is_named(shop, cli):
    class Refund(pydantic.BaseModel):
        cents: int

    @thresher.handler
    def refund(message: Refund): ...

    shop(refund)
    result = cli("publish shop:app Refund", input='{"cents": 1}\n{"cents": "x"}', code=1)

    assert "line 2: " in result.stderr
    assert "cents" in result.stderr


def test_options_reach_the_members(shop, cli, clock):
    seen = []
    app = shop(recorder(seen))
    command = "publish shop:app Order --tenant acme --id-field number --header a=b=c --delay 1m"
    cli(command, input=CLEAN)
    assert json.loads(cli(command, "--json", input=CLEAN).stdout) == {"published": 2}
    assert app.drain().left == 2

    clock.advance(61)
    app.drain()

    assert [(m.id, m.tenant, m.headers) for m in seen] == [(n, "acme", {"a": "b=c"}) for n in "12"]


@on_sqlite
def test_mistakes_get_a_sentence(shop, cli, open_app):
    shop(Desk().handler())
    assert "There are: 'Order'" in cli("publish shop:app Ordr", code=1).stderr
    assert "No such file" in cli("publish shop:app Order nowhere.jsonl", code=2).stderr
    assert "for sku" in cli("publish shop:app Order --id-field sku", input=CLEAN, code=1).stderr

    sys.modules["shop"].app = open_app("memory://", Desk().handler())
    assert "would be lost" in cli("publish shop:app Order", input=CLEAN, code=1).stderr


@on_sqlite
def test_memory_does_not_grow_with_the_file(shop, cli, tmp_path, monkeypatch):
    app = shop(Desk().handler())
    monkeypatch.setattr(storing, "SPOOL_IN_MEMORY", 1)

    def peak(lines):
        (tmp_path / "orders").write_bytes(b'{"number": 1}\n' * lines)
        tracemalloc.start()
        try:
            cli("publish shop:app Order", tmp_path / "orders")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.25 * peak(10_000) > peak(50_000)
    assert app.status()["ship"].waiting == 60_000
