import json
import sys
import textwrap

import pytest

import thresher
from tests.support.processes import THRESHER, eventually

HEAD = """
import asyncio, contextlib, fcntl, json, os, signal, subprocess, sys, time
from dataclasses import dataclass
import thresher

@dataclass
class Mail:
    n: int

@dataclass
class Export:
    n: int

def record(name, value=None):
    with open(name, "a") as file:
        file.write(json.dumps([os.getpid(), value]) + "\\n")

def hold():
    while not os.path.exists("released"):
        time.sleep(0.01)
"""


class Shop:
    """A project whose module shop.py has `Mail`, `Export`, `record` and `hold`."""

    def __init__(self, project, url):
        self.project = project
        project.env["THRESHER_STORE"] = url

    def deploy(self, source):
        self.project.write("shop.py", HEAD + textwrap.dedent(source))

    def publish(self, messages):
        script = f"from shop import *; app.publish_many({messages})"
        self.project.run(sys.executable, "-c", script, check=True)

    def start(self, *options):
        return self.project.start(*THRESHER, "run", "shop:app", *options)

    def thresher(self, command, *options):
        return self.project.thresher(command, "shop:app", *options)

    def release(self):
        self.project.write("released", "")

    def values(self, name):
        return [json.loads(line)[1] for line in self.project.lines(name)]

    def pids(self, name):
        return [json.loads(line)[0] for line in self.project.lines(name)]

    def wait_for(self, name, count=1):
        eventually(lambda: len(self.project.lines(name)) >= count)
        return self.pids(name)[count - 1]

    @property
    def log(self):
        return "\n".join(self.project.lines("log"))

    def phases(self):
        """Of the live workers, by process id."""
        app = thresher.App([], self.project.env["THRESHER_STORE"])
        with app.runtime.database.read() as tx:
            found = {pid: phase for _, _, pid, *_, phase in tx.run("workers")}
        app.close()
        return found


@pytest.fixture
def shop(project, shared_url):
    return Shop(project, shared_url)


@pytest.fixture
def small_shop(project, sqlite_url):
    """For what does not depend on the store."""
    return Shop(project, sqlite_url)
