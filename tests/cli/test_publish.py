import gzip
import json
import sys
import tracemalloc
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal

import msgspec
import pydantic
import pytest

import thresher
from tests.support.classes import collector
from tests.support.orders import Desk, Order
from thresher.cli import json_values, message_file, table_rows
from thresher.core import written
from thresher.stores.queue import publish as storing

CLEAN = b'{"number": 1}\n{"number": 2, "note": "\xc3\xa9\xe2\x80\xa8"}\n'
ARRAY = b"[" + CLEAN.strip().replace(b"\n", b",") + b"]"
TABLE = b"number,note\n1,\n2,\xc3\xa9\xe2\x80\xa8\n"
INDENTED = json.dumps(json.loads(ARRAY), indent=2).encode()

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
        gzip.compress(b"\xef\xbb\xbf" + CLEAN),
        ARRAY,
        gzip.compress(ARRAY),
        b"\n".join(json.dumps(item, indent=2).encode() for item in json.loads(ARRAY)),
        b'{"number": 1.0}' + CLEAN.split(b"\n")[1].replace(b"2", b'"2"'),
        TABLE,
        b"\xef\xbb\xbf\r\n" + TABLE.title().replace(b",", b";").replace(b"\n", b"\r\n;\r\n"),
        gzip.compress(TABLE.replace(b",", b"\t")),
        b"\xef\xbb\xbf\r\n " + INDENTED.replace(b"\n", b"\r\n\r\n") + b"\r\n",
    ],
    ids=[
        "clean", "no last newline", "BOM and CRLF", "blank lines", "gzip", "array", "gzipped array",
        "as jq prints", "other types", "CSV", "CSV from Excel", "gzipped TSV", "untidy array",
    ],
)  # fmt: skip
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
        (b'{"number": 2', "it is not JSON"),
        (b'{"number": 2} oops', "it is not JSON"),
        (b"[]", "Expected `object`"),
        (b'{"number": 2.5}', "Expected `int`"),
        (b'{"number": ' + b"9" * 5000 + b"}", "too long"),
        (b'{"number": 2, "Note": ""}', "no field 'Note'. Write 'note'"),
        (b'{"number": 2, "number": 3}', "the key 'number' more than once"),
        (b'{"items": [{"number": 2}]}', "a list of them under 'items'"),
        (b'{"number": 2, "note": "\xe9"}', "not UTF-8"),
        (b'{"number": 2, "x": ' + b"[" * 2_000_000, "nested too deeply"),
        (b'{"number": 2, "note": NaN}', "JSON has no NaN"),
        (b'{"number": -Infinity}', "JSON has no -Infinity"),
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
@pytest.mark.parametrize(
    ("start", "filler", "place"),
    [
        ('{"note": "', "x", "line 1"),
        ('[{"note": "', "x", "line 1, item 1"),
        ("note\n", "x", "line 2"),
        ("note\n", '"\n",', "line 2"),
    ],
)
def test_a_message_over_the_limit_is_refused(shop, cli, monkeypatch, start, filler, place):
    shop(Desk().handler())
    for module in (json_values, table_rows, written):
        monkeypatch.setattr(module, "MAX_BODY", 2**20)

    result = cli("publish shop:app Order", input=start + filler * 2**21, code=1)

    assert f"{place}: it is over the limit of 1 MiB" in result.stderr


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
    again = cli(command, "--json", input=CLEAN)
    assert json.loads(again.stdout) == {"published": 0, "repeats": 2}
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
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"PK\x03\x04\x14\x00\xff", "such as .xlsx"),
        (b"number,notes\n1,a\n", "line 1: Order has no field 'notes'"),
        (b"Orders of May,\nnumber,note\n1,a\n", "line 1: it is neither JSON nor a header"),
        (b"number,Number\n1,2\n", "line 1: two columns stand for 'number'"),
        (b"number,\n1,\n2,b\n", "line 3: column 2 has a value but no name"),
        (b'number,note\n1,"a\nb"\n\n2,a,b\n', "line 5: it has 3 cells"),
        (b"number,note\n1\n", "line 2: it has 1 cell"),
        (b'number,note\n1,"a\n2,b\n', "line 2: it is not CSV"),
        (b"number,note\n,a\n", "It is ''. Write a whole number"),
        (b"number\n1.000\n", "line 2: `$.number` is '1.000', whose mark may separate"),
        (b"number\n1.23457E+11\n", "It is '1.23457E+11'. Write a whole number"),
        (b"number,note\n1,\xe9\n", "line 2: it is not UTF-8. Save the file as UTF-8, or name"),
        (CLEAN.decode().encode("utf-16"), "line 1: it is not UTF-8"),
        (gzip.compress(CLEAN)[:-12], "gzip data is damaged"),
        (gzip.compress(CLEAN)[:-8] + bytes(8), "gzip data is damaged"),
        (b'[{"number":\n1},\n{"number":\n"x"}]', "line 3, item 2: not a valid Order"),
        (b'[{"number": 1}, {"number": NaN}]', "item 2: not a valid Order: JSON has no NaN"),
        (b'[{"number": 1}, 7]', "item 2: not a valid Order"),
        (b'[{"number": 1},]', "item 2: it is not JSON"),
        (b'[{"number": 1} {"number": 2}]', "expected a comma"),
        (b'[{"number": 1}', "cut short"),
        (b'[{"number": 1}]\n[{"number": 2}]', "line 2: text follows the array"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_explained(shop, cli, content, said):
    app = shop(Desk().handler())

    assert said in cli("publish shop:app Order", input=content, code=1).stderr
    assert app.status()["ship"].pending == 0


@on_sqlite
@pytest.mark.parametrize("block", [1, 7, 2**16])
def test_an_array_reads_the_same_wherever_its_blocks_end(shop, cli, monkeypatch, block):
    seen, sent = [], [{"number": n, "note": '],"\\' * n} for n in range(30)]
    app = shop(recorder(seen))
    monkeypatch.setattr(json_values, "BLOCK", block)
    monkeypatch.setattr(message_file, "BLOCK", block)

    cli("publish shop:app Order", input=json.dumps(sent))
    assert "Published 0 Order" in cli("publish shop:app Order", input="[ ]").stdout

    app.drain()
    assert [member.message for member in seen] == [Order(**fields) for fields in sent]


@dataclass
class Sale:
    unit_price: Decimal
    day: date | None
    note: str
    paid: bool = True
    tags: list[int] = field(default_factory=list)


@on_sqlite
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_spreadsheets_cells_take_their_fields_types(shop, cli, encoding):
    seen = []
    app = shop(collector(Sale, seen))
    table = (
        'Unit Price;DAY;note;paid;tags;sum\r\n1,50;2026-03-01;"é;\n""";FALSE;[1];3\r\n2;;;;;\r\n'
    )

    command = f"publish shop:app Sale --ignore-unknown --encoding {encoding}"
    cli(command, input=table.encode(encoding))

    app.drain()
    first = Sale(Decimal("1.50"), date(2026, 3, 1), 'é;\n"', False, [1])
    assert seen == [first, Sale(Decimal(2), None, "")]


@on_sqlite
def test_what_could_be_read_in_two_ways_is_refused(shop, cli):
    seen, command, header = [], "publish shop:app Sale", "unit_price;day;note\n"
    app = shop(collector(Sale, seen))

    for row, more, said in [
        ("1,234;;", [], "--decimal"),
        ("1.234;;", [], "--decimal"),
        ("1.234;;", ["--decimal=,"], "the decimal mark is a comma"),
        ("1;01/02/2026;", [], "It is '01/02/2026'. Write a date such as"),
    ]:
        assert said in cli(command, *more, input=header + row, code=1).stderr
    for mark in ".,":
        cli(command, "--decimal", mark, input=f"{header}1{mark}234;;")

    app.drain()
    assert seen == [Sale(Decimal("1.234"), None, "")] * 2


@on_sqlite
def test_lines_that_are_arrays_are_messages_of_a_class_that_is_one(shop, cli):
    class Point(msgspec.Struct, array_like=True):
        x: int

    seen = []
    app = shop(collector(Point, seen))
    cli("publish shop:app Point", input="[1]\n[2]\n")

    app.drain()
    assert seen == [Point(1), Point(2)]


@dataclass
class Plain:
    account: int = 0


class Renamed(msgspec.Struct, rename="camel"):
    account_id: int = 0


class Aliased(pydantic.BaseModel):
    account: int = pydantic.Field(0, validation_alias=pydantic.AliasPath("acct", 0))


@on_sqlite
@pytest.mark.parametrize(
    ("cls", "good", "bad"),
    [
        (Plain, '{"account": 0}', '{"Account": 7}'),
        (Renamed, '{"accountId": 0}', '{"account_id": 7}'),
        (Aliased, '{"acct": [0]}', '{"account": 7}'),
    ],
)
def test_a_key_is_known_by_its_name_in_json(shop, cli, cls, good, bad):
    seen, command = [], f"publish shop:app {cls.__name__}"
    app = shop(collector(cls, seen))

    for more in ([], ["--ignore-unknown"]):  # which never leaves out all that a message has
        error = cli(command, *more, input=f"{good}\n{bad}", code=1).stderr
        assert f"line 2: {cls.__name__} has no field" in error
    cli(command, "--ignore-unknown", input=good.replace("}", ', "other": 1}\n{}'))

    app.drain()
    assert seen == [cls(), cls()]


@on_sqlite
def test_a_model_that_keeps_other_columns_still_gets_its_own(shop, cli):
    class Open(pydantic.BaseModel, extra="allow", populate_by_name=True):
        user_id: int = pydantic.Field(0, alias="userId")
        note: str = ""

    seen, header = [], 'User ID;Note;"a, b, c; d"\n'
    app = shop(collector(Open, seen))

    assert "thousands" in cli("publish shop:app Open", input=f"{header}1.000;;", code=1).stderr
    cli("publish shop:app Open", input=f"{header}7; x;y")

    app.drain()
    assert [m.model_dump() for m in seen] == [{"user_id": 7, "note": " x", "a, b, c; d": "y"}]


def test_repeats_are_counted_apart(shop, cli):
    app = shop(Desk().handler(), collector(Order, []))
    lines = "".join(f'{{"number": {n % 1_500}}}\n' for n in range(2_500))

    result = cli("publish shop:app Order --id-field number", input=lines)

    assert result.stdout == "Published 1,500 Order messages. Ignored 1,000 repeats of an id.\n"
    assert app.status()["ship"].pending == 1_500


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("publish shop:app Order --delay soon", "not a duration such as"),
        ("publish shop:app Order --header a", "Write NAME=VALUE"),
        ("publish shop:app Order --encoding hex", "not an encoding"),
        ("dead list shop:app --since xs", "neither a time"),
        ("pause shop:app \udcff", "not UTF-8 text"),
    ],
    ids=["duration", "header", "encoding", "time", "text"],
)
def test_a_wrong_argument_is_explained(cli, arguments, said):
    assert said in cli(arguments, code=2).stderr


SHOP = """
import thresher
from dataclasses import dataclass

@dataclass
class Order:
    number: int

@thresher.handler
def ship(order: Order):
    raise ValueError

app = thresher.App([ship], store="sqlite:///shop.db")
app.publish(Order(1))
app.drain(give_up=True)
"""


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("publish shop:app Order <&-", "Standard input is closed"),
        ("publish shop:app Order 0>written", "cannot be read"),
        ("dead discard shop:app <&-", "Nothing was discarded"),
    ],
)
def test_standard_input_that_cannot_be_read_gets_a_sentence(project, command, said):
    project.write("shop.py", SHOP)

    result = project.run("sh", "-c", f'"$0" -m thresher {command}', sys.executable)

    assert result.returncode in (1, 2)
    assert said in result.stderr.splitlines()[-1]


@on_sqlite
@pytest.mark.parametrize("layout", [b"%b\n", b"[%b]", b"number\n%b"], ids=["lines", "array", "CSV"])
def test_memory_does_not_grow_with_the_file(shop, cli, tmp_path, monkeypatch, layout):
    app = shop(Desk().handler())
    monkeypatch.setattr(storing, "SPOOL_IN_MEMORY", 1)

    between = b"," if layout.startswith(b"[") else b"\n"
    item = b"1" if layout.startswith(b"number") else b'{"number": 1}'

    def peak(lines):
        (tmp_path / "orders").write_bytes(layout % between.join([item] * lines))
        tracemalloc.start()
        try:
            cli("publish shop:app Order", tmp_path / "orders")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.25 * peak(10_000) > peak(50_000)
    assert app.status()["ship"].waiting == 60_000


@pytest.mark.parametrize("wait", ["--delay 1m", "--at 2100-01-01"])
def test_messages_that_would_expire_before_they_are_due_are_refused(shop, cli, wait):
    app = shop(Desk().handler())
    result = cli(f"publish shop:app Order {wait} --expires-in 10s", input='{"number": 1}', code=1)
    assert result.stderr.startswith("Error: This message would expire after 10 s")
    assert app.status()["ship"].pending == 0
