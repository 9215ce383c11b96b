"""`make bench ARGS="..."`."""

import re
import signal
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import click

from benchmarks import chart, places, report, runner
from benchmarks.plan import POISONS, STEADY_RATE, STORES, TARGETS, Case

PAGE = runner.ROOT / "docs/performance.md"
say = partial(click.echo, err=True)


def pattern(text: str) -> re.Pattern:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(error) from None


@click.command()
@click.option("--only", type=pattern, default="", help="A regular expression for the rows to run.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--scale",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    help="Multiplies each count of messages, and the steady run's rate.",
)
@click.option(
    "--steady",
    type=click.FloatRange(0, min_open=True),
    is_flag=False,
    flag_value=10,
    metavar="[MINUTES]",
    help="The steady run instead, for 10 minutes unless given.",
)
@click.option("--write", is_flag=True, help="Put the figures in docs/performance.md.")
def main(only: re.Pattern, repeats: int, scale: float, steady: float | None, write: bool) -> None:
    """Measure Thresher beside hand-written floors and its peers.

    A missed target is reported. A measurement that fails or miscounts also sets the exit code.
    """
    if write and (only.pattern or scale != 1):
        raise click.UsageError("--write needs a whole run, without --only or --scale.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up, as after Ctrl-C
    started, results = time.monotonic(), report.Results(scale)
    if steady:
        sections = run_steady(only, steady, results, write)
    else:
        sections = run_rows(only, repeats, results, write)
    click.echo("\n" + "\n\n".join(filter(None, sections.values())))
    for case, problem in results.problems.items():
        say(f"{case.title} {problem}")
    say(f"Took {time.monotonic() - started:.0f} s.")
    if write:
        report.replace_sections(PAGE, sections)
        if not steady:
            PAGE.with_suffix(".svg").write_text(chart.draw(results))
    sys.exit(any(problem.startswith("failed") for problem in results.problems.values()))


def run_rows(
    only: re.Pattern, repeats: int, results: report.Results, write: bool
) -> dict[str, str]:
    rows = matching(only, TARGETS | POISONS)
    targets = {name: TARGETS[name] for name in rows if name in TARGETS}
    poisons = [POISONS[name] for name in rows if name in POISONS]
    pairs = [(target.case, target.against) for target in targets.values()]
    cases = list(dict.fromkeys(case for pair in pairs for case in pair if case))
    skip_missing(cases + poisons, results, write)
    # Whole rounds, so that a slow minute falls on every system alike.
    for repeat in range(1, repeats + 1):
        for case in cases:
            attempt(case, case.scaled(results.scale), results, f"{repeat}/{repeats}")
    for case in poisons:
        attempt(case, case.count, results, "poison")
    sections = {
        "rates": report.rates(results),
        "targets": report.targets(targets, results),
        "poison": report.poisons(poisons, results),
    }
    if write:
        setting = report.setting(places.ADDRESSES, peers=True)
        sections["chart"] = "![Drain rates of Thresher, the floors and the peers](performance.svg)"
        sections["setting"] = f"Medians of {repeats}, on {setting}"
    return sections


def run_steady(
    only: re.Pattern, minutes: float, results: report.Results, write: bool
) -> dict[str, str]:
    count = max(1, round(STEADY_RATE * results.scale * minutes * 60))
    cases = [
        Case(STORES[store], (store,), "processes", count, ("steady",), {"seconds": minutes * 60})
        for store in matching(only, STORES)
    ]
    skip_missing(cases, results, write)
    with ThreadPoolExecutor() as threads:
        try:
            list(threads.map(lambda case: attempt(case, count, results, "steady"), cases))
        finally:
            runner.end_all()  # Ctrl-C reaches only this thread
    text = report.steady({c.title: results.runs[c][0][0] for c in cases if c in results.runs})
    if write:
        failures = [f"{case.title} {problem}." for case, problem in results.problems.items()]
        text = "\n\n".join([text, *failures, f"On {report.setting(STORES, peers=False)}"])
    return {"steady": text}


def matching(only: re.Pattern, names: Iterable[str]) -> list[str]:
    if found := list(filter(only.search, names)):
        return found
    raise click.UsageError(f"--only matches none of: {', '.join(names)}")


def skip_missing(cases: Iterable[Case], results: report.Results, write: bool) -> None:
    for case in cases:
        try:
            runner.require(case)
        except places.Missing as missing:
            if write:
                raise click.UsageError(f"--write needs a whole run, but {missing}") from None
            results.problems[case] = f"skipped: {missing}"


def attempt(case: Case, count: int, results: report.Results, label: str) -> None:
    if case in results.problems:
        return
    started = time.monotonic()
    try:
        steps = runner.measure(case, count)
    except runner.Failed as failure:
        shown = results.problems[case] = f"failed: {failure}"
    else:
        results.runs.setdefault(case, []).append(steps)
        shown = f"{report.rounded(steps[-1]['rate'])}/s" if "rate" in steps[-1] else "done"
    say(f"{label} {case.title}: {shown} ({time.monotonic() - started:.1f} s)")


if __name__ == "__main__":
    main()
