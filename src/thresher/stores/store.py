"""A store as an app holds it: publishing, counting and upkeep."""

from collections.abc import Iterable

from thresher.core.bundles import NewBundle
from thresher.core.handlers import AnyHandler
from thresher.core.messages import Draft
from thresher.stores.protocol import Contended, Database
from thresher.stores.queue import failures, healths, keys, limits, publish
from thresher.stores.queue.listeners import LISTENERS

PURGE_CHUNK = 5_000
DEADLOCK_TRIES = 5


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    def now(self) -> float:
        with self.database.read() as tx:
            return tx.now

    def publish(
        self,
        chunks: Iterable[list[Draft]],
        nowait: bool = False,
        repeats: list[int] | None = None,
        bundle: NewBundle | None = None,
    ) -> None:
        """Store all of them or none. Chunks with ids must be readable more than once.

        The number of drafts that were dropped as repeats is added to `repeats`.
        """
        for retries_left in reversed(range(1 if nowait else DEADLOCK_TRIES)):
            try:
                with self.database.publish(
                    publish.is_one_statement(chunks) and not bundle, nowait
                ) as tx:
                    dropped = publish.insert_chunks(tx, chunks, bundle)
                break
            except Contended:  # two bulk publishes have met the same ids in different orders
                if not retries_left:
                    raise
        if repeats is not None:
            repeats.append(dropped)

    def wake(self, handler: AnyHandler) -> None:
        """Make delayed rows that are due ready."""
        with self.database.write(handler.name) as tx:
            keys.wake(tx, handler)

    def count_pending(self, queues: list[str], limit: int = 2**62) -> int:
        with self.database.read() as tx:
            return int(tx.run("count_pending", queues=queues, limit=limit)[0][0])

    def stranded(self, queues: list[str]) -> dict[str, int]:
        """How many messages are stored under other names than these."""
        with self.database.read_indexed() as tx:
            others = {name for (name,) in tx.run("queue_names")}.difference(queues)
        return {name: self.count_pending([name]) for name in sorted(others)}

    def purge(self, queues: list[str]) -> None:
        """Forget what no longer matters."""
        for listener in LISTENERS:
            listener.purge(self.database, PURGE_CHUNK)
        with self.database.write() as tx:
            limits.purge(tx)
        for queue in queues:
            with self.database.write(queue) as tx:
                healths.purge(tx, queue)
                failures.purge(tx, queue)

    def close(self) -> None:
        self.database.close()
