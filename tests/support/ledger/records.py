"""What the ledger knows. Times are `time.monotonic()`, which all processes of a machine share."""

import json
import math
from dataclasses import dataclass, field


@dataclass
class Message:
    id: str
    queue: str
    key: str | None
    tenant: str | None
    priority: int = 0
    delay: float | None = None
    expires_in: float | None = None
    deduplicated: bool = False  # published with `id=`, and perhaps several times


@dataclass
class Act:
    """A publish, an operator's call or a strike. Any effect came between its two times."""

    kind: str
    target: str | int  # a message's id, a queue, or a worker's process id
    began: float
    ended: float
    sure: bool = True  # False if it raised, and so may or may not have taken effect


@dataclass
class Member:
    id: str
    key: str | None
    attempts: int
    envelope: list  # what must be the same in every call: id, tenant, headers and send time


@dataclass
class Call:
    id: str
    worker: int
    queue: str
    tenant: str | None
    items: list[str]
    members: list[Member]
    began: float
    ended: float = math.inf
    passed: bool = False

    def __post_init__(self):
        self.ids = {member.id for member in self.members}


@dataclass
class Census:
    """What a store held at some moment between two times."""

    began: float
    ended: float
    states: dict[str, str]  # of pending messages and dead letters, by id
    booked: list[tuple[str, str]]  # the rows that `book` has committed: a message and a call


@dataclass
class Era:
    """The time between two of the store's steps back. A restore or a failover begins a new one."""

    began: float
    first: Census  # its times are those of the backup, or of the standby's falling behind
    last: Census | None = None  # taken once nobody can reach the store
    ended: float = math.inf


@dataclass
class Ledger:
    messages: dict[str, Message] = field(default_factory=dict)
    acts: list[Act] = field(default_factory=list)
    eras: list[Era] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


def read_calls(lines):
    """The calls that the workers wrote down, in the order in which they began."""
    calls = {}
    for entry in map(json.loads, lines):
        if "began" in entry:
            entry["members"] = [Member(*member) for member in entry["members"]]
            calls[entry["id"]] = Call(**entry)
        else:
            calls[entry["id"]].ended, calls[entry["id"]].passed = entry["ended"], entry["passed"]
    return sorted(calls.values(), key=lambda call: call.began)
