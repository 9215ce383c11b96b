"""Keeping a key's messages in order, as items leave a batch or a batcher regroups them."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType

from thresher.core.handlers import AnyHandler
from thresher.core.messages import Members, Row

_NO_KEYS: Mapping[int, str] = MappingProxyType({})


def ordered_keys(handler: AnyHandler, rows: list[Row]) -> Mapping[int, str]:
    """By `seq`, the keys whose rows must run in order. A coalesced key's rows are one item."""
    return {row.seq: row.key for row in rows if row.key} if handler.order_by else _NO_KEYS


def keeps_key_order(items: Iterable[Members], rows: list[Row], keys: Mapping[int, str]) -> bool:
    """Whether running a batcher's items one after another would honour `order_by`."""
    if not keys:
        return True
    position = {row.seq: number for number, row in enumerate(rows)}
    latest: dict[str, int] = {}
    for item in items:
        for seq in sorted(keys.keys() & item, key=position.__getitem__):
            if latest.get(keys[seq], -1) > position[seq]:
                return False
            latest[keys[seq]] = position[seq]
    return True


def followers(items: list[Members], waiting: Iterable[int], keys: Mapping[int, str]) -> list[int]:
    """Under `order_by`, the members of items that must not run before those `waiting` have."""
    waiting = set(waiting)
    held = {keys[seq] for seq in waiting.difference(*items) if seq in keys}
    behind = []
    for item in items:
        own = {keys[seq] for seq in item if seq in keys}
        if own & held:
            behind += [seq for seq in item if seq not in waiting]
        if own & held or waiting.intersection(item):
            held |= own
    return behind


def shares_key(members: Iterable[int], items: list[Members], keys: Mapping[int, str]) -> bool:
    own = {keys[seq] for seq in members if seq in keys}
    return any(keys.get(seq) in own for item in items for seq in item)


def first_in_line(items: list[Members], index: int, keys: Mapping[int, str]) -> int:
    """The index of the item that must run before this one, or its own if none must."""
    for earlier in reversed(range(index if keys else 0)):
        if {keys[s] for s in items[earlier] if s in keys} & {keys.get(s) for s in items[index]}:
            index = earlier
    return index


def without(items: list[Members], gone: Collection[int]) -> list[Members]:
    if not gone:
        return items
    gone = set(gone)
    return [kept for item in items if (kept := tuple(seq for seq in item if seq not in gone))]
