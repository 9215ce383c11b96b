"""`--health-port`."""

import os
import signal
import socket
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from tests.support import postgres
from tests.support.processes import eventually, free_port
from tests.workers.conftest import Shop

SHOP = """
    @contextlib.asynccontextmanager
    async def lifespan(app):
        record("starting")
        while not os.path.exists("loaded"):
            await asyncio.sleep(0.01)
        yield

    @thresher.handler
    def export(message: Export):
        record("began")
        hold()

    app = thresher.App([export], lifespan=lifespan, lease=4)
"""


def ask(port, path, host="127.0.0.1"):
    with suppress(ConnectionRefusedError), closing(HTTPConnection(host, port, 30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert (response.read(), response.getheader("Server")) == (b"", None)
        return response.status


def test_through_a_start_a_replacement_and_a_stop(shop):
    shop.deploy(SHOP)
    shop.publish("[Export(0)]")
    supervisor = shop.start("--health-port", str(port := free_port()))
    shop.wait_for("starting")
    assert [ask(port, path) for path in ("/live", "/ready", "/")] == [200, 503, 404]
    assert ask(port, "/live", "127.0.0.2") is None  # it listens on one address
    shop.project.write("loaded", "")
    worker = shop.wait_for("began")
    eventually(lambda: ask(port, "/ready") == 200)
    (shop.project.path / "loaded").unlink()
    os.kill(worker, signal.SIGKILL)
    shop.wait_for("starting", 2)
    assert (ask(port, "/live"), ask(port, "/ready")) == (200, 200)
    shop.project.write("loaded", "")
    shop.wait_for("began", 2)
    supervisor.terminate()
    eventually(lambda: ask(port, "/ready") == 503)
    assert ask(port, "/live") == 200
    shop.release()
    assert supervisor.wait(60) == 0


def test_a_replacement_that_hangs_in_its_lifespan_fails_only_ready(small_shop):
    small_shop.deploy(SHOP)
    small_shop.project.write("loaded", "")
    small_shop.publish("[Export(0)]")
    script = """
from thresher.cli import main
from thresher.worker import supervisor
supervisor.LONGEST_VACANCY = 0
main()
"""
    options = ("--health-port", str(port := free_port()))
    small_shop.project.start(sys.executable, "-c", script, "run", "shop:app", *options)
    worker = small_shop.wait_for("began")
    eventually(lambda: ask(port, "/ready") == 200)
    (small_shop.project.path / "loaded").unlink()
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: ask(port, "/ready") == 503)
    assert ask(port, "/live") == 200
    small_shop.project.write("loaded", "")
    eventually(lambda: ask(port, "/ready") == 200)


def test_a_store_that_is_away_fails_only_ready(project, server):
    shop = Shop(project, postgres.with_new_schema(server.url))
    shop.deploy(SHOP)
    project.write("loaded", "")
    shop.start("--health-port", f"127.0.0.2:{(port := free_port())}")
    eventually(lambda: ask(port, "/ready", "127.0.0.2") == 200)
    server.crash()
    eventually(lambda: ask(port, "/ready", "127.0.0.2") == 503)
    assert ask(port, "/live", "127.0.0.2") == 200
    server.start()
    eventually(lambda: ask(port, "/ready", "127.0.0.2") == 200)


def test_a_port_that_is_taken_is_named(small_shop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = small_shop.thresher("run", "--health-port", str(taken.getsockname()[1]))
    assert (result.returncode, "Choose another --health-port" in result.stderr) == (1, True)


@pytest.mark.parametrize("address", ["0", "70000", "localhost", "x:"])
def test_a_wrong_address_is_refused(small_shop, address):
    assert small_shop.thresher("run", "--health-port", address).returncode == 2
