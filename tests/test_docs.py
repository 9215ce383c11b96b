"""Runs the examples in the docs, and follows their links.

A page's Python blocks are joined into one script. A block that starts with `# file: name.py` is
saved under that name instead. A page that needs a server names the test that runs its examples.
The recipes' handlers are also put through the trouble that they claim to withstand.
"""

import re
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import pytest

import thresher
from thresher.testing import Sandbox

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=name)
def test_the_examples_run(page, project):
    if elsewhere := re.search(r"<!-- examples: (\S+) -->", page.read_text()):
        assert page.name in (ROOT / elsewhere[1]).read_text()
        return
    script = []
    for block in blocks(page):
        if named := re.match(r"# file: (\S+)", block):
            project.write(named[1], block)
        else:
            script.append(block)
    project.write("page.py", "\n".join(script))
    results = [project.run(sys.executable, "page.py")]
    if any(project.path.glob("test_*.py")):
        results.append(project.run(sys.executable, "-m", "pytest"))
    for result in results:
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text())
    broken = []
    for path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert not broken


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def recipe_handlers():
    """The recipes' code, without the lines that run it."""
    return "\n".join(block.partition("\napp = ")[0] for block in blocks(ROOT / "docs/recipes.md"))


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("recipes")
    monkeypatch.setitem(sys.modules, "recipes", module)
    exec(recipe_handlers(), vars(module))
    return module


@pytest.fixture
def cook(recipes):
    """Makes the recipes' `app` from some handlers, and gives its harness."""
    with Sandbox() as sandbox:

        def harness(*handlers, **options):
            recipes.app = thresher.App(handlers, **options)
            return sandbox.harness(recipes.app)

        yield harness


def archived(folder):
    return sorted([int(id) for id in path.read_text().split()] for path in folder.glob("*.ids"))


def test_the_bulk_recipe_sends_again_only_what_was_refused_for_now(recipes, cook):
    answers = iter([[201, 400, 503, 200], [503], [200]])
    recipes.bulk_index = lambda documents: next(answers)
    harness = cook(recipes.index)
    harness.publish(*map(recipes.Document, range(4)))

    with harness.expect(recipes.Refusal):
        assert harness.advance(60) == thresher.Drained(handled=3, dead=1)
    assert [[item.id for item in call.items] for call in harness.calls] == [[0, 1, 2, 3], [2], [2]]
    assert [(letter.message.id, letter.error) for letter in harness.dead_letters] == [(1, "400")]


def test_the_provider_recipe_submits_once_and_again_only_what_has_no_result(recipes, cook, capsys):
    @contextmanager
    def lose_the_first_submission(batch):
        yield
        if not harness.calls:
            raise ConnectionError

    harness = cook(recipes.summarize, middleware=[lose_the_first_submission])
    harness.publish(*map(recipes.Document, range(3)))
    with harness.expect(ConnectionError):
        assert harness.advance(3600).left == 3
    [first] = recipes.jobs

    recipes.jobs[first] = {0: "zero", 2: "two"}
    with harness.expect(LookupError):
        assert harness.advance(600).handled == 2
    [second] = recipes.jobs.keys() - {first}

    recipes.jobs[second] = {1: "one"}
    assert harness.advance(600) == thresher.Drained(handled=1)
    assert capsys.readouterr().out.split() == ["zero", "two", "one"]


def test_the_quota_recipe_keeps_to_the_tokens_that_the_service_reports(recipes, cook):
    harness = cook(recipes.embed)
    # Each is estimated at 7,501 tokens, and costs 10,000.
    recipes.app.publish_many(recipes.Document(n, "x" * 30_000) for n in range(150))

    assert harness.advance(59).handled == 100
    assert harness.advance(10).handled == 50


def test_the_import_recipe_reports_once_though_a_message_died(recipes, cook, capsys):
    harness = cook(recipes.index, recipes.report)
    documents = [recipes.Document(n, "text" if n else "") for n in range(1000)]
    bundle = thresher.Bundle("import-7", then=recipes.Imported("import-7"))
    recipes.app.publish_many(documents, bundle=bundle, priority=-1)
    with pytest.raises(thresher.BundleExists):
        recipes.app.publish_many(documents, bundle=bundle, priority=-1)
    with harness.expect(recipes.Refusal):
        harness.advance(60)

    assert capsys.readouterr().out == "999 of 1000 imported, and 1 failed\n"


def test_the_model_recipe_loads_it_only_in_its_own_pool(project):
    source = recipe_handlers().replace("yield str.isupper", 'print("loaded"); yield str.isupper')
    app = 'app = thresher.App([classify, index], store="sqlite:///shop.db")'
    project.write("shop.py", f"{source}\n{app}")
    project.thresher("publish", "shop:app", "Document", input='{"id": 1}', check=True)

    others = project.thresher("run", "shop:app", "--drain", "--except", "classify")
    own = project.thresher("run", "shop:app", "--drain", "--only", "classify")

    assert others.stdout.startswith("1 handled")
    assert own.stdout.startswith("loaded\n[False]\n1 handled")


def test_the_files_recipe_writes_whole_files_once_through_an_outage(recipes, cook, tmp_path):
    @contextmanager
    def fail_once_written(batch):
        yield
        if (harness.now - start).total_seconds() < 1500:
            raise OSError("the disk is away")

    harness = cook(recipes.archive, middleware=[fail_once_written])
    start = harness.now
    for first in (0, 100, 200):
        recipes.app.publish_many(map(recipes.Document, range(first, first + 100)))
        with harness.expect(OSError):
            assert harness.advance(400).handled == 0
    with harness.expect(OSError):
        assert harness.advance(3600) == thresher.Drained(handled=300)

    assert archived(tmp_path) == [list(range(first, first + 100)) for first in (0, 100, 200)]


def test_the_files_recipe_writes_one_file_through_crashes(project):
    crashing = """
from contextlib import contextmanager

@contextmanager
def crash_once_written(batch):
    yield
    with open("calls", "a") as calls:
        calls.write("written\\n")
    if Path("calls").read_text().count("written") <= 3:
        os._exit(1)

app = thresher.App([archive], store="sqlite:///shop.db", middleware=[crash_once_written])
"""
    project.write("shop.py", recipe_handlers() + crashing)
    table = "id,text\n" + "".join(f"{n},text\n" for n in range(100))
    project.thresher("publish", "shop:app", "Document", input=table, check=True)

    result = project.thresher("run", "shop:app", "--drain")

    assert result.stdout.startswith("100 handled"), result.stderr
    assert len(project.lines("calls")) == 4
    assert archived(project.path) == [list(range(100))]


def test_the_mail_recipe_tries_three_times_over_eleven_minutes(recipes, cook):
    harness = cook(recipes.send)
    start = harness.now
    harness.publish(recipes.Mail("ann@example.com"))
    with harness.expect(ConnectionError):
        assert harness.advance(86_400).dead == 1

    assert [round((call.at - start).total_seconds()) for call in harness.calls] == [0, 60, 660]


def test_the_alert_recipe_sends_one_for_each_tenant(recipes, cook):
    harness = cook(recipes.index, recipes.alert)
    for _ in range(10):
        for tenant in ("acme", "zeta"):
            recipes.app.publish_many([recipes.Document(1, "")] * 100, tenant=tenant)
        with harness.expect(recipes.Refusal):
            harness.advance(10)
    harness.advance(300)

    assert recipes.alerts == ["1000 dead, the first in index"] * 2
