"""A PostgreSQL and a PgBouncer that belong to one test, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support import own
from tests.support.processes import eventually, free_port

# Neither server runs as root.
_USER = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def _program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, debian)])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed.")


@contextmanager
def _folder():
    # Not under tmp_path, which only the user who runs the tests may enter.
    with tempfile.TemporaryDirectory(prefix="thresher-") as folder:
        if _USER:
            shutil.chown(folder, _USER["user"])
        yield Path(folder)


class Server:
    def __init__(self, folder, port, command):
        self.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        self.port = port
        self.log = folder / "log"
        self._command = command
        self._process = None

    def start(self):
        if self._process is None:
            with self.log.open("a") as log:
                self._process = subprocess.Popen(
                    self._command, stdout=log, stderr=log, cwd=self.log.parent, **_USER
                )
            eventually(self._answers)

    def crash(self):
        """Exit at once, with no checkpoint and no goodbye. PostgreSQL recovers from its log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def _answers(self):
        assert self._process.poll() is None, self.log.read_text()
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()


@contextmanager
def private_postgres(**settings):
    """A new server. Its standbys have its settings too."""
    port = free_port()
    with _folder() as folder:
        data = folder / "data"
        initdb = [_program("initdb"), data, "--no-sync", "-U", "postgres", "-A", "trust"]
        initdb += ["--encoding=UTF8", "--locale=C"]
        subprocess.run(initdb, check=True, capture_output=True, cwd=folder, **_USER)
        with (data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in settings.items())
        with _postgres(folder, port) as server:
            yield server


@contextmanager
def standby_of(primary):
    """A hot standby that streams from the primary. `SELECT pg_promote()` ends that."""
    port = free_port()
    with _folder() as folder:
        data = folder / "data"
        copy = [_program("pg_basebackup"), "-d", primary.url, "-D", data, "-RN", "-c", "fast"]
        subprocess.run(copy, check=True, capture_output=True, cwd=folder, **_USER)
        with _postgres(folder, port) as server:
            yield server


def fall_behind(standby, primary):
    """Let the standby receive all that has been committed so far, and then no more."""
    [(position,)] = own.run(primary.url, "SELECT CAST(pg_current_wal_flush_lsn() AS text)")
    with psycopg.connect(standby.url, autocommit=True) as connection:
        arrived = "SELECT pg_last_wal_replay_lsn() >= CAST(%s AS pg_lsn)"
        eventually(lambda: connection.execute(arrived, [position]).fetchone()[0])
        connection.execute("ALTER SYSTEM SET primary_conninfo = ''")
        connection.execute("SELECT pg_reload_conf()")
        eventually(lambda: not connection.execute("SELECT 1 FROM pg_stat_wal_receiver").fetchall())


def promote(standby):
    assert own.run(standby.url, "SELECT pg_promote()") == [(True,)]


def dump(url):
    """A backup of a database, for `restore`."""
    return subprocess.check_output([_program("pg_dump"), "--format=custom", "-d", url])


def restore(url, backup):
    """Replace a database's tables, in one transaction, whoever is connected to it."""
    command = [_program("pg_restore"), "--clean", "--single-transaction", "-d", url]

    def restored():
        done = subprocess.run(command, input=backup, capture_output=True)
        # It locks the tables in another order than a worker does.
        assert done.returncode == 0 or b"deadlock" in done.stderr, done.stderr.decode()
        return done.returncode == 0

    eventually(restored)


def _postgres(folder, port):
    command = [_program("postgres"), "-D", folder / "data", "-h", "127.0.0.1", "-p", str(port)]
    # The machine stays up, so what the kernel has been given is safe.
    return Server(folder, port, [*command, "-k", "", "-F"])


@contextmanager
def pgbouncer(upstream):
    """In transaction mode, and in turn, so that a client seldom gets the same session twice."""
    port = free_port()
    with _folder() as folder:
        (folder / "users").write_text('"postgres" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={upstream.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 6\nserver_round_robin = 1\n"
        )
        with Server(folder, port, [_program("pgbouncer"), "pgbouncer.ini"]) as server:
            yield server
