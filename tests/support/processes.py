"""Real processes, and waiting for what they do."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

THRESHER = (sys.executable, "-m", "thresher")

# Each pytest process has its own ports, below those that the system hands out.
_PORTS_EACH = 100
_FIRST_PORT = 20_000 + os.getpid() % 120 * _PORTS_EACH
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + _PORTS_EACH))


def eventually(condition, timeout=60):
    """The condition's first true value. For what another process does, which sets no event here."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.01)
    return value


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def free_port():
    """One that stays free until it is used, which a port that the system chose might not."""
    for port in itertools.islice(_PORTS, _PORTS_EACH):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"ports {_FIRST_PORT} to {_FIRST_PORT + _PORTS_EACH - 1} are all in use")


class Project:
    def __init__(self, path):
        self.path = path
        self.env = dict(os.environ)
        self._processes = []

    def write(self, name, source):
        (self.path / name).write_text(textwrap.dedent(source))

    def lines(self, name):
        """The complete lines of a file that a process may be writing."""
        file = self.path / name
        return file.read_text().split("\n")[:-1] if file.exists() else []

    def run(self, *command, **options):
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        return subprocess.run(command, cwd=self.path, env=self.env, **options)

    def thresher(self, *arguments, **options):
        return self.run(*THRESHER, *arguments, **options)

    def start(self, *command, log="log"):
        """Start a process in a session of its own. Its output is added to the file `log`."""
        with (self.path / log).open("a") as output:
            process = subprocess.Popen(
                command,
                cwd=self.path,
                env=self.env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def kill(self, process):
        """`kill -9` the process and all that it has started, as the end of a container does."""
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGSTOP)  # or it would see its workers die
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if pid != process.pid and os.getsid(pid) == process.pid:
                    os.kill(pid, signal.SIGKILL)
        process.kill()
        process.wait()
        self._processes.remove(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in list(self._processes):
            self.kill(process)
