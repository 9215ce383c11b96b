"""Figures as Markdown tables."""

import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import places
from benchmarks.plan import FIGURES, Case, Target
from benchmarks.results import Results
from benchmarks.workload import POISON, SIZE

PEERS = ("awa-pg", "celery", "celery-batches", "faststream", "huey", "pgmq", "pgqueuer")


def rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}"


def spread(values: Sequence[float], show: Callable[[float], str]) -> tuple[str, str]:
    """The median, and the range if there is one."""
    least, most = show(min(values)), show(max(values))
    return show(statistics.median(values)), "" if least == most else f"{least} to {most}"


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
    rows = [
        (case.title, f"{case.scaled(results.scale):,}", *spread(results.figures(case), rounded))
        for case, runs in results.runs.items()
        if case not in results.problems and "rate" in runs[0][-1]
    ]
    return table(["Case", "Messages", "Per second", "Range"], "<>>>", rows)


def scorecard(chosen: Mapping[str, Target], results: Results) -> str:
    rows = []
    for name, target in chosen.items():
        figure = FIGURES[target.figure]
        goal = "none" if target.bound is None else f"{figure.relation} {target.bound:g}"
        if problem := results.problem(target):
            rows.append((name, "", "", "", "", goal, problem.partition(":")[0]))
            continue
        values = results.values(target)
        what = results.rival(target).title if target.against else figure.meaning
        met = "yes" if target.met_by(statistics.median(values)) else "NO"
        met = "" if target.bound is None else met
        rows.append((name, what, *spread(values, figure.show), len(values), goal, met))
    head = ["Row", "Compared with, or measuring", "Median", "Range", "Runs", "Target", "Met"]
    return table(head, "<<>>>><", rows)


def poison_fates(workers: Sequence[Any]) -> tuple[int, int, int, str, int]:
    """The healthy messages handled, still queued and lost; the poison's fate; and the calls."""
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
        "history": ("History", ",.0f"),
        "store": ("Store, MB", ".1f"),
        "milliseconds": ("Delay, ms", ",.0f"),
        "cpu": ("Worker CPU, %", ".0f"),
        "megabytes": ("Worker peak, MB", ".0f"),
    }
    rows = [
        (store, *(format(sample[name], form) for name, (_, form) in columns.items()))
        for store, series in samples.items()
        for sample in (series[0], series[-1])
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
