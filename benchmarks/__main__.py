"""`make bench ARGS="..."`."""

import re
import signal
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks import chart, page, places, report, rounds, runner
from benchmarks.plan import POISONS, STEADY_RATE, STORES, TARGETS, Case
from benchmarks.results import Results
from benchmarks.rounds import attempt, say

PAGE = runner.ROOT / "docs/performance.md"


def pattern(text: str) -> re.Pattern:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(error) from None


@click.command()
@click.option("--only", type=pattern, default="", help="A regular expression for the rows to run.")
@click.option(
    "--repeats",
    type=click.IntRange(1),
    help=f"Rounds. By default {rounds.FEWEST}, and up to {rounds.MOST} for rows near their target.",
)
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
def main(
    only: re.Pattern, repeats: int | None, scale: float, steady: float | None, write: bool
) -> None:
    """Measure Thresher beside hand-written floors and its peers.

    A missed target is reported. A measurement that fails or miscounts also sets the exit code.
    """
    if write and (only.pattern or scale != 1):
        raise click.UsageError("--write needs a whole run, without --only or --scale.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up, as after Ctrl-C
    started, results = time.monotonic(), Results(scale)
    with runner.Runner() as bench:
        if steady:
            run_steady(bench, only, steady, results, write)
        else:
            run_rows(bench, only, repeats, results, write)
    for case, problem in results.problems.items():
        say(f"{case.title} {problem}")
    say(f"Took {time.monotonic() - started:.0f} s.")
    sys.exit(any(problem.startswith("failed") for problem in results.problems.values()))


def run_rows(
    bench: runner.Runner, only: re.Pattern, repeats: int | None, results: Results, write: bool
) -> None:
    rows = matching(only, TARGETS | POISONS)
    targets = {name: TARGETS[name] for name in rows if name in TARGETS}
    poisons = [POISONS[name] for name in rows if name in POISONS]
    cases = list(dict.fromkeys(case for target in targets.values() for case in target.cases))
    skip_missing(cases + poisons, results, write)
    rounds.play(bench, list(targets.values()), repeats, results)
    for case in poisons:
        attempt(bench, case, case.count, results, "poison")
    poison = report.poisons(poisons, results)
    tables = [report.rates(results), poison, report.scorecard(targets, results)]
    click.echo("\n" + "\n\n".join(filter(None, tables)))
    if write:
        setting = f"Measured on {report.setting(places.ADDRESSES, peers=True)}"
        sections = {**page.sections(results), "poison": poison, "setting": setting}
        report.replace_sections(PAGE, sections)
        PAGE.with_suffix(".svg").write_text(chart.draw(results))


def run_steady(
    bench: runner.Runner, only: re.Pattern, minutes: float, results: Results, write: bool
) -> None:
    count = max(1, round(STEADY_RATE * results.scale * minutes * 60))
    cases = [
        Case(STORES[store], (store,), "processes", count, ("steady",), {"seconds": minutes * 60})
        for store in matching(only, STORES)
    ]
    skip_missing(cases, results, write)
    with ThreadPoolExecutor() as threads:
        try:
            list(threads.map(lambda case: attempt(bench, case, count, results, "steady"), cases))
        finally:
            runner.end_all()  # Ctrl-C reaches only this thread
    text = report.steady({c.title: results.runs[c][0][0] for c in cases if c in results.runs})
    click.echo("\n" + text)
    if write:
        failures = [f"{case.title} {problem}." for case, problem in results.problems.items()]
        text = "\n\n".join([text, *failures, f"On {report.setting(STORES, peers=False)}"])
        report.replace_sections(PAGE, {"steady": text})


def matching(only: re.Pattern, names: Iterable[str]) -> list[str]:
    if found := list(filter(only.search, names)):
        return found
    raise click.UsageError(f"--only matches none of: {', '.join(names)}")


def skip_missing(cases: Iterable[Case], results: Results, write: bool) -> None:
    for case in cases:
        try:
            runner.require(case)
        except places.Missing as missing:
            if write:
                raise click.UsageError(f"--write needs a whole run, but {missing}") from None
            results.problems[case] = f"skipped: {missing}"


if __name__ == "__main__":
    main()
