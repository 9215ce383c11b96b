"""Putting dead letters back in their queues, without taking a coalesced key to an older value.

A replayed message goes to the back of its queue, so it beats its rivals: the other messages of its
key or, under `version_by`, those whose version is equal to its own or of another kind. So a letter
is skipped if a rival is pending, or is a newer letter that stays dead. A rival that was handled has
marked it superseded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby, starmap
from operator import attrgetter
from typing import NamedTuple

from thresher.core.endings import Recording
from thresher.core.handlers import AnyHandler
from thresher.core.messages import DeadRow, Draft
from thresher.core.versions import Rank, rank
from thresher.stores.admin import dead
from thresher.stores.admin.dead import Filters
from thresher.stores.protocol import Database, Transaction
from thresher.stores.queue.ending import Journal
from thresher.stores.queue.letters import delete

Redraft = Callable[[DeadRow], Draft | None]


class _Listed(NamedTuple):
    """A letter without its contents."""

    number: int
    size: int
    queue: str
    scope: str
    key: str | None
    version: str | None = None
    matches: bool = True  # the filters
    redacted: bool = False


class _Pending:
    """The versions of one key's pending messages. None stands for a message that has none."""

    def __init__(self, versions: Iterable[str | None]) -> None:
        self._ranks = {None if version is None else rank(version) for version in versions}
        self._kinds = {one.kind for one in self._ranks if one}

    def has_rival_of(self, letter: Rank | None) -> bool:
        # A message from before `version_by` has no version, and would lose to any that has one.
        if None in self._ranks or letter in self._ranks:
            return True
        return letter is not None and bool(self._kinds - {letter.kind})


def replay(
    database: Database,
    filters: Filters,
    handlers: Mapping[str, AnyHandler],
    redraft: Redraft,
    force: bool,
    dry_run: bool,
) -> Iterator[int]:
    """Yields the number replayed by each transaction. Letters that die meanwhile are left."""
    last = dead.last_number(database)
    guards = {
        queue: _Guard(handler, filters, last)
        for queue, handler in handlers.items()
        if handler.coalesce_by and not force
    }
    for letters in _in_queue_order(database, filters, last):
        queue, replayed = letters[0].queue, 0
        guard = guards.get(queue)
        with database.write(queue) as tx:
            journal = Journal(tx, Recording())
            for numbers in dead.loadable(guard.whole_keys(tx, letters) if guard else letters):
                drafts = _drafts(tx, numbers, redraft, force)
                if guard:
                    drafts = guard.without_pending_rivals(tx, drafts)
                    # A rival may just have ended in its handler's transaction, which takes no lock.
                    for (number,) in tx.run("superseded_letters", numbers=list(drafts)):
                        del drafts[number]
                if drafts and not dry_run:
                    delete(tx, list(drafts))
                    tx.insert(list(drafts.values()))
                    journal.changes.replayed += drafts.values()
                replayed += len(drafts)
            journal.close()
        yield replayed


def obstacle(
    database: Database, letter: dead.Stored, handler: AnyHandler | None, draft: Draft
) -> str | None:
    """Why a replay of this letter alone would have to be forced."""
    if letter.obstacle or not (handler and handler.coalesce_by):
        return letter.obstacle
    guard = _Guard(handler, {"number": letter.number}, dead.last_number(database))
    listed = _Listed(letter.number, 0, letter.row.queue, letter.row.scope, letter.row.key)
    with database.read() as tx:
        if not guard.whole_keys(tx, [listed]):
            return "a newer value of its key is a dead letter too"
        if not guard.without_pending_rivals(tx, {letter.number: draft}):
            return "another value of its key is pending"
    return None


def _in_queue_order(database: Database, filters: Filters, last: int) -> Iterator[list[_Listed]]:
    """Pages of one scope's letters, in the order that they had in their queue.

    That is not always the order of their deaths: an operator may give up on the newest first.
    """
    with database.read() as tx:
        numbers = [number for (number,) in tx.run("dead_in_queue_order", last=last, **filters)]
    for at in range(0, len(numbers), dead.PAGE):
        with database.read() as tx:
            page = tx.run("dead_listed", numbers=numbers[at : at + dead.PAGE])
        for _, letters in groupby(starmap(_Listed, page), attrgetter("queue", "scope")):
            yield list(letters)


def _drafts(tx: Transaction, numbers: list[int], redraft: Redraft, force: bool) -> dict[int, Draft]:
    """By the letters' numbers, in the order given."""
    found = {letter.number: letter for letter in dead.read(tx, numbers)}
    return {
        letter.number: draft
        for letter in filter(None, map(found.get, numbers))
        if force or not letter.obstacle
        if (draft := redraft(letter.row))
    }


class _Guard:
    """Picks the letters of one coalescing handler that one replay may take."""

    def __init__(self, handler: AnyHandler, filters: Filters, last: int) -> None:
        self._handler, self._filters, self._last = handler, filters, last
        self._seen_keys: set[tuple[str, str]] = set()
        # Each is looked up once, or the replay would meet the messages that it has queued itself.
        self._pending: dict[tuple[str, str], _Pending] = {}

    def whole_keys(self, tx: Transaction, letters: list[_Listed]) -> list[_Listed]:
        """A key's letters go together, even from later pages, and only with their newest rival."""
        scope = letters[0].scope
        new = {(scope, one.key) for one in letters if one.key is not None} - self._seen_keys
        self._seen_keys |= new
        found = self._letters_of_keys(tx, scope, [key for _, key in new]) if new else []
        keyed = list(self._without_newer_rivals(reversed(found)))[::-1]
        # Those that died before their handler had `coalesce_by` are the older, and get a key now.
        return [one for one in letters if one.key is None] + keyed

    def without_pending_rivals(self, tx: Transaction, drafts: dict[int, Draft]) -> dict[int, Draft]:
        """It goes by drafts, because a correction or a new key function can change a key."""
        unknown = defaultdict(set)
        for draft in drafts.values():
            if draft.key is not None and (draft.scope, draft.key) not in self._pending:
                unknown[draft.scope].add(draft.key)
        for scope, keys in unknown.items():
            self._read_pending(tx, scope, list(keys))
        return {
            number: one
            for number, one in drafts.items()
            if one.key is None
            or not self._pending[one.scope, one.key].has_rival_of(self._rank(one))
        }

    def _without_newer_rivals(self, newest_first: Iterable[_Listed]) -> Iterator[_Listed]:
        """The letters that match, less those with a newer rival that stays dead."""
        newest_goes: dict[tuple[str | None, Rank | None], bool] = {}
        kinds_that_stay: dict[str | None, set[str]] = defaultdict(set)
        for one in newest_first:
            version, staying = self._rank(one), kinds_that_stay[one.key]
            may_go = one.matches and not one.redacted
            goes = newest_goes.setdefault((one.key, version), may_go)
            if version and staying - {version.kind}:
                goes = False
            if goes and one.matches:
                yield one
            if version and not goes:
                staying.add(version.kind)

    def _rank(self, message: _Listed | Draft) -> Rank | None:
        return rank(message.version) if message.version and self._handler.version_by else None

    def _letters_of_keys(self, tx: Transaction, scope: str, keys: list[str]) -> list[_Listed]:
        where = {"queue": self._handler.name, "scope": scope, "last": self._last, **self._filters}
        return list(starmap(_Listed, tx.run("dead_of_keys", keys=keys, **where)))

    def _read_pending(self, tx: Transaction, scope: str, keys: list[str]) -> None:
        statement = "pending_versions" if self._handler.version_by else "pending_keys"
        versions = defaultdict(list)
        for key, version in tx.run(statement, queue=self._handler.name, scope=scope, keys=keys):
            versions[key].append(version)
        self._pending |= {(scope, key): _Pending(versions[key]) for key in keys}
