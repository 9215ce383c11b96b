"""What a pending message has to do with others: its bundles, its call and its key's line."""

from datetime import datetime
from typing import NamedTuple

from thresher.core.policy.state import FOREVER
from thresher.core.times import to_datetime
from thresher.stores.admin import pending
from thresher.stores.admin.pending import Pending
from thresher.stores.protocol import Database
from thresher.stores.queue import bundles


class Surroundings(NamedTuple):
    bundles: list[bundles.Stored]
    running_since: datetime | None
    behind: Pending | None  # the older message of its key that it must follow
    holds_up: int  # how many waiting messages must follow it
    is_paused: bool  # by hand


def of(database: Database, ref: str) -> Surroundings:
    since, behind, holds_up, is_paused = None, None, 0, False
    with database.read() as tx:
        found = pending.read(tx, [pending.parse_ref(ref)[0]], {"ref": ref})
        for row in found:
            is_paused = pending.opens_at(tx, row.queue, {row.scope})[row.scope] >= FOREVER
            if row.lease and row.state == "running":
                for (began_at,) in tx.run("lease_began_at", id=row.lease.lease.id):
                    since = to_datetime(began_at)
            line = {"queue": row.queue, "scope": row.scope, "line": row.key}
            if row.key is not None and row.state == "waiting":
                first = pending.read(tx, [seq for (seq,) in tx.run("first_of_key", **line)], {})
                behind = next((one for one in first if one.state != "waiting"), None)
            elif row.key is not None and row.state != "scheduled":
                given = pending.parameters(tx, {"state": "waiting"})
                [(holds_up,)] = tx.run("count_of_key", **line, **given)
    its_bundles = bundles.of_member(database, found[0].bundles) if found else []
    return Surroundings(its_bundles, since, behind, holds_up, is_paused)
