"""Figures as Markdown, which serves the terminal and docs/performance.md alike."""

import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import places
from benchmarks.plan import Case, Target
from benchmarks.workload import POISON, SIZE

PEERS = ("celery", "celery-batches", "faststream", "huey", "pgmq", "pgqueuer")
LIMITS = {
    "megabytes": ("the worker's peak memory", " MB"),
    "milliseconds": ("publish to call, median", " ms"),
    "idle": ("an idle worker's share of a core", "%"),
}


@dataclass
class Results:
    scale: float
    runs: dict[Case, list[list[Any]]] = field(default_factory=dict)  # by repeat, then by step
    problems: dict[Case, str] = field(default_factory=dict)

    def values(self, case: Case, figure: str = "rate") -> list[float]:
        return [steps[-1][figure] for steps in self.runs[case]]

    def median(self, case: Case, figure: str = "rate") -> float:
        return statistics.median(self.values(case, figure))


def rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}"


def table(head: Sequence[str], align: str, rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in [head, *rows]]
    if len(cells) == 1:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * (w - 1) + (":" if a == ">" else "-") for w, a in zip(widths, align, strict=True)]
    return "\n".join(
        f"| {' | '.join(f'{c:{a}{w}}' for c, a, w in zip(row, align, widths, strict=True))} |"
        for row in [cells[0], rule, *cells[1:]]
    )


def rates(results: Results) -> str:
    rows = []
    for case, runs in results.runs.items():
        if case not in results.problems and "rate" in runs[0][-1]:
            values = results.values(case)
            spread = f"{rounded(min(values))} to {rounded(max(values))}"
            count = case.scaled(results.scale)
            rows.append((case.title, f"{count:,}", rounded(results.median(case)), spread))
    return table(["Case", "Messages", "Per second", "Range"], "<>>>", rows)


def targets(chosen: Mapping[str, Target], results: Results) -> str:
    rows = []
    for name, target in chosen.items():
        case, against = target.case, target.against
        what, unit = (against.title, "x") if against else LIMITS[target.figure]
        goal = f"{'at least' if against else 'under'} {target.bound:g}{unit}"
        if problem := results.problems.get(case) or results.problems.get(against):
            rows.append((f"`{name}`", what, "", goal, problem.partition(":")[0]))
            continue
        value = results.median(case, target.figure) / (results.median(against) if against else 1)
        met = value >= target.bound if against else value < target.bound
        rows.append((f"`{name}`", what, f"{value:.2f}{unit}", goal, "yes" if met else "**no**"))
    return table(["Row", "Compared with, or measuring", "Result", "Target", "Met"], "<<>><", rows)


def poison_fates(steps: Sequence[Any]) -> tuple[int, int, int, str, int]:
    """The healthy messages handled, still queued and lost; the poison's fate; and the calls."""
    _, *workers = steps
    handled = len({number for worker in workers for number in worker["handled"]} - {POISON})
    left, dead = workers[-1]["left"], workers[-1]["dead"]
    queued = min(left, SIZE - 1 - handled)
    fate = "dead letter" if dead else "still queued" if left > queued else "lost"
    fate = "suspect" if workers[-1].get("suspects") else fate
    return handled, queued, SIZE - 1 - handled - queued, fate, sum(w["calls"] for w in workers)


def poisons(cases: Iterable[Case], results: Results) -> str:
    rows = [
        (case.title, "", "", "", results.problems[case].partition(":")[0], "")
        if case in results.problems
        else (case.title, *poison_fates(results.runs[case][0]))
        for case in cases
    ]
    return table(
        ["System", "Handled", "Still queued", "Lost", "The poison", "Calls"], "<>>><>", rows
    )


def steady(samples: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    columns = {
        "minute": ("Minute", "g"),
        "rate": ("Per second", ",.0f"),
        "store": ("Store, MB", ".1f"),
        "pending": ("Pending", ","),
        "milliseconds": ("Delay, ms", ",.0f"),
        "cpu": ("Worker CPU, %", ".0f"),
        "megabytes": ("Worker peak, MB", ".0f"),
    }
    rows = [
        (store, *(format(sample[name], form) for name, (_, form) in columns.items()))
        for store, series in samples.items()
        for sample in series
    ]
    return table(["Store", *(title for title, _ in columns.values())], "<>>>>>>>", rows)


def setting(kinds: Iterable[str], peers: bool) -> str:
    """The hardware and the versions."""
    if sys.platform == "darwin":
        cpu = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    else:
        named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        cpu = named[1] if named else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    software = [f"Python {platform.python_version()}", *map(places.version, kinds)]
    software += [f"{name} {version(name)}" for name in ("thresher", "msgspec", "psycopg")]
    if peers:
        pins = dict(
            re.findall(r"(?m)^(\S+)==(\S+)", Path(__file__).with_name("peers.txt").read_text())
        )
        software += [f"{name} {pins[name]}" for name in PEERS]
    return (
        f"{os.cpu_count()} cores of {cpu.strip()}, {memory:.0f} GiB, {platform.system()}, and a "
        f"disk that syncs in {places.sync_milliseconds():.2f} ms.\n{', '.join(software)}."
    )


def replace_sections(page: Path, sections: Mapping[str, str]) -> None:
    text = page.read_text()
    for name, body in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        text = f"{text[: text.index(start)]}{start}\n\n{body}\n\n{text[text.index(end) :]}"
    page.write_text(text)
