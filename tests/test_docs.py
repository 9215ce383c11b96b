"""Runs the examples in the docs, and follows their links.

A page's Python blocks are joined into one script. A block that starts with `# file: name.py` is
saved under that name instead. A page that needs a server names the test that runs its examples.
"""

import re
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text())
    broken = []
    for path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert not broken


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
