"""Taking items out of a batch without letting a key's later messages overtake them."""

from collections.abc import Collection, Iterable, Mapping

from thresher.core.messages import Members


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
    return [kept for item in items if (kept := [seq for seq in item if seq not in gone])]
