"""Bundles inside a bundle, on real workers that are killed at random."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from random import Random

from tests.support.messages import Spy
from tests.support.processes import THRESHER, eventually

DOCUMENTS = 2_000
MODULE = """
    import time
    from dataclasses import dataclass
    import thresher

    @dataclass
    class Document:
        n: int

    @dataclass
    class Chunk:
        document: int

    @dataclass
    class Done:
        document: int | None

    @thresher.batch(size=20, max_wait=0)
    def split(documents: list[Document], outcome: thresher.Outcome):
        time.sleep(0.05)
        for document in documents:
            bundle = thresher.Bundle(f"document-{document.n}", then=Done(document.n))
            chunks = [Chunk(document.n)] * (document.n % 7)
            outcome.publish_many(chunks, bundle=bundle, parent=document)

    @thresher.batch(size=50, max_wait=0, concurrency=2)
    def embed(chunks: list[Chunk]):
        time.sleep(0.05)

    @thresher.batch(max_wait=0)
    def done(items: list[Done]): ...

    app = thresher.App([split, embed, done], lease=5)
"""


def test_accounted_each_documents_then_is_published_once_and_the_imports_last(
    project, shared_url, open_app
):
    project.env["THRESHER_STORE"] = shared_url
    project.write("library.py", MODULE)
    script = (
        f"from library import *; app.publish_many(map(Document, range({DOCUMENTS})), "
        "bundle=thresher.Bundle('import', then=Done(None)))"
    )
    project.run(sys.executable, "-c", script, check=True)
    app, random = open_app(shared_url, Spy().handler), Random(0)
    total = 2 * DOCUMENTS + sum(n % 7 for n in range(DOCUMENTS))
    project.start(*THRESHER, "run", "library:app", "--processes", "4")
    for goal in sorted(random.sample(range(total * 3 // 4), 6)):
        eventually(lambda: app.bundles.get("import").handled >= goal)  # noqa: B023
        with app.runtime.database.read() as tx, suppress(IndexError, ProcessLookupError):
            os.kill(random.choice(tx.run("workers"))[2], signal.SIGKILL)
    ended = app.bundles.wait("import", 200)
    assert (ended.total, ended.handled) == (total, total)
    eventually(lambda: app.history.count(handler="done") == DOCUMENTS + 1)
    thens = list(app.history.find(handler="done"))
    assert set(Counter(one.id for one in thens).values()) == {1}
    *documents, last = thens
    assert last.sent_at >= max(one.ended_at for one in documents)
    listed = project.thresher("bundles", "list", "library:app", "--json", "--limit", "9999").stdout
    assert {one["id"]: one["handled"] for one in json.loads(listed)} == {
        "import": total,
        **{f"document-{n}": n % 7 for n in range(DOCUMENTS)},
    }
    assert "killed by signal 9" in "\n".join(project.lines("log"))
    assert "deadlock" not in "\n".join(project.lines("log"))
