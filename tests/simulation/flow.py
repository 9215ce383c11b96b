"""A world's flow control: the options that it draws, and what must hold of them."""

from collections import defaultdict
from datetime import UTC, datetime
from functools import partial

import thresher
from thresher.core.policy.state import Kind

DAY = 86_400
ROUNDING = 1e-6
# The ways in which `version_by` may give a message's version. Each keeps the order of versions.
KINDS = {
    "number": lambda version: version,
    "time": lambda version: datetime.fromtimestamp(version, UTC),
    "tuple": lambda version: divmod(version, 3),
}


class Flow:
    def __init__(self, random, keying):
        self.priorities = random.choice([[0], [0], [-1, 0], [-1, 0, 0, 3]])
        self.versioned = keying == "coalesce_by" and random.random() < 0.5
        self.debounce = random.choice([None, None, None, 0.3, 5])
        self.max_wait = self.debounce and self.debounce * random.choice([1, 4])
        self.limit = None
        if random.random() < 0.3:
            counts = {"calls": [1, 5], "items": [3, 30], "weight": [5, 40], "concurrency": [1, 3]}
            chosen = random.sample(list(counts), random.choice([1, 1, 2, 4]))
            self.limit = thresher.Limit(
                "api",
                per=random.choice([0.1, 2]),
                per_tenant=random.random() < 0.5,
                **{option: random.choice(counts[option]) for option in chosen},
            )
        self.kinds = random.sample(list(KINDS), random.choice([1, 3])) if self.versioned else []
        self.handled_versions = {}  # by lane, the latest, its kind and when it was handled
        self.sent_behind = set()  # messages, while the clock was behind a time that it had shown
        self.displaced = set()  # those whose arrival the store cannot tell, after a step back
        self._counts_from = 0  # in real time
        self._kind_of = {}  # by message, as it was last published
        self._deploys = 0
        self._calls = defaultdict(list)  # by account, when each was leased and its items' weights

    def __str__(self):
        return f"{self.priorities}, versions {self.kinds}, {self.debounce=}, {self.limit}"

    @property
    def counts_weight(self):
        return bool(self.limit and self.limit.weight)

    def options(self):
        """Those of the next deploy, which may change the kind of the versions."""
        options = {"limits": [self.limit] if self.limit else []}
        if self.versioned:
            self._deploys += 1
            options["version_by"] = partial(
                self._version, self.kinds[self._deploys % len(self.kinds)]
            )
        if self.debounce:
            options |= {"debounce": self.debounce, "max_wait": self.max_wait}
        return options

    def is_too_heavy(self, message):
        return self.counts_weight and message.weight > self.limit.weight

    def is_outdated(self, message):
        version, kind, at = self.handled_versions.get(message.lane, (-1, None, 0))
        is_lower = message.version < version and self._kind_of[message.n] == kind
        return is_lower and message.sent_at < at + DAY

    def check_lease(self, lease, messages, running, dropped, pending):
        """`messages` are by `seq`. `running` has a message of each other call that counts.
        `dropped` are the messages that this exchange found expired or outdated."""
        if self.limit and self.limit.concurrency and lease.kind is not Kind.RECOVER:
            account = self._account(next(iter(messages.values())))
            beside = [message for message in running if self._account(message) == account]
            assert len(beside) < self.limit.concurrency, "too many calls at once"
        scope = next(iter(messages.values())).lane[:2]
        if self.debounce and lease.kind is Kind.FRESH:
            if any(m.n in self.displaced and m.lane[:2] == scope for m in [*pending, *dropped]):
                return
            times = {row.seq: row.sort_time for row in lease.rows}
            times |= {seq: m.sent_at for seq, m in messages.items() if m.n in self.sent_behind}
            by_key = lease.rows[0].key and not lease.keys
            for group in lease.items if by_key else [list(times)]:
                oldest, newest = min(map(times.get, group)), max(map(times.get, group))
                lane = messages[group[0]].lane  # its `max_wait` may have run from one of those
                oldest = min([oldest, *(m.sent_at for m in dropped if m.lane == lane)])
                due = min(newest + self.debounce, oldest + self.max_wait)
                assert lease.began_at >= due, "it has not been quiet for long enough"

    def forget_calls(self, now):
        """The store has lost count of those that were leased until now."""
        self._calls.clear()
        self._counts_from = now + ROUNDING

    def check_call(self, items, leased_at):
        """`items` has the messages that each of the handler's items is made of."""
        if not (limit := self.limit) or leased_at < self._counts_from:
            return
        calls = self._calls[self._account(items[0][0])]
        calls.append((leased_at, [sum(message.weight for message in item) for item in items]))
        near = [call for call in calls if abs(call[0] - leased_at) < limit.per]
        for start in {at for at, _ in near if at <= leased_at}:  # each window that it is in
            window = [weights for at, weights in near if start <= at < start + limit.per]
            assert len(window) <= (limit.calls or 1e9), "too many calls"
            assert sum(map(len, window)) <= (limit.items or 1e9), "too many items"
            assert sum(map(sum, window)) <= (limit.weight or 1e9), "too much weight"

    def note_handled(self, members, now):
        """The members of one item. Its handler saw the last."""
        value = members[-1]
        if self.versioned and value.key is not None:
            kind = self._kind_of[value.n]
            assert value.version == max(m.version for m in members if self._kind_of[m.n] == kind)
            assert not self.is_outdated(value), "a key goes back to a lower version"
            self.handled_versions[value.lane] = value.version, kind, now

    def _version(self, kind, message):
        self._kind_of[message.n] = kind
        return KINDS[kind](message.version)

    def _account(self, message):
        return message.tenant if self.limit.per_tenant else None
