"""The order of the runs.

A shared machine's speed drifts from minute to minute, so two rates make a fair ratio only if they
were measured back to back. A round gives each ratio one such pair.
"""

import time
from collections.abc import Sequence
from functools import partial

import click

from benchmarks.plan import Case, Target
from benchmarks.report import rounded
from benchmarks.results import Results
from benchmarks.runner import Failed, Runner

FEWEST, MOST = 3, 9
SECONDS = 600  # after this, only the rounds that every row gets are played

say = partial(click.echo, err=True)


def chains(targets: Sequence[Target]) -> list[list[Case]]:
    """Lists of cases, in which the two sides of each ratio are neighbours exactly once.

    A run in the middle of a list serves two ratios.
    """
    pairs = [(target.case, other) for target in targets for other in target.against]
    paired = {case for pair in pairs for case in pair}
    found = []
    while pairs:
        chain = list(pairs.pop(0))
        for _ in ("one end", "the other"):
            chain.reverse()
            while pair := next((pair for pair in pairs if chain[-1] in pair), None):
                pairs.remove(pair)
                chain.append(pair[1] if pair[0] is chain[-1] else pair[0])
        found.append(chain)
    alone = dict.fromkeys(target.case for target in targets if target.case not in paired)
    return found + [[case] for case in alone]


def play(bench: Runner, targets: Sequence[Target], repeats: int | None, results: Results) -> None:
    """Without `repeats`, spend the time that is left on the rows that are still undecided."""
    deadline = time.monotonic() + SECONDS
    for number in range(1, (repeats or MOST) + 1):
        extra = not repeats and number > FEWEST
        due = [
            target
            for target in targets
            if not results.problem(target)
            and (number == 1 or not target.case.once)
            and (not extra or results.undecided(target))
        ]
        for chain in chains(due):
            if extra and time.monotonic() > deadline:
                return
            # Each side takes its turn at going first.
            _play_chain(bench, chain if number % 2 else chain[::-1], results, f"round {number}")


def _play_chain(bench: Runner, chain: Sequence[Case], results: Results, label: str) -> None:
    for case in chain:  # no fill comes between two runs of a pair
        try:
            if case not in results.problems:
                bench.prepare(case, case.scaled(results.scale))
        except Failed as failure:
            results.problems[case] = f"failed: {failure}"
    previous = None
    for case in chain:
        attempt(bench, case, case.scaled(results.scale), results, label)
        if results.has(previous) and results.has(case):
            results.pair(previous, case)
        previous = case


def attempt(bench: Runner, case: Case, count: int, results: Results, label: str) -> None:
    if case in results.problems:
        return
    started = time.monotonic()
    try:
        steps = bench.measure(case, count)
    except Failed as failure:
        shown = results.problems[case] = f"failed: {failure}"
    else:
        results.runs.setdefault(case, []).append(steps)
        shown = f"{rounded(steps[-1]['rate'])}/s" if "rate" in steps[-1] else "done"
        if "round_trip" in steps[-1]:
            shown += f", {steps[-1]['round_trip']:.1f} ms a round trip"
    say(f"{label} {case.title}: {shown} ({time.monotonic() - started:.1f} s)")
