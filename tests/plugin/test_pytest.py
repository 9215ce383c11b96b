"""The plugin, in a user's own pytest run."""

import re
import sys
from pathlib import Path

import pytest

SHOP = """
    from dataclasses import dataclass
    import thresher

    @dataclass
    class Order:
        n: int

    @thresher.batch
    def accept(items: list[Order]):
        for item in items:
            1 / item.n

    app = thresher.App([accept], store="sqlite:///real.db")
"""


@pytest.fixture
def run(project):
    # Named with -p, the plugin is loaded whether or not its entry point is installed.
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.write("shop.py", SHOP)
    command = (sys.executable, "-m", "pytest", "-q", "-p", "pytest_thresher")
    return lambda *arguments: project.run(*command, *arguments).stdout


def test_fixtures_are_covered_and_other_tests_are_not(project, run):
    project.write(
        "test_shop.py",
        """
        import pytest
        from shop import Order, app

        @pytest.fixture
        def seeded():
            app.publish(Order(1))
            yield
            app.publish(Order(2))

        @pytest.mark.parametrize("again", range(2))
        def test_isolated(seeded, thresher_test, again):
            assert thresher_test(app).published == [Order(1)]

        def test_unexpected(thresher_test):
            app.publish(Order(0))
            thresher_test(app).drain()

        def test_real():
            app.publish(Order(3))
            assert app.status()["accept"].waiting == 1
        """,
    )
    output = run()
    assert "1 failed, 3 passed" in output, output
    assert re.search(r"^>\s+1 / item.n$", output, re.MULTILINE), output
    assert "expect(ZeroDivisionError)" in output
    assert "src/thresher" not in output
    assert (project.path / "real.db").exists()


def test_isolate_covers_imports_and_every_test(project, run):
    project.write("pytest.ini", "[pytest]\nthresher_isolate = true\n")
    project.write("conftest.py", "import shop\nshop.app.publish(shop.Order(1))\n")
    project.write(
        "test_shop.py",
        """
        import pytest
        from shop import Order, app

        @pytest.mark.parametrize("again", range(2))
        def test_without_the_fixture(again):
            app.publish(Order(1))
            assert app.drain().handled == 1
        """,
    )
    assert "2 passed" in (output := run()), output
    assert not (project.path / "real.db").exists()


def test_a_run_that_does_not_use_it_does_not_import_thresher(project, run):
    project.write(
        "test_other.py",
        """
        import sys

        def test_other(request):
            assert "pytest_thresher" in sys.modules
            assert not {"thresher", "msgspec"} & sys.modules.keys()
            assert request.fixturenames == ["request"]
        """,
    )
    assert "1 passed" in (output := run()), output


def test_the_manual(project, run):
    page = (Path(__file__).parents[2] / "docs/testing.md").read_text()
    blocks = re.findall(r"```python\n(?:# file: (\S+)\n)?(.*?)```", page, re.DOTALL)
    files = {}
    for name, source in blocks:  # a block without a name goes on with the test file
        files.setdefault(name or "test_shop.py", []).append(source)
    for name, sources in files.items():
        project.write(name, "\n".join(sources))
    output = run("-p", "anyio.pytest_plugin")
    assert f"{page.count('def test_')} passed" in output, output
    assert not list(project.path.glob("*.db"))
