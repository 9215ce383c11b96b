"""Publishing in the caller's own PostgreSQL transaction."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from thresher.core.errors import ConfigError
from thresher.stores.postgres.database import Postgres
from thresher.stores.postgres.transaction import Execute, PostgresTransaction


@contextmanager
def join(database: Postgres, execute: Execute, autocommit: bool) -> Iterator[PostgresTransaction]:
    """It sends no NOTIFY, which would make the caller's commit take a cluster-wide lock."""
    tx = database.transaction(execute)
    [theirs] = tx.run("identity")
    if tuple(theirs) != database.identity:
        with database.read() as own:  # for the first time, or the server has restarted
            [database.identity] = own.run("identity")
    if tuple(theirs) != database.identity:
        raise ConfigError(
            f"This connection is to another database ({theirs[0]}) or server than the store, "
            f"{database.name}. To publish in a transaction, keep both in one database."
        )
    if not autocommit:
        yield tx
        return
    execute("BEGIN", {})
    try:
        yield tx
    except BaseException:
        with suppress(Exception):
            execute("ROLLBACK", {})
        raise
    execute("COMMIT", {})
