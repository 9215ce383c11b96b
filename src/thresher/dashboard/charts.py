"""From a queue's tallies to the geometry of its charts. A template draws them."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from thresher.core.display import brief
from thresher.stores.admin.charts import SLOT, Tally, slot_at
from thresher.stores.admin.timings import Timed, Timing

# The plot's edges, in a picture of 360 by 124.
LEFT, RIGHT, TOP, BOTTOM = 38, 354, 8, 104
MAX_POINTS = 90
# With no tally for longer than this, no worker was up, and the backlog is unknown.
SILENCE = 60

# Points of (time, value) that one line joins.
Run = list[tuple[float, float]]


class Series(NamedTuple):
    name: str
    line: str
    area: str


class Chart(NamedTuple):
    title: str
    summary: str
    series: list[Series]
    levels: list[tuple[float, str]]  # the height and label of each grid line


def charts(tallies: Mapping[int, Tally], backlog: int, now: float, window: int) -> list[Chart]:
    """The last `window` seconds. `backlog` is the count as of now."""
    step = math.ceil(window / SLOT / MAX_POINTS)
    # The current slot is still filling, and would show as a drop.
    end = slot_at(now) // step * step
    buckets = {
        (first + step / 2) * SLOT: [tallies[s] for s in range(first, first + step) if s in tallies]
        for first in range(end - window // SLOT + step, end, step)
    }

    def total(field: str) -> Run:
        return [(at, sum(getattr(t, field) for t in group)) for at, group in buckets.items()]

    def chart(title: str, summary: str, **series: list[Run]) -> Chart:
        return _plot(title, summary, series, now - window, now)

    handled, dead = ([(at, n / (step * SLOT)) for at, n in total(f)] for f in ("handled", "dead"))
    calls = dict(total("calls"))
    sizes = _above_zero([(at, n / max(calls[at], 1)) for at, n in total("items")])
    return [
        chart(
            "Throughput",
            f"{compact(handled[-1][1])} / s",
            handled=[handled],
            dead=_above_zero(dead),
        ),
        chart("Backlog", f"{backlog:,}", backlog=_backlog(tallies, backlog, now - window, now)),
        chart("Batch size", compact(sizes[-1][-1][1]) if sizes else "no calls", size=sizes),
    ]


def timing_charts(
    timed: Mapping[tuple[int, Timed], Timing], now: float, window: int
) -> list[Chart]:
    """`timed` is by minute. A line breaks at a minute with no call."""
    minutes = range(int(now - window) // 60 + 1, int(now) // 60 + 1)

    def chart(kind: Timed, title: str) -> Chart:
        known = {m: timed[m, kind] for m in minutes if (m, kind) in timed}
        series = {
            part: _above_zero(
                [(min(60 * m + 30, now), getattr(known.get(m), part, 0)) for m in minutes]
            )
            for part in ("median", "p95")
        }
        summary = brief(known[max(known)].median) if known else "no calls"
        in_ms = max((timing.p95 for timing in known.values()), default=1) < 1
        if in_ms:
            series = {p: [[(t, 1e3 * v) for t, v in run] for run in s] for p, s in series.items()}
        return _plot(f"{title}, {'ms' if in_ms else 's'}", summary, series, now - window, now)

    return [chart("call", "Call time"), chart("wait", "Wait time")]


def compact(value: float) -> str:
    """Three figures at most, as in 0.25, 480 and 12.5k."""
    value = float(f"{value:.3g}")
    for suffix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{round(value, 2):g}"


def _above_zero(points: Run) -> list[Run]:
    return [list(run) for drawn, run in groupby(points, lambda point: point[1] > 0) if drawn]


def _backlog(tallies: Mapping[int, Tally], latest: int, start: float, now: float) -> list[Run]:
    points = [(min((slot + 0.5) * SLOT, now), tally.backlog) for slot, tally in tallies.items()]
    runs: list[Run] = []
    heard_at = -math.inf
    for at, backlog in [*points, (now, latest)]:
        if at > heard_at + SILENCE:
            runs.append([])
        heard_at = at
        if backlog is not None and at >= start:
            runs[-1].append((at, backlog))
    return [run for run in runs if run]


def _plot(
    title: str, summary: str, series: Mapping[str, Sequence[Run]], start: float, end: float
) -> Chart:
    values = [value for runs in series.values() for run in runs for _, value in run]
    top = _round_up(max(values, default=0))

    def x(at: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * max(0, at - start) / (end - start), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / top, 1)

    drawn = []
    for name, runs in series.items():
        line = area = ""
        for run in runs:
            path = "M" + "L".join(f"{x(at)} {y(value)}" for at, value in run)
            line += f"{path}h0"  # with a round cap, a lone point is then a dot
            area += f"{path}V{BOTTOM}H{x(run[0][0])}Z"
        if line:
            drawn.append(Series(name, line, area))
    return Chart(title, summary, drawn, [(y(v), compact(v)) for v in (0, top / 2, top)])


def _round_up(value: float) -> float:
    """The top of an axis: a round number with a round half."""
    unit = 10.0 ** math.floor(math.log10(max(value, 2)))
    return next(n * unit for n in (1, 2, 4, 6, 8, 10) if n * unit >= max(value, 2))
