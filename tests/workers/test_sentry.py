"""The docs' line for Sentry, with the real SDK."""

import json
import os
import re
import signal
from pathlib import Path

from tests.support.processes import eventually
from tests.test_docs import blocks

SHOP = """
import sentry_sdk

class InMemory(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            record("events", json.dumps(event, default=str))

{set_up}

@thresher.handler
def mail(message: Mail):
    record("called")
    raise KeyError("no such address")

app = thresher.App([mail])
"""


def test_a_suspects_traceback_and_a_workers_death_reach_sentry(small_shop):
    page = Path(__file__).parents[2] / "docs" / "telemetry.md"
    [set_up] = [block for block in blocks(page) if "sentry_sdk.init(" in block]
    given = 'sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=InMemory, '
    small_shop.deploy(SHOP.format(set_up=re.sub(r"sentry_sdk\.init\(", given, set_up)))
    small_shop.publish("[Mail(0)]")
    small_shop.start()

    def events(text):
        return [event for event in small_shop.values("events") if text in event]

    [suspect] = eventually(lambda: events("is a suspect"))
    assert '"function": "mail"' in suspect
    assert '"type": "KeyError"' in suspect
    os.kill(small_shop.pids("called")[0], signal.SIGKILL)
    assert len(eventually(lambda: events("killed by signal 9"))) == 1
    assert small_shop.log.count("killed by signal 9") == 1


HUNG = """
import atexit, multiprocessing, sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

class OnlyWhenFlushed(sentry_sdk.Transport):
    held = []

    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            self.held.append(json.dumps(event, default=str))

    def flush(self, timeout, callback=None):
        while self.held:
            record("events", self.held.pop())

if multiprocessing.parent_process():
    atexit.register(hold)  # it runs after Sentry's, and never returns
errors = LoggingIntegration(event_level="ERROR")
sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=OnlyWhenFlushed, integrations=[errors])

@thresher.handler(timeout=0.1)
def mail(message: Mail):
    record("called")
    if len(open("called").readlines()) == 1:
        sentry_sdk.capture_message("about to hang")
        hold()

app = thresher.App([mail])
"""


def test_events_about_a_hung_call_outlive_its_worker(small_shop):
    small_shop.deploy(HUNG)
    small_shop.publish("[Mail(0)]")
    supervisor = small_shop.start()
    hung, replacement = small_shop.wait_for("called"), small_shop.wait_for("called", 2)
    small_shop.release()
    supervisor.terminate()
    assert supervisor.wait(60) == 0
    senders = {}
    for pid, event in zip(small_shop.pids("events"), small_shop.values("events"), strict=True):
        event = json.loads(event)
        senders[event.get("message") or event["logentry"]["formatted"]] = pid
    assert senders["about to hang"] == hung
    assert senders[f"Worker {hung} has a hung call. Replacing it."] == replacement
