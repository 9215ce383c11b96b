"""Servers of a test's own, on loopback, which it may reconfigure. They end with its `project`."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from tests.support.processes import eventually, free_port

# Debian's rabbitmq-server on the PATH is a wrapper that runs the machine's own node.
FOLDERS = os.pathsep.join(["/usr/lib/rabbitmq/bin", os.environ["PATH"], "/usr/sbin"])


def redis(project):
    port = free_port()
    _serve(project, port, "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "")
    return f"redis://127.0.0.1:{port}"


def nats(project, jetstream):
    port = free_port()
    project.write(
        "nats.conf", f'listen: "127.0.0.1:{port}"\njetstream {{store_dir: js, {jetstream}}}'
    )
    _serve(project, port, "nats-server", "-c", "nats.conf")
    return f"nats://127.0.0.1:{port}"


def moto(project):
    port = free_port()
    _serve(project, port, sys.executable, Path(__file__).with_name("moto_server.py"), str(port))
    return f"http://127.0.0.1:{port}"


def rabbitmq(project, **definitions):
    """Its URL, and a function that runs rabbitmqctl."""
    port, mapper, folder = free_port(), free_port(), project.path
    users = [{"name": "guest", "password": "guest", "tags": ""}]
    project.write(
        "all.json", json.dumps({"vhosts": [{"name": "/"}], "users": users, **definitions})
    )
    project.write("plugins", "[].")
    project.write("env.conf", "")
    project.write(
        "rabbitmq.conf",
        f"""
        listeners.tcp.1 = 127.0.0.1:{port}
        distribution.listener.interface = 127.0.0.1
        load_definitions = {folder}/all.json
        """,
    )
    project.env |= {
        "HOME": str(folder),
        "ERL_EPMD_PORT": str(mapper),
        "RABBITMQ_NODENAME": "own@localhost",
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_CONF_ENV_FILE": f"{folder}/env.conf",
        "RABBITMQ_CONFIG_FILE": f"{folder}/rabbitmq.conf",
        "RABBITMQ_ENABLED_PLUGINS_FILE": f"{folder}/plugins",
        "RABBITMQ_MNESIA_BASE": f"{folder}/data",
        "RABBITMQ_LOG_BASE": f"{folder}/logs",
    }
    _serve(project, mapper, "epmd", "-address", "127.0.0.1", "-port", str(mapper))
    _serve(project, port, "rabbitmq-server")

    def control(*arguments):
        project.run(_find("rabbitmqctl"), "-n", "own@localhost", *arguments, check=True)

    return f"amqp://guest:guest@127.0.0.1:{port}", control


def _find(program):
    return shutil.which(program, path=FOLDERS) or pytest.skip(f"{program} is not installed.")


def _serve(project, port, program, *arguments):
    process = project.start(_find(program), *arguments)

    def listens():
        assert process.poll() is None, project.lines("log")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens, timeout=120)
