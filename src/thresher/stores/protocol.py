"""What the queue needs of a database."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from thresher.clock import Clock
from thresher.core.errors import StoreError
from thresher.core.messages import Draft
from thresher.core.signatures import Need

Record = tuple[Any, ...]


class Contended(StoreError):
    """Another transaction holds an id. Nothing was stored, and it is worth trying again."""


class Transaction(Protocol):
    """Runs the statements of the `.sql` files by name."""

    @property
    def now(self) -> float:
        """The store's time. It is read once, after any lock has been taken."""

    def run(self, name: str, /, **parameters: Any) -> list[Record]:
        """The statement's rows. A list is passed on as JSON."""

    def stream(self, name: str, /, **parameters: Any) -> AbstractContextManager["Fetch"]:
        """Fetch the statement's rows a few at a time, all from one snapshot."""

    def insert(self, drafts: Sequence[Draft]) -> None:
        """Store messages in this order, behind all that were committed before."""

    def insert_stream(self, chunks: Iterable[Sequence[Draft]]) -> None:
        """As `insert`, for many chunks. No other statement may run while they are read."""

    def lock(self, queue: str) -> None:
        """Exclude the queue's other claims and settlements until the transaction ends."""


Fetch = Callable[[int], list[Record]]


class Loan(Protocol):
    """An open transaction that a handler writes in."""

    @property
    def connection(self) -> Any:
        """The driver's connection. It cannot commit."""

    def is_store_fault(self, error: BaseException) -> bool:
        """Whether the store, and not the handler, is why the call or its commit failed."""

    def take_back(self) -> Transaction:
        """The transaction, for the settlement. Raises if the handler has spoiled it."""


class Database(Protocol):
    """Any method may be called from any thread. Each raises `StoreError` for the driver's."""

    clock: Clock
    one_writer: bool  # an open transaction keeps all other writers waiting
    name: str  # for people, without a password

    def read(self) -> AbstractContextManager[Transaction]:
        """Run statements that each stand alone."""

    def look(self) -> AbstractContextManager[Transaction]:
        """As `read`, for statements that must keep to their indexes whatever the statistics say."""

    def write(self, queue: str | None = None) -> AbstractContextManager[Transaction]:
        """A transaction that is durable when it exits. It holds the queue's lock, if named."""

    def publish(
        self, single_statement: bool, hurry: bool = False
    ) -> AbstractContextManager[Transaction]:
        """As `write`, and then wakes the workers. In a `hurry`, it does not wait for an id."""

    def lend(self, need: Need, timeout: float, loop: Any) -> AbstractContextManager[Loan]:
        """As `write`, for a handler. A commit that the handler's writes fail raises as it is."""

    def end_loans(self, loop: Any) -> None:
        """Close the connections that were kept for the handlers on this event loop."""

    def refuse_inside_loan(self) -> None:
        """Raise if a write from here would wait for the caller's own transaction."""

    def identify(self, worker: str, lease: float) -> None:
        """Mark this thread's transactions as a worker's, so that they end with its lease."""

    def watch(self, wake: Callable[[], None], stop: threading.Event) -> None:
        """Until `stop`, call `wake` soon after a publish. It may miss one, so poll as well."""

    def poll_interval(self, idle_for: float) -> float:
        """How long a worker may go without looking, given that `watch` is running."""

    def tidy(self, settled: int) -> None:
        """Upkeep, after a worker has settled this many more messages."""

    def script(self, version: int) -> str:
        """The SQL that brings a store at this version up to date. It connects to nothing."""

    def close(self) -> None: ...
