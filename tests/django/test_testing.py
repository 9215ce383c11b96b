"""A Django project's own tests, under both runners."""

import sys

import pytest

from tests.support import own

PYTEST = (sys.executable, "-m", "pytest", "-q", "--ds=settings")
FIXTURES = """
    from django.db import transaction
    from shop.handlers import Placed, app, finished, place

    def test_the_fixture(db, thresher_test):
        place(1)
        with transaction.atomic():
            place(2)
            transaction.set_rollback(True)
        assert thresher_test(app).published == [Placed(1)]
        thresher_test(app).drain()
        assert finished() == [1]
"""


def tables(url):
    if url.startswith("sqlite"):
        return own.run(url, "SELECT name FROM sqlite_master")
    return own.run(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'thresher'")


@pytest.mark.parametrize("runner", ["django", "pytest"])
@pytest.mark.parametrize("kind", ["sqlite in memory", "sqlite file", "postgres"])
def test_they_pass_and_leave_the_real_database_alone(request, project, site, kind, runner):
    url = request.getfixturevalue(f"{kind.split()[0]}_url")
    manage = site(url, TEST={"NAME": "for_tests.db"} if kind == "sqlite file" else {})
    if runner == "django":
        assert "Ran 18 tests" in manage("test", "shop.cases")
    else:
        project.write("test_fixtures.py", FIXTURES)
        result = project.run(*PYTEST, "shop/cases.py", "test_fixtures.py")
        assert "\n19 passed" in result.stdout, result.stdout + result.stderr
    assert tables(url) == []
    if kind == "postgres":  # Django could drop the test database
        copies = "SELECT 1 FROM pg_database WHERE datname = 'test_' || current_database()"
        assert own.run(url, copies) == []


def test_tests_that_make_no_test_database_do_not_use_the_real_one(project, site, shared_url):
    assert "Ran 1 test" in site(shared_url)("test", "shop.cases.WithoutADatabase")
    assert "1 passed" in project.run(*PYTEST, "shop/cases.py::WithoutADatabase").stdout
    assert tables(shared_url) == []


def test_a_real_database_with_the_name_of_a_tests_is_not_used(project, site):
    site("sqlite:///test_site.db")("test", "shop.cases.WithoutADatabase")
    assert not list(project.path.glob("test_site.db*"))


def test_a_store_that_was_opened_before_the_tests_is_left(project, site, sqlite_url):
    site(sqlite_url)
    project.write("test_early.py", "from shop.handlers import app\napp.status()\n")
    assert (
        "\n2 passed"
        in project.run(*PYTEST, "test_early.py", "shop/cases.py", "-k", "Without").stdout
    )
    assert own.run(sqlite_url, "SELECT count(*) FROM thresher_messages") == [(0,)]


def test_parallel_tests_each_have_their_own_store(site, postgres_url):
    cases = ("shop.cases.WithoutHarness", "shop.cases.WithARealWorker")
    assert "Ran 3 tests" in site(postgres_url)("test", *cases, "--parallel=2")
    assert tables(postgres_url) == []
