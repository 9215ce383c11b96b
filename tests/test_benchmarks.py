"""The benchmark's own cases run and count right. Nothing here is timed, and no peer is needed."""

import re
from dataclasses import replace

import pytest

from benchmarks import plan, report, runner
from benchmarks.workload import Tally, events
from tests.support import postgres

# Thresher's cases share their code between the stores, so PostgreSQL runs only what differs.
ROWS = re.compile(r"^sqlite|^postgres.(drain.floor|publish-(one|many)|workers.keys)")
OWN_CASES = {
    case.title: case
    for name, target in plan.TARGETS.items()
    for case in (target.case, target.against)
    if ROWS.match(name) and case and not case.is_peer
}


@pytest.fixture
def measure(monkeypatch, request, tmp_path):
    monkeypatch.setenv("THRESHER_BENCH_DIR", str(tmp_path))
    monkeypatch.setenv("THRESHER_BENCH_POSTGRES", postgres.SERVER)

    def run(case, count):
        if "postgres" in case.needs:
            request.getfixturevalue("postgres_database")  # skips if there is no server
        return runner.measure(case, count)

    yield run
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("title", OWN_CASES)
def test_a_case_passes_its_own_count_and_gives_its_figures(measure, title):
    case = OWN_CASES[title]
    figures = measure(case, case.scaled(0))[-1]
    wanted = {t.figure for t in plan.TARGETS.values() if case in (t.case, t.against)}
    assert wanted <= figures.keys()


def test_a_drain_that_handles_too_little_fails(measure, capfd):
    never_filled = replace(plan.TARGETS["sqlite.drain.floor"].against, steps=("drain",))
    with pytest.raises(runner.Failed):
        measure(never_filled, 1000)
    assert "handled exactly once: 0, expected 1000" in capfd.readouterr().err


def test_a_repeat_does_not_make_up_for_a_lost_message():
    first, second, _ = events(3)
    tally = Tally(3)
    tally.handle([first, second, second])
    with pytest.raises(AssertionError, match="1, expected 3"):
        tally.verify()


def test_the_poison_experiment_accounts_for_all_500(measure):
    steps = measure(plan.POISONS["poison.sqlite"], 500)
    assert report.poison_fates(steps)[:4] == (499, 0, 0, "suspect")


def test_writing_a_section_leaves_the_rest_of_the_page(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text((runner.ROOT / "docs/performance.md").read_text())
    names = ["chart", "setting", "rates", "targets", "poison", "steady"]
    report.replace_sections(page, {name: f"old {name} figures" for name in names})
    before = page.read_text()
    report.replace_sections(page, {"steady": "new"})
    assert page.read_text() == before.replace("old steady figures", "new") != before
