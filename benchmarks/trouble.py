"""What each kind of trouble costs, under the default probe and under `Probe.individually`.

It runs the real scheduler and store on a virtual clock, so it gives the same on every machine.
`python -m benchmarks.trouble` rewrites the table in docs/failure.md.
"""

import logging
from pathlib import Path

from benchmarks.report import replace_sections, table
from tests.support import trouble
from tests.support.trouble import Trial
from thresher import Probe

PAGE = Path(__file__).parents[1] / "docs" / "failure.md"
BACKLOG = 20_000


def backlog(trial):
    trial.publish(BACKLOG)


def stream(trial):
    trial.stream(20, 120)


def poisoned(trial):
    trial.publish(500, bad=[250])


def lone(trial):
    trial.publish(1, bad=[0])


def lone_for_good(trial):
    lone(trial)
    trial.run(3 * 86_400)


def few(trial):
    trial.publish(3)


def blocked(trial):
    trial.publish(2100, bad=range(2000))


def tenants(trial):
    trial.stream(20, 1, tenant="healthy")
    trial.publish(2000, bad=range(20, 2020), tenant=lambda job: str(job.n))
    trial.stream(20, 10, tenant="healthy")


def cases(sent_at):
    """Each one's title, load, trouble and `size`."""
    return [
        ("One poison message in 500", poisoned, trouble.outage(0, 0), 500),
        ("One bad message alone, its first hour", lone, trouble.outage(0, 0), 100),
        ("One bad message alone, until it is dead", lone_for_good, trouble.outage(0, 0), 100),
        ("3 messages; every call fails for 10 min", few, trouble.outage(0, 600), 100),
        ("2,000 bad messages, then 100 good ones", blocked, trouble.outage(0, 0), 100),
        ("2,000 tenants fail beside a 10 s stream", tenants, trouble.outage(0, 0), 100),
        ("Stream; every call fails for 10 min", stream, trouble.outage(0, 600), 100),
        ("Stream; 80% of calls fail for 1 min", stream, trouble.brownout(0.8, 60), 100),
        ("Stream; 1 message in 8 fails for 1 min", stream, trouble.shard_down(8, 60), 100),
        ("Stream; 2% fail for their first 5 s", stream, trouble.early(50, 5, sent_at), 100),
        ("Backlog; 20% of calls fail", backlog, trouble.brownout(0.2), 100),
        ("Backlog; 2 calls a second", backlog, trouble.token_bucket(2, 1), 100),
        ("Backlog; 60 calls in each minute", backlog, trouble.fixed_window(60, 60), 100),
        ("Backlog; 200 items a second", backlog, trouble.token_bucket(200, 1, len), 100),
        ("Backlog; over 100 items are refused", backlog, trouble.size_limit(100), 500),
    ]


def cost(number, probe):
    """The case's title, its healthy dead, its calls, and the longest that a message waited."""
    title, load, fails, size = cases(lambda n: trial.sent_at[n])[number]
    with Trial(fails, size=size, probe=probe) as trial:
        load(trial)
        trial.run(3605)
        healthy = sum(not letter.message.bad for letter in trial.app.dead_letters.find())
        longest = trial.handled_at and trial.longest_wait(trial.handled_at.__contains__)
        done = f"{longest:,.{1 if longest < 10 else 0}f} s" if longest else ""
        return title, f"{healthy:,}", f"{len(trial.calls):,}", done


if __name__ == "__main__":
    logging.disable()
    rows = [
        (*cost(number, Probe.bisect()), *cost(number, Probe.individually())[1:3])
        for number in range(len(cases(None)))
    ]
    headings = ["Trouble", "Dead", "Calls", "Longest wait", "`individually`: dead", "Calls"]
    print(text := table(headings, "<>>>>>", rows))
    replace_sections(PAGE, {"trouble": text})
