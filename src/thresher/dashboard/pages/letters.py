"""Dead letters: the list, one letter, and replaying and discarding them."""

import hashlib
import json
from contextlib import suppress
from functools import partial
from typing import Any, cast

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thresher.core.codec import decode_headers
from thresher.core.display import MAX_SHOWN
from thresher.core.errors import ConfigError, MessageError, printable
from thresher.core.keys import show_key
from thresher.core.messages import Draft
from thresher.core.written import read_body
from thresher.dashboard.addresses import address, back, number, texts
from thresher.dashboard.jobs import Job, Work
from thresher.dashboard.views import PAGE, Page, Redirect, Views
from thresher.dead_letters import checked, codec_of, corrected, editable_body, handler_of
from thresher.filters import total
from thresher.stores.admin import browse, dead
from thresher.stores.admin import replay as replaying
from thresher.stores.admin.dead import Filters
from thresher.stores.queue import bundles

# The list shows each group's commonest error texts, from among its newest letters.
TEXTS_LISTED, LETTERS_READ = 3, 1_000
# A question reads every letter that it is about.
TEXTS_ASKED = 10
NAMED = 10  # of the letters that a question is about
LONGEST_TEXT, LONGEST_PART = 200, 1_000


def listing(views: Views, query: QueryParams) -> Page:
    database, (given, filters) = views.database, _filters(views, query)
    before = number(query, "before")
    groups = browse.groups(database, filters)
    found = list(browse.newest(database, filters, groups, PAGE + 1, before or browse.END))
    return views.page(
        "letters",
        query,
        given=given,
        groups=groups,
        texts=[browse.texts(database, filters, g, TEXTS_LISTED, LETTERS_READ) for g in groups],
        letters=found[:PAGE],
        older=found[PAGE - 1].number if len(found) > PAGE else None,
        paged=before is not None,
    )


def one(views: Views, query: QueryParams) -> Page:
    return _letter_page(views, query, _letter(views, query))


def correct(views: Views, query: QueryParams) -> Page | Redirect:
    """Replay a letter with the body that was typed. A bad one comes back to be typed on."""
    runtime, typed = views.app.runtime, query.get("body", "")

    def plan() -> tuple[Job, Work]:
        letter = _letter(views, query)
        codec = codec_of(letter, handler_of(runtime, letter.row))
        draft = corrected(runtime, letter.row, read_body(typed.encode(), codec))
        if "force" not in query and (why := _obstacle(views, letter, draft)):
            raise _NeedsForce(f"only a forced replay takes it, because {why}.")
        return _replay(views, query, {"number": letter.number}, lambda row: draft, 1)

    try:
        return views.run("correct", query, plan, back(query, "/dead"))
    except MessageError as error:
        return _letter_page(views, query, _letter(views, query), typed, error)


def confirm(action: str, views: Views, query: QueryParams) -> Page:
    given, filters = _filters(views, query)
    groups = browse.groups(views.database, filters)
    if not groups:
        raise HTTPException(404, "These dead letters are gone, replayed or discarded.")
    return views.page(
        "confirm_letters",
        query,
        back=_origin(query, given),
        action=action,
        given=given,
        # What dies after this page was drawn is not what the visitor agreed to.
        fields={"through": max(group.number for group in groups), "shown": _checksum(groups)},
        groups=groups,
        texts=[browse.texts(views.database, filters, group, TEXTS_ASKED) for group in groups],
        named=list(browse.newest(views.database, filters, groups, NAMED)),
        has_changed="changed" in query,
    )


def act(action: str, views: Views, query: QueryParams) -> Redirect:
    given, filters = _filters(views, query)
    origin = _origin(query, given)
    if "number" not in given:
        if "through" not in query or "shown" not in query:
            raise HTTPException(400, "This post does not say which letters it was shown.")
        filters["through"] = number(query, "through")

    def plan() -> tuple[Job, Work]:
        groups = browse.groups(views.database, filters)
        if groups and "number" not in given and _checksum(groups) != query["shown"]:
            raise _Changed
        count = sum(group.letters for group in groups)
        if action == "replay":
            return _replay(views, query, filters, views.app.runtime.redraft, count)
        return Job("discard-letters", count), partial(total, dead.discard(views.database, filters))

    try:
        return views.run(f"{action}-letters", query, plan, origin)
    except _Changed:
        return Redirect(address(f"/dead/{action}", **given, back=origin, changed=1))


class _NeedsForce(MessageError):
    """A corrected body is sound, but a replay would skip its letter."""


class _Changed(Exception):
    """The letters that match are not those that were shown."""


def _checksum(groups: list[browse.Group]) -> str:
    return f"{sum(group.letters for group in groups)}-{sum(group.checksum for group in groups)}"


def _replay(
    views: Views, query: QueryParams, filters: Filters, redraft: replaying.Redraft, count: int
) -> tuple[Job, Work]:
    handlers, force = views.app.handlers, "force" in query
    steps = replaying.replay(views.database, filters, handlers, redraft, force, dry_run=False)
    return Job("replay-letters", count), partial(total, steps)


def _letter(views: Views, query: QueryParams) -> dead.Stored:
    if letter := browse.letter(views.database, number(query, "number") or 0):
        return letter
    raise HTTPException(404, "This dead letter is gone. It was replayed or discarded.")


def _obstacle(views: Views, letter: dead.Stored, draft: Draft) -> str | None:
    handler = views.app.handlers.get(letter.row.queue)
    return replaying.obstacle(views.database, letter, handler, draft)


def _letter_page(
    views: Views,
    query: QueryParams,
    letter: dead.Stored,
    typed: str = "",
    refusal: MessageError | None = None,
) -> Page:
    row, editable = letter.row, None
    with suppress(ConfigError):  # it has no handler, or is of none of that one's classes
        body = editable_body(letter, handler_of(views.app.runtime, row))
        if not row.hidden and len(body) <= MAX_SHOWN:
            editable = _escaped(body.decode(errors="replace"))
    draft = views.app.runtime.redraft(row)
    return views.page(
        "letter",
        query,
        back=back(query, "/dead"),
        number=letter.number,
        row=row,
        key=None if views.redacts else show_key(row.key),
        bundles=bundles.of_member(views.database, row.bundles),
        class_name=letter.class_name,
        is_refused=draft is None,
        obstacle=_obstacle(views, letter, draft) if draft else letter.obstacle,
        headers=decode_headers(row.headers),
        editable=typed if refusal else editable,
        refusal=str(refusal or ""),
        needs_force=isinstance(refusal, _NeedsForce),
    )


def _escaped(body: str) -> str:
    """What would hide or reorder the text is written as JSON's escapes, which mean the same."""
    return "".join(c if c in "\n\t" or printable(c) == c else json.dumps(c)[1:-1] for c in body)


def _origin(query: QueryParams, given: dict[str, Any]) -> str:
    return back(query, address("/dead", **given | {"number": None}))


def naming(text: str) -> dict[str, str | None]:
    """The filters for one error text. A long one would not fit in an address."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:20] if text[LONGEST_TEXT:] else None
    return {"error": text[:LONGEST_TEXT], "digest": digest}


def _filters(views: Views, query: QueryParams) -> tuple[dict[str, Any], Filters]:
    """The filters as a link carries them, and as the store takes them."""
    given = texts(query, "handler", "tenant", "error_type", "bundle") | views.key_in(query)
    filters = checked(cast(Any, given))
    typed = texts(query, "id", "containing")
    given |= {name: value.strip() for name, value in typed.items() if value.strip()}
    if "id" in given:
        filters["ids"] = [given["id"]]
    if len(given.get("containing", "")) > LONGEST_PART:
        raise HTTPException(400, f"The text to look for may have {LONGEST_PART:,} characters.")
    if "containing" in given:
        filters |= browse.containing(given["containing"])
    if "number" in query:
        given["number"] = filters["number"] = number(query, "number")
    if "error" in query:
        given |= texts(query, "error", "digest")
        whole = given["error"]
        if digest := given.get("digest"):
            alike = browse.texts_starting(views.database, filters, whole)
            whole = next((t for t in alike if naming(t)["digest"] == digest), whole + digest)
        filters["error"] = whole
    return given, filters
