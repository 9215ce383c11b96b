"""The docs' line for Sentry, with the real SDK."""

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
