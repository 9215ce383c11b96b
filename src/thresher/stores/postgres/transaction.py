"""Statements on a PostgreSQL connection, be it Thresher's or the caller's."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

from msgspec import Struct

from thresher.clock import Clock
from thresher.core.messages import Draft
from thresher.stores import sql
from thresher.stores.protocol import Fetch, Pending, Record

# Sends one statement with pyformat parameters, and returns its rows.
Execute = Callable[[str, dict[str, Any]], list[Record]]

# The tables swing between empty and huge, so their statistics mislead the planner. Every statement
# of a scan, claim or settlement has an index made for it, and needs planning only once.
PLANNER = {
    "enable_seqscan": "off",
    "enable_sort": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
READ_CLOCK = "SELECT date_part('epoch', clock_timestamp())"


def set_locally(**settings: str) -> str:
    """One statement for all of them. The values are Thresher's own, and need no escaping."""
    return "SELECT " + ", ".join(f"set_config('{n}', '{v}', true)" for n, v in settings.items())


@cache
def statements(schema: str) -> dict[str, str]:
    elements = r"json_array_elements_text(CAST(\1 AS json))"
    records = r"(SELECT * FROM json_to_recordset(CAST(:records AS json)) AS r (\1))"
    time = "coalesce(CAST({} AS double precision), date_part('epoch', clock_timestamp()))"
    loaded = sql.load_statements(
        "postgres",
        {
            r"IN INTS\((:\w+)\)": r"= ANY(CAST(translate(\1, '[]', '{}') AS bigint[]))",
            r"IN TEXTS\((:\w+)\)": rf"= ANY(ARRAY(SELECT {elements}))",
            r"EACH\(([:\w.]+)\)": elements,
            r"PAIRS\((:\w+)\)": r"json_each_text(CAST(\1 AS json))",
            r"RECORDS\(([^)]*)\)": records,
            # The planner takes an array to be small, and so always hashes it.
            r"SET_OF\(((?s:.*?))\n\)": r"(SELECT unnest(ARRAY(\1)))",
            # IN (SELECT ... LIMIT n) may be run more than once, and take more than n.
            r"IN SELECTED\(((?s:.*?))\n\)": r"= ANY(ARRAY(\1))",
            r"POSITION_OF\((\w+)\)": r"(\1.place, \1.seq)",
            # Of `key <> ''` the planner has statistics, which may say that no row has a key.
            r"HAS_KEY\(([\w.]+)\)": r"length(\1) > 0",
            r"POSITION_IN": "strpos",
            r"NOW\(\)": time.format(":now"),
            r"THIS_MOMENT\(\)": time.format(":virtual_now"),
            r"(?<![\w:]):(\w+)": r"%(\1)s",
            r"\bthresher_": f'"{schema}".',
            r"\s+": " ",  # psycopg parses a long statement anew each time
        },
    )
    for name in ("ready_plain_rows", "ready_rows", "ready_keyed_rows", "ready_coalesced_rows"):
        of_one = re.sub(r"%\((scope|place|seq)\)s", r"wanted.\1", loaded[name])
        loaded[f"each_{name}"] = loaded["each_scope"].replace("OF_ONE_SCOPE", of_one)
    return loaded


def lock_number(schema: str, queue: str) -> int:
    digest = hashlib.blake2b(f"thresher {schema} {queue}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class PostgresTransaction:
    def __init__(
        self, execute: Execute, schema: str, clock: Clock, copy: Callable[[str], Any] | None = None
    ) -> None:
        self._copy = copy  # only the store's own connections offer COPY
        self._execute = execute
        self._schema = schema
        self._clock = clock
        self._streams = 0
        self._statements = statements(schema)
        self._now = clock.now() if clock.virtual else None

    @property
    def now(self) -> float:
        if self._now is None:
            self._now = float(self.run("now")[0][0])
        return self._now

    def run(self, name: str, /, **parameters: Any) -> list[Record]:
        return self.send(name, **parameters)()

    def send(self, name: str, /, **parameters: Any) -> Pending:
        return self._send(*self._bind(name, parameters))

    def send_many(self, name: str, records: Sequence[Struct]) -> None:
        if records:
            self.send(name, records=list(records))

    @contextmanager
    def stream(self, name: str, /, **parameters: Any) -> Iterator[Fetch]:
        text, parameters = self._bind(name, parameters)
        self._streams += 1
        cursor = f"thresher_rows_{self._streams}"  # it ends with the transaction
        self._execute(f"DECLARE {cursor} NO SCROLL CURSOR FOR {text}", parameters)
        yield lambda count: self._execute(f"FETCH {count:d} FROM {cursor}", {})

    def insert(self, drafts: Sequence[Draft]) -> None:
        d = drafts[0]
        rare = (d.key, d.weight, d.dedupe_key, d.delay, d.expires_in, d.sent_at, d.at, d.reply_to)
        if len(drafts) == 1 and rare.count(None) == len(rare) and not (d.priority or d.bundles):
            fields = {"id": d.id, "kind": d.kind, "headers": d.headers, "body": d.body}
            self.send("insert_one", queue=d.queue, scope=d.scope, **fields)
            return
        self.send("insert", drafts=list(drafts), keyed=any(draft.key for draft in drafts))

    def insert_stream(self, chunks: Iterable[Sequence[Draft]]) -> None:
        if self._copy is None:
            for drafts in chunks:
                self.insert(drafts)
            return
        [(now, place)] = self.run("clock", keyed=True)
        with self._copy(self._statements["copy"]) as copy:
            copy.set_types(
                ["text"] * 8 + ["float8"] * 5 + ["bytea", "int4", "int4", "text", "text", "text"]
            )
            for d in chain.from_iterable(chunks):
                due = now + d.delay if d.delay else d.at if d.at and d.at > now else None
                copy.write_row((
                    d.queue, d.scope, "scheduled" if due else "ready", d.id, d.kind, d.key,
                    d.dedupe_key, d.headers, max(d.at or 0, place + (d.delay or 0)), due,
                    d.sent_at or now, None if d.expires_in is None else now + d.expires_in,
                    d.weight, d.body, d.ordered, d.priority, d.version, d.reply_to, d.bundles,
                ))  # fmt: skip

    def lock(self, queue: str) -> None:
        self._execute(set_locally(**PLANNER), {})
        self.opened(self._execute(self.opening(queue), {}))

    def _bind(self, name: str, parameters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        parameters.update(now=self._now, virtual_now=self._now if self._clock.virtual else None)
        return sql.bind(self._statements, name, parameters)

    def _send(self, text: str, parameters: dict[str, Any]) -> Pending:
        rows = self._execute(text, parameters)
        return lambda: rows

    def opening(self, queue: str | None) -> str:
        """A statement that takes the queue's lock and reads the time, for `opened`."""
        if queue is None:
            return READ_CLOCK
        # This lock ends with the transaction, so it works behind PgBouncer.
        return f"{READ_CLOCK} FROM pg_advisory_xact_lock({lock_number(self._schema, queue)})"

    def opened(self, rows: list[Record]) -> None:
        self._now = self._clock.now() if self._clock.virtual else rows[0][0]
