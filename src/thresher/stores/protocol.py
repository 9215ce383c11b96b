"""What the queue needs of a database."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from msgspec import Struct

from thresher.clock import Clock
from thresher.core.errors import StoreError
from thresher.core.messages import Draft, Position
from thresher.core.signatures import Need

Record = tuple[Any, ...]
Pending = Callable[[], list[Record]]


class Contended(StoreError):
    """Another transaction holds an id or a lock. Nothing was stored, so try again."""


class Transaction(Protocol):
    """Runs the statements of the `.sql` files by name."""

    @property
    def now(self) -> float:
        """The store's time. It is read once, after any lock has been taken."""

    def run(self, name: str, /, **parameters: Any) -> list[Record]:
        """The statement's rows. A list is passed on as JSON."""

    def send(self, name: str, /, **parameters: Any) -> Pending:
        """As `run`, but it need not wait for the server until the rows are asked for."""

    def send_many(self, name: str, records: Sequence[Struct]) -> None:
        """Send a statement whose RECORDS are these, field for field. It has no other parameter."""

    def stream(self, name: str, /, **parameters: Any) -> AbstractContextManager["Fetch"]:
        """Fetch the statement's rows a few at a time, all from one snapshot."""

    def insert(self, drafts: Sequence[Draft]) -> None:
        """Store messages in this order, behind all that were committed before."""

    def insert_stream(self, chunks: Iterable[Sequence[Draft]]) -> None:
        """As `insert`, for many chunks. No other statement may run while they are read."""

    def lock(self, queue: str) -> None:
        """Exclude others who lock this queue, or other name, until the transaction ends."""


class ExchangeTransaction(Transaction, Protocol):
    def run_each(
        self, name: str, starts: Mapping[str, Position], total: int, **where: Any
    ) -> dict[str, list[Record]]:
        """Run a statement for each scope, from its position on, until it has about `total` rows."""


Fetch = Callable[[int], list[Record]]


class HandlerTransaction(Protocol):
    """An open transaction that a handler writes in."""

    @property
    def connection(self) -> Any:
        """The driver's connection. It cannot commit."""

    def is_store_fault(self, error: BaseException) -> bool:
        """Whether the store, and not the handler, is why the call or its commit failed."""

    def begin_settling(self) -> Transaction:
        """The transaction, for the settlement. Raises if the handler has spoiled it."""


class Database(Protocol):
    """Any method may be called from any thread. Each raises `StoreError` for the driver's."""

    clock: Clock
    one_writer: bool  # an open transaction keeps all other writers waiting
    name: str  # for people, without a password

    def read(self) -> AbstractContextManager[Transaction]:
        """Run statements that each stand alone."""

    def read_indexed(self) -> AbstractContextManager[Transaction]:
        """As `read`, for statements that must keep to their indexes whatever the statistics say."""

    def write(self, queue: str | None = None) -> AbstractContextManager[Transaction]:
        """A transaction that is durable when it exits. It holds the queue's lock, if named."""

    def exchange(
        self, queue: str, waits: bool = True
    ) -> AbstractContextManager[ExchangeTransaction]:
        """As `write`, with statements that are sent ahead sharing a round trip.

        Unless it `waits`, it may raise `Contended` if another has the queue's lock."""

    def publish(
        self, single_statement: bool, nowait: bool = False
    ) -> AbstractContextManager[Transaction]:
        """As `write`, and then wakes the workers. With `nowait`, it does not wait for an id."""

    def handler_transaction(
        self, need: Need, timeout: float, loop: Any
    ) -> AbstractContextManager[HandlerTransaction]:
        """As `write`, for a handler. A commit that the handler's writes fail raises as it is."""

    def close_handler_connections(self, loop: Any) -> None:
        """Close the connections that were kept for the handlers on this event loop."""

    def refuse_inside_handler_transaction(self) -> None:
        """Raise if a write from here would wait for the caller's own transaction."""

    def tag_connection(self, worker: str, lease: float) -> None:
        """Mark this thread's transactions as a worker's, so that they end with its lease."""

    def end_expired_transactions(self) -> None:
        """End those of workers whose lease has run out, if the database allows it."""

    def watch(self, wake: Callable[[], None], stop: threading.Event) -> None:
        """Until `stop`, call `wake` soon after a publish. It may miss one, so poll as well."""

    def expect_requests(self) -> None:
        """A call holds a request. Its caller may soon send another, so look more often for now."""

    def poll_interval(self, idle_for: float) -> float:
        """How long a worker may go without looking, given that `watch` is running."""

    def tidy(self, settled: int) -> None:
        """Upkeep, after a worker has settled this many more messages."""

    def script(self, version: int) -> str:
        """The SQL that brings a store at this version up to date. It connects to nothing."""

    def close(self) -> None: ...
