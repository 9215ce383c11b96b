"""`Limit`: a quota that handlers and workers share by name."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from thresher.core.display import counted
from thresher.core.errors import ConfigError
from thresher.core.names import check_name
from thresher.core.times import Duration, seconds, shown

MAX_COUNT = 10**15
# Outside these, a hundredth of `per` cannot be reckoned with beside a time of day.
SHORTEST_PER = 1e-6
LONGEST_PER = 1e12


@dataclass(frozen=True)
class Limit:
    """In any `per` seconds, at most so many `calls` start, with so many `items` and so much
    `weight` in all. At most `concurrency` run at once. With `per_tenant`, each tenant has that."""

    name: str
    _: KW_ONLY
    calls: int | None = None
    items: int | None = None
    weight: float | None = None
    per: Duration = 60
    concurrency: int | None = None
    per_tenant: bool = False

    def __post_init__(self) -> None:
        name, weight = check_name(self.name, "limit"), self.weight
        object.__setattr__(self, "per", seconds(self.per, f"Limit {name}: per", positive=True))
        if not SHORTEST_PER <= self.window <= LONGEST_PER:
            raise ConfigError(
                f"Limit {name}: per must be from {SHORTEST_PER:g} to {LONGEST_PER:g} seconds; "
                f"got {shown(self.per)}."
            )
        for option in ("calls", "items", "concurrency"):
            count = getattr(self, option)
            if count is not None and not (type(count) is int and 0 < count <= MAX_COUNT):
                raise ConfigError(
                    f"Limit {name}: {option} must be a whole number above 0, and at most "
                    f"{MAX_COUNT:g}; got {shown(count)}."
                )
        if weight is not None and not (isinstance(weight, int | float) and 0 < weight <= MAX_COUNT):
            raise ConfigError(
                f"Limit {name}: weight must be a number above 0, and at most {MAX_COUNT:g}; "
                f"got {shown(weight)}."
            )
        if not (self.has_rate or self.concurrency):
            raise ConfigError(
                f"Limit {name} limits nothing. Give it calls, items, weight or concurrency."
            )

    @property
    def has_rate(self) -> bool:
        return bool(self.calls or self.items or self.weight)

    @property
    def window(self) -> float:
        """`per`, in seconds."""
        return seconds(self.per, "per")

    def describe(self) -> str:
        """What it allows, as in `500 calls in 60 s, for each tenant`."""
        counts = [(self.calls, "call"), (self.items, "item")]
        rates = [counted(count, noun) for count, noun in counts if count]
        rates += [f"a weight of {self.weight:,.10g}"] if self.weight else []
        parts = [f"{' and '.join(rates)} in {self.window:g} s"] if rates else []
        parts += [f"{counted(self.concurrency, 'call')} at once"] if self.concurrency else []
        return ", ".join([*parts, *["for each tenant"] * self.per_tenant])


def check_limits(limits: Iterable[Limit], handler: str) -> tuple[Limit, ...]:
    """By name, which is the order in which every worker locks them."""
    listed = list(limits) if isinstance(limits, Iterable) else [None]
    checked = [limit for limit in listed if isinstance(limit, Limit)]
    if len(checked) < len(listed):
        raise ConfigError(f'{handler}: limits takes a list, as in [Limit("openai", calls=500)].')
    check_one_meaning(checked)
    return tuple(sorted(set(checked), key=lambda limit: limit.name))


def check_one_meaning(limits: Iterable[Limit]) -> None:
    by_name: dict[str, Limit] = {}
    for limit in limits:
        if by_name.setdefault(limit.name, limit) != limit:
            raise ConfigError(
                f"Two different limits are named {limit.name}, and a name stands for one quota. "
                "Define it once and use it in each handler, or give each its own name."
            )


def tightest(limits: Iterable[Limit], option: str) -> float:
    return min((getattr(limit, option) or math.inf for limit in limits), default=math.inf)
