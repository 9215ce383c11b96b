"""The last hour of each queue, in slots of ten seconds."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict

from thresher.stores.admin import timings
from thresher.stores.protocol import Database

SLOT = 10
SLOTS = 360


class Tally(Struct):
    """What happened to a queue in one slot. `backlog` is None if it was not counted."""

    handled: int = 0
    dead: int = 0
    calls: int = 0
    items: int = 0
    backlog: int | None = None


def slot_at(time: float) -> int:
    return int(time // SLOT)


def count_backlog(database: Database, queue: str) -> int:
    with database.read() as tx:
        return int(tx.run("backlog", queue=queue)[0][0])


def add(
    database: Database,
    tallies: Mapping[str, Tally],
    timed: Mapping[tuple[str, timings.Timed, int], int],
) -> None:
    with database.write() as tx:
        for queue in sorted(tallies):  # workers that lock in the same order cannot deadlock
            tx.run("add_tally", queue=queue, slot=slot_at(tx.now), **asdict(tallies[queue]))
        timings.add(tx, timed)


def trim(database: Database) -> None:
    with database.write() as tx:
        tx.run("trim_tallies", slot=slot_at(tx.now) - SLOTS)
        timings.trim(tx)


def read(database: Database) -> dict[str, dict[int, Tally]]:
    """Each queue's tallies by slot, oldest first. There are none for a time with no worker."""
    queues: dict[str, dict[int, Tally]] = defaultdict(dict)
    with database.read() as tx:
        for queue, slot, *counts in tx.run("tallies", slot=slot_at(tx.now) - SLOTS):
            queues[queue][slot] = Tally(*counts)
    return dict(queues)
