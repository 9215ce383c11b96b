"""Runs under an old release until it is killed: a worker, a publisher and, from 0.2.0, a requester.

Each notes what it does in a file, and goes on after an error.
"""

import asyncio
import itertools
import threading
import time
from contextlib import suppress
from pathlib import Path

import thresher
from tests.upgrade.states import Job, by_key, refuse_bad


def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\n")


def handler(act):
    """Today's code uses it too. It replies with each job's number, where the release can."""

    @thresher.batch(max_wait=0, order_by=by_key)
    def work(items: list[Job], outcome: thresher.Outcome):
        act(items)
        for job in items if hasattr(outcome, "reply") else ():
            outcome.reply(job, job.n)

    return work


def handle(items):
    note("called", len(items))
    while Path("hold").exists():
        time.sleep(0.01)
    note("released", len(items))
    refuse_bad(items)
    for job in items:
        note("handled", f"{job.key} {job.n}")


def publish(app, job, id):
    app.publish(job, id=id)


def request(app, job, id):
    try:
        note("replies", f"{job.n} {app.request(job, timeout=0.05, id=id)}")
    except TimeoutError as error:
        if "was stored" not in str(error):
            raise


def send(app, how):
    """Every other message has an id. A request that is stored counts as accepted."""
    key = how.__name__
    for n in itertools.count():
        with suppress(Exception):
            how(app, Job(n, key, bad=(key, n) == ("publish", 3)), f"{key}-{n}" if n % 2 else None)
            note("accepted", f"{key} {n}")
        note(key, n)
        time.sleep(0.01)


async def main():
    app = thresher.App([handler(handle)], lease=1)
    app.status()
    for how in [publish, request] if hasattr(app, "request") else [publish]:
        threading.Thread(target=send, args=(app, how)).start()
    async with app.running():
        await asyncio.Event().wait()
