"""The supervisor has only the URLs that its workers send, and their passwords may expire.

Here a URL that no longer works is one of a SQLite file in a folder that is not there.
"""

import os
import signal
from functools import partial
from pathlib import Path

import pytest

from tests.support.messages import Job, Spy
from thresher import Drained
from thresher.worker.process import Pulse, Ready
from thresher.worker.supervisor import Display, Supervisor


def worker(folder, lives, worker_id, contact, apart, pipe):
    """Lives the next of its lives: it sends a URL, and then a last pulse unless it crashes."""
    life = len(list(Path(folder).glob("life-*")))
    Path(folder, f"life-{life}").touch()
    url, pulse = lives[life]
    pipe.send(Ready(url, "store", ["work"], 30, 0, False))
    if pulse:
        pipe.send(pulse)
    os._exit(0 if pulse else 1)


@pytest.fixture
def drain(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    return lambda *lives: Supervisor(partial(worker, tmp_path, lives), 1, True, Display()).run()


@pytest.fixture
def expired(tmp_path):
    return f"sqlite:///{tmp_path}/gone/store.db"


DONE = Pulse(Drained(handled=1), [], finished=True)


def test_a_drain_that_outlasts_the_password_ends_well(drain, expired, caplog):
    assert drain((expired, DONE)).handled == 1
    assert "could not be counted" in caplog.text


def test_each_new_worker_renews_the_password(drain, expired, sqlite_url, open_app):
    open_app(sqlite_url, Spy().handler).publish(Job(0))
    assert drain((expired, None), (sqlite_url, DONE)) == Drained(handled=1, left=1)
