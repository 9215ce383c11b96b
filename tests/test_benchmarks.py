"""The benchmark's own cases run and count right. Nothing here is timed, and no peer is needed.

`make soak` runs these. Alone: `pytest -m soak_only tests/test_benchmarks.py`.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import psycopg
import pytest

from benchmarks import chart, page, plan, report, rounds, runner
from benchmarks.distance import ROUND_TRIP, far_from
from benchmarks.fleet import Calls
from benchmarks.proxy import CountingProxy
from benchmarks.results import Results
from benchmarks.workload import Place, Tally, events
from tests.support import postgres

pytestmark = pytest.mark.soak_only

# Thresher's cases share their code between the stores, so PostgreSQL runs only what differs.
ROWS = re.compile(
    r"^sqlite|^far|^postgres.(drain.floor|single.connection|publish-(one|many)|workers.keys|trips.plain|.*flat)"
)
OWN_CASES = {
    case.title: case
    for name, target in plan.TARGETS.items()
    for case in target.cases
    if ROWS.match(name) and not case.is_peer
}


class Scripted:
    """A runner whose rates come from a function of the case and the number of runs so far."""

    def __init__(self, rate):
        self.rate, self.runs = rate, 0

    def prepare(self, case, count):
        pass

    def measure(self, case, count):
        self.runs += 1
        return [dict.fromkeys(plan.FIGURES, self.rate(case, self.runs))]


def play(targets, rate, repeats=None):
    results = Results(1)
    rounds.play(Scripted(rate), list(targets), repeats, results)
    return results


@pytest.fixture
def measure(monkeypatch, request, tmp_path):
    monkeypatch.setenv("THRESHER_BENCH_DIR", str(tmp_path))
    monkeypatch.setenv("THRESHER_BENCH_POSTGRES", postgres.SERVER)

    def run(case, count):
        if "postgres" in case.needs:
            request.getfixturevalue("postgres_database")  # skips if there is no server
        with runner.Runner() as bench:
            return bench.measure(case, count)

    yield run
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("title", OWN_CASES)
def test_a_case_passes_its_own_count_and_gives_its_figures(measure, title):
    case = OWN_CASES[title]
    figures = measure(case, case.scaled(0))[-1]
    wanted = {t.figure for t in plan.TARGETS.values() if case in t.cases}
    assert wanted <= figures.keys()


def test_a_drain_that_handles_too_little_fails(measure, capfd):
    never_filled = replace(plan.TARGETS["sqlite.drain.floor"].against[0], steps=("drain",))
    with pytest.raises(runner.Failed):
        measure(never_filled, 1000)
    assert "handled exactly once: 0, expected 1000" in capfd.readouterr().err


def test_a_repeat_does_not_make_up_for_a_lost_message():
    first, second, _ = events(3)
    tally = Tally(3)
    tally.handle([first, second, second])
    with pytest.raises(AssertionError, match="1, expected 3"):
        tally.verify()


def test_threads_may_share_a_tally():
    tally = Tally(5_000)
    with ThreadPoolExecutor(10) as threads:
        list(threads.map(tally.handle, ([event] for event in events(5_000))))
    tally.verify()
    assert (tally.handled, tally.calls, tally.finished()) == (5_000, 5_000, True)


def test_the_proxy_counts_waits_and_not_statements(postgres_database):
    with (
        CountingProxy(postgres.SERVER) as proxy,
        psycopg.connect(proxy.url, autocommit=True) as connection,
    ):
        connection.execute("SELECT 'SHQ'")
        connection.execute("SELECT %s", ["S" * 100_000])
        assert proxy.trips == 2
        with connection.pipeline():
            for number in range(20):
                connection.execute("SELECT %s", [number], prepare=False)
        assert proxy.trips in (3, 4)  # psycopg may also flush, for results that are still to come


def test_the_far_proxy_is_never_early_and_loses_nothing(postgres_database):
    text = "".join(map(str, range(2_000_000)))  # more than the sockets' buffers hold
    with (
        far_from(Place("far", postgres=postgres_database)) as far,
        psycopg.connect(far.postgres, autocommit=True) as connection,
    ):
        assert connection.execute("SELECT %s::text", [text]).fetchone() == (text,)
        started = time.monotonic()
        connection.execute("SELECT 1")
        assert time.monotonic() - started >= ROUND_TRIP


def test_the_share_of_the_ideal_counts_only_what_falls_in_the_steady_part():
    spans = [(1, 9), (8, 12), (13, 16), (18, 25)]
    calls = Calls(5, 0, now=iter([at for span in spans for at in span]).__next__)
    for event in events(4):
        with calls.timing(event):
            pass
    assert calls.figures(10, 20, slots=2) == {"rate": 0.2, "calls": 0.2, "of_ideal": 7 / 20}
    calls.verify(left=1)
    with pytest.raises(AssertionError, match="messages left: 0, expected 1"):
        calls.verify(left=0)


def test_each_ratio_has_its_two_sides_next_to_each_other_once_a_round():
    targets = list(plan.TARGETS.values())
    neighbours = [set(pair) for chain in rounds.chains(targets) for pair in pairwise(chain)]
    assert all(neighbours.count({t.case, other}) == 1 for t in targets for other in t.against)


def test_a_machine_that_slows_down_does_not_move_the_ratios():
    results = play(plan.TARGETS.values(), lambda case, runs: 0.99**runs)
    ratios = [ratio for pair in results.ratios.values() for ratio in pair]
    assert ratios == pytest.approx([1] * len(ratios), rel=0.02)


def test_a_ratio_is_against_the_faster_peer():
    target = plan.TARGETS["postgres.handler.def"]
    rates = {target.case: 12, plan.PGQUEUER: 3, plan.AWA: 4}
    assert play([target], lambda case, runs: rates[case], repeats=2).values(target) == [3, 3]


def test_only_a_row_near_its_target_gets_more_rounds():
    near, far = plan.TARGETS["sqlite.publish-many"], plan.TARGETS["postgres.publish-many"]
    first_run_slow = iter([near.bound / 2])
    results = play([near, far], lambda c, _: next(first_run_slow, 1) if c is near.case else 1)
    assert [len(results.values(target)) for target in (near, far)] == [rounds.MOST, rounds.FEWEST]


def test_a_failed_case_spoils_only_its_own_rows():
    def rate(case, runs):
        if case is plan.HUEY:
            raise runner.Failed("no huey")
        return 1

    results = play(plan.TARGETS.values(), rate)
    failed = re.findall(r"(?m)^\| (\S+) .*failed", report.scorecard(plan.TARGETS, results))
    assert failed == ["sqlite.drain.huey", "sqlite.handler.def", "sqlite.handler.async"]
    assert "".join(page.sections(results).values()).count(page.ABSENT) == 1


def test_a_whole_run_fills_every_section_of_the_page_and_the_chart():
    results = play(plan.TARGETS.values(), lambda case, runs: 1000 + runs)
    sections = page.sections(results)
    marked = re.findall(r"<!-- (\w+) -->", (runner.ROOT / "docs/performance.md").read_text())
    assert set(marked) == {*sections, "setting", "poison", "steady"}
    assert page.ABSENT not in "".join(sections.values())
    assert "awa" in ElementTree.fromstring(chart.draw(results)).itertext()


def test_the_poison_experiment_accounts_for_all_500(measure):
    steps = measure(plan.POISONS["poison.sqlite"], 500)
    assert report.poison_fates(steps)[:4] == (499, 0, 0, "suspect")


def test_writing_a_section_leaves_the_rest_of_the_page(tmp_path):
    copy = tmp_path / "performance.md"
    copy.write_text((runner.ROOT / "docs/performance.md").read_text())
    report.replace_sections(copy, {"steady": "old steady figures"})
    before = copy.read_text()
    report.replace_sections(copy, {"steady": "new"})
    assert copy.read_text() == before.replace("old steady figures", "new") != before
