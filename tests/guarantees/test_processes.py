"""Durable, Crash-proof, Fenced and Graceful, with real processes and real signals."""

import json
import os
import signal
import sys
from collections import Counter

import pytest

from tests.support.messages import Job, Spy, dead, jobs
from tests.support.processes import THRESHER, eventually, is_running

# A job's key says what it does. While the file `hold` exists, a call that has begun does not end.
MODULE = """
    import json, os, threading, time
    from dataclasses import dataclass
    import thresher

    @dataclass
    class Job:
        n: int
        key: str | None = None
        bad: bool = False

    def record(name, value):
        with open(name, "a") as file:
            file.write(json.dumps(value) + "\\n")

    @thresher.batch(max_wait=0, {options})
    def work(items: list[Job], batch: thresher.BatchContext):
        members = [[m.id, m.tenant, dict(m.headers), m.attempts] for m in batch.members]
        record("calls", dict(pid=os.getpid(), id=batch.id, n=[j.n for j in items], members=members))
        keys = {{job.key for job in items}}
        if "exit" in keys:
            os._exit(1)
        if "hang" in keys:
            threading.Event().wait()
        if any(job.bad for job in items):
            raise ValueError
        while os.path.exists("hold"):
            time.sleep(0.01)
        record("handled", [job.n for job in items])

    app = thresher.App([work], lease={lease})
"""


class Site:
    def __init__(self, project, url, app):
        self.project, self.app = project, app
        project.env["THRESHER_STORE"] = url

    def deploy(self, options="", lease=30):
        self.project.write("jobs.py", MODULE.format(options=options, lease=lease))

    def start(self, *options):
        return self.project.start(*THRESHER, "run", "jobs:app", *options)

    def drain(self, *options):
        result = self.project.thresher("run", "jobs:app", "--drain", *options)
        assert result.returncode == 0, result.stderr
        return result

    def hold(self):
        self.project.write("hold", "")

    def release(self):
        (self.project.path / "hold").unlink()

    @property
    def calls(self):
        return [json.loads(line) for line in self.project.lines("calls")]

    @property
    def handled(self):
        return [n for line in self.project.lines("handled") for n in json.loads(line)]


@pytest.fixture
def site(project, shared_url, open_app):
    return Site(project, shared_url, open_app(shared_url, Spy().handler))


def test_durable_what_publish_returned_survives_kill_9(site):
    site.deploy()
    script = "from jobs import *\nfor n in range(10**6): app.publish(Job(n)); print(n, flush=True)"
    publisher = site.project.start(sys.executable, "-c", script, log="published")
    eventually(lambda: len(site.project.lines("published")) > 50)
    site.project.kill(publisher)
    site.drain()
    assert set(site.handled) >= set(map(int, site.project.lines("published")))


def test_durable_a_retry_after_kill_9_has_the_same_id_members_and_order(site):
    site.deploy("probe=thresher.Probe.none(attempts=1)", lease=1)
    site.app.publish_many(jobs(5))
    site.hold()
    worker = site.start()
    eventually(lambda: site.calls)
    site.project.kill(worker)
    site.release()
    site.app.publish_many(jobs(3, start=5))
    site.drain()
    first, retry = (call for call in site.calls if 0 in call["n"])
    assert (retry["id"], retry["n"]) == (first["id"], [0, 1, 2, 3, 4])
    assert [member[3] for member in retry["members"]] == [2] * 5
    assert sorted(site.handled) == list(range(8))


def test_crash_proof_a_probe_goes_on_after_kill_9(site):
    site.deploy(lease=1)
    ids = site.app.publish_many(jobs(16, bad=[12]), tenant="a", headers={"h": "v"})
    site.hold()
    worker = site.start()
    eventually(lambda: len(site.calls) == 4)
    site.project.kill(worker)
    site.release()
    site.drain("--give-up")
    assert [len(call["n"]) for call in site.calls[:7]] == [16, 16, 16, 8, 8, 8, 4]
    assert sorted(site.handled) == [n for n in range(16) if n != 12]
    [letter] = site.app.dead_letters.find()
    assert (letter.id, letter.tenant, letter.headers) == (ids[12], "a", {"h": "v"})


def test_crash_proof_a_message_that_kills_its_process_is_isolated(site):
    site.deploy("size=4, concurrency=3, probe=thresher.Probe.bisect(retry_for=0)")
    site.app.publish_many(Job(n, "exit" if n == 3 else None) for n in range(12))
    result = site.drain()
    assert set(site.handled) == set(range(12)) - {3}
    assert [(d.message.n, d.error_type) for d in site.app.dead_letters.find()] == [
        (3, "WorkerCrashed")
    ]
    assert "exited with code 1. Starting another." in result.stderr


def test_crash_proof_a_crash_blames_no_call_that_ran_beside_another(site):
    site.deploy("size=1, concurrency=2, probe=thresher.Probe.none(attempts=1)")
    site.hold()
    site.app.publish(Job(0))
    site.start()
    eventually(lambda: site.calls)
    site.app.publish(Job(1, "exit"))
    eventually(lambda: len({call["pid"] for call in site.calls}) >= 3)  # now each runs alone
    site.release()
    eventually(lambda: site.app.status()["work"].pending == 0)
    assert (site.handled, dead(site.app)) == ([0], [1])


def test_crash_proof_calls_run_together_again_after_one_kill_9(site):
    site.deploy("size=1, concurrency=40")
    site.app.publish_many(jobs(40))
    site.hold()
    site.start()
    eventually(lambda: len(site.calls) == 40)
    os.kill(site.calls[0]["pid"], signal.SIGKILL)
    eventually(lambda: len(site.calls) == 80)  # none has ended, so all 40 are running
    site.release()
    eventually(lambda: site.app.status()["work"].pending == 0)
    assert sorted(site.handled) == list(range(40))


def test_a_thread_that_never_returns_has_its_process_replaced(site):
    site.deploy("size=1, timeout=0.5, probe=thresher.Probe.none(attempts=1)")
    site.app.publish_many([Job(0, "hang"), Job(1)])
    site.start()
    eventually(lambda: site.app.status()["work"].pending == 0)
    assert site.handled == [1]
    assert [letter.error_type for letter in site.app.dead_letters.find()] == ["TimeoutError"]
    assert not is_running(site.calls[0]["pid"])


def test_a_drain_finishes_the_batch_of_a_hung_call(site):
    site.deploy("size=2, concurrency=2, timeout=0.5, probe=thresher.Probe.individually(attempts=1)")
    site.app.publish_many([Job(0), Job(1, "hang"), Job(2)])
    assert site.drain().stdout == "2 handled, 1 dead, 0 discarded, 0 left\n"


def test_fenced_a_worker_frozen_past_its_lease_settles_nothing(site):
    site.deploy(lease=1)
    site.app.publish(Job(0))
    site.hold()
    script = "import jobs; print(jobs.app.drain())"
    frozen = site.project.start(sys.executable, "-c", script, log="frozen")
    eventually(lambda: site.calls)
    with site.app.runtime.database.write():  # so that it does not freeze holding SQLite's lock
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
    site.release()
    assert site.drain().stdout.startswith("1 handled")
    frozen.send_signal(signal.SIGCONT)
    assert frozen.wait(60) == 0
    assert "handled=0" in site.project.lines("frozen")[-1]
    assert any("result is void" in line for line in site.project.lines("frozen"))


def test_the_supervisor_replaces_a_frozen_worker(site):
    site.deploy(lease=1)
    site.app.publish(Job(0))
    site.hold()
    site.start()
    [call] = eventually(lambda: site.calls)
    os.kill(call["pid"], signal.SIGSTOP)
    eventually(lambda: len(site.calls) == 2)
    assert not is_running(call["pid"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_graceful_a_signal_lets_the_call_finish_and_uses_no_attempt(site, number):
    site.deploy("size=2")
    site.app.publish_many(jobs(6))
    site.hold()
    worker = site.start()
    eventually(lambda: site.calls)
    worker.send_signal(number)
    eventually(lambda: any("Finishing" in line for line in site.project.lines("log")))
    site.release()
    assert worker.wait(60) == 0
    status = site.app.status()["work"]
    assert (site.handled, status.waiting, status.pending, status.workers) == ([0, 1], 4, 4, ())
    site.drain()
    assert {member[3] for call in site.calls for member in call["members"]} == {1}


def test_a_second_signal_kills_the_workers_and_frees_their_leases(site):
    site.deploy()
    site.app.publish(Job(0, "hang"))
    worker = site.start()
    eventually(lambda: site.calls)
    worker.terminate()
    eventually(lambda: any("Stopping" in line for line in site.project.lines("log")))
    worker.terminate()
    worker.wait(60)
    assert (site.app.status()["work"].running, site.app.status()["work"].retrying) == (0, 1)


def test_a_killed_supervisor_leaves_no_orphan(site):
    site.deploy()
    site.app.publish(Job(0, "hang"))
    supervisor = site.start("--processes", "2")
    eventually(lambda: site.calls and len(site.app.status()["work"].workers) == 2)
    pids = [worker.pid for worker in site.app.status()["work"].workers]
    supervisor.kill()
    eventually(lambda: not any(map(is_running, pids)))
    assert site.app.status()["work"].pending == 1


def test_eight_publishers_and_four_workers_lose_nothing_and_keep_each_keys_order(site):
    site.deploy("size=10, order_by=lambda job: job.key")
    site.start("--processes", "4")
    script = (
        "from jobs import *; import sys; key = sys.argv[1]\n"
        "for n in range(100): app.publish(Job(int(key) * 100 + n, key))"
    )
    publishers = [site.project.start(sys.executable, "-c", script, str(p)) for p in range(8)]
    assert [publisher.wait(120) for publisher in publishers] == [0] * 8
    eventually(lambda: site.app.status()["work"].pending == 0)
    assert Counter(site.handled) == Counter(range(800))
    assert sorted(site.handled, key=lambda n: n // 100) == list(range(800))
    assert all(" INFO " in line for line in site.project.lines("log"))


def test_an_app_used_before_a_fork_works_in_every_process(site):
    site.deploy()
    site.project.write(
        "forking.py",
        """
        import os
        from jobs import Job, app

        app.publish(Job(0))
        app.status()
        for child in (1, 2, 3):
            if os.fork() == 0:
                for n in range(20):
                    app.publish(Job(100 * child + n))
                raise SystemExit
        app.publish(Job(1))
        app.close()
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
        """,
    )
    result = site.project.run(sys.executable, "-Wignore:This process", "forking.py")  # has threads
    assert (result.returncode, result.stderr) == (0, "")
    assert site.app.drain().handled == 62
