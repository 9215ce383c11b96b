"""An old release's process that is still running when its store is migrated."""

import pytest

from tests.support.processes import eventually
from tests.upgrade import releases, still_running
from tests.upgrade.states import Job

MAIN = "import asyncio, tests.upgrade.still_running as old; asyncio.run(old.main())"


@pytest.mark.parametrize("format", releases.RELEASES)
def test_it_works_or_raises_and_loses_nothing(format, project, open_app, shared_url, todays_clock):
    def pairs(name):
        return [(key, int(n)) for key, n in map(str.split, project.lines(name))]

    def let_each_send(count):
        goals = {sender: len(project.lines(sender)) + count for sender in senders}
        eventually(lambda: all(len(project.lines(sender)) >= goals[sender] for sender in goals))

    senders, seen = ["publish", "request"][:format], []
    project.env["THRESHER_STORE"] = shared_url
    project.write("hold", "")
    process = project.start(*releases.python(format, MAIN))
    eventually(lambda: project.lines("called"))
    let_each_send(4)
    eventually(lambda: {key for key, _ in pairs("accepted")} == set(senders))

    app = open_app(shared_url, still_running.handler(seen.extend), clock=todays_clock)
    app.status()  # which migrates, while the old worker is in a call
    let_each_send(4)
    (project.path / "hold").unlink()
    eventually(lambda: project.lines("released"))
    eventually(lambda: "Cannot use the store" in "".join(project.lines("log")))
    let_each_send(6)
    project.kill(process)

    todays_clock.advance(600)
    assert app.drain().left == app.dead_letters.count() == 0
    by_old, by_new = pairs("handled"), [(job.key, job.n) for job in seen]
    assert {*by_old, *by_new} >= set(pairs("accepted"))
    assert len(by_new) == len(set(by_new))
    for sender in senders:  # a call that the old worker could not settle is made again
        order = [n for key, n in dict.fromkeys(by_old + by_new) if key == sender]
        assert order == sorted(order)
    assert all(int(asked) == reply for asked, reply in pairs("replies"))
    for key, n in pairs("accepted"):
        if key == "request" and n % 2 and (key, n) in by_new:
            assert app.request(Job(-1, key), id=f"request-{n}") == n


@pytest.mark.parametrize("format", releases.RELEASES)
def test_an_old_release_refuses_a_store_of_a_later_format(format, project, open_app, shared_url):
    open_app(shared_url).status()
    refused = project.run(*releases.python(format, f"thresher.App([], {shared_url!r}).status()"))
    assert "newer release" in refused.stderr
