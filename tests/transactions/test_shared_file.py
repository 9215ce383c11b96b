"""A SQLite store inside the application's own database file."""

import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

import thresher
from tests.support import own
from thresher.stores.sqlite import file


@dataclass
class Placed:
    order: int
    padding: str = ""


@thresher.batch
def ship(items: list[Placed]): ...


def create_orders(url, journal="delete"):
    own.run(url, f"PRAGMA journal_mode = {journal}", "CREATE TABLE orders (id integer)")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_atomic_store_leaves_the_files_settings_and_tables_alone(sqlite_url, open_app, journal):
    create_orders(sqlite_url, journal)
    own.run(sqlite_url, "PRAGMA user_version = 7", "CREATE TABLE messages AS SELECT 'mine' AS a")
    app = open_app(sqlite_url, ship)
    app.publish(Placed(1))
    assert app.drain().handled == 1
    app.close()
    assert own.run(sqlite_url, "PRAGMA journal_mode") == [(journal,)]
    assert own.run(sqlite_url, "PRAGMA user_version") == [(7,)]
    assert own.run(sqlite_url, "SELECT * FROM messages") == [("mine",)]
    others = "SELECT name FROM sqlite_schema WHERE name NOT GLOB '*thresher_*' ORDER BY name"
    assert set(own.run(sqlite_url, others)) - {("sqlite_sequence",)} == {("messages",), ("orders",)}


def test_atomic_store_does_not_drop_the_applications_locks(sqlite_url, open_app, project):
    """Closing any descriptor of a file would release all of the process's locks on it."""
    create_orders(sqlite_url)
    app = open_app(sqlite_url, ship)
    app.publish(Placed(1))
    intrude = "import sqlite3; sqlite3.connect('store.db', timeout=0).execute('BEGIN IMMEDIATE')"
    with closing(own.connect(sqlite_url)) as connection:
        app.publish(Placed(2), connection=connection)
        app.close()
        app.publish(Placed(3), connection=connection)
        assert "database is locked" in project.run(sys.executable, "-c", intrude).stderr
        connection.commit()
    assert app.drain().handled == 3


def test_atomic_store_in_a_shared_wal_file_checkpoints_only_by_truncating(sqlite_url, open_app):
    app = open_app(sqlite_url, ship)
    app.publish(Placed(0))
    create_orders(sqlite_url, "wal")  # the application's tables may come second
    wal, sizes = Path(sqlite_url.removeprefix("sqlite:///") + "-wal"), []
    for order in range(40):
        app.publish(Placed(order, "x" * 500_000))
        sizes.append(wal.stat().st_size)
    assert 0 in sizes  # an automatic checkpoint leaves the log's length as it is
    assert max(sizes) <= file.WAL_BYTES


def test_atomic_connection_by_another_path_to_the_file_is_accepted(sqlite_url, open_app, tmp_path):
    create_orders(sqlite_url)
    (tmp_path / "link.db").symlink_to(tmp_path / "store.db")
    app = open_app(sqlite_url, ship)
    with closing(sqlite3.connect(tmp_path / "link.db")) as connection, connection:
        app.publish(Placed(1), connection=connection)
    assert app.drain().handled == 1


def test_atomic_forgotten_connection_argument_is_named(sqlite_url, open_app, monkeypatch):
    monkeypatch.setattr(file, "LOCK_TIMEOUT", 0.05)
    create_orders(sqlite_url)
    with closing(own.connect(sqlite_url)) as connection:
        connection.execute("INSERT INTO orders VALUES (1)")
        with pytest.raises(thresher.StoreError, match="connection="):
            open_app(sqlite_url, ship).publish(Placed(1))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_atomic_application_and_workers_write_one_file_at_once(sqlite_url, project, journal):
    create_orders(sqlite_url, journal)
    own.run(sqlite_url, "CREATE TABLE shipped (id integer)")
    project.write(
        "shop.py",
        """
        import dataclasses, sqlite3, sys, thresher

        @dataclasses.dataclass
        class Placed:
            order: int

        @thresher.batch(size=7)
        def ship(items: list[Placed], db: sqlite3.Connection):
            db.executemany("INSERT INTO shipped VALUES (?)", [(item.order,) for item in items])

        app = thresher.App([ship], store="sqlite:///store.db")
        db = sqlite3.connect("store.db", timeout=60)
        for order in range(int(sys.argv[1]), 180, 3):
            db.execute("INSERT INTO orders VALUES (?)", [order])
            app.publish(Placed(order), connection=db)
            db.commit() if order % 5 else db.rollback()
            if order % 20 == 19 or order >= 177:
                app.drain()
        """,
    )
    shops = [project.start(sys.executable, "shop.py", str(first)) for first in range(3)]
    assert [shop.wait(120) for shop in shops] == [0, 0, 0], project.lines("log")
    assert project.lines("log") == []
    committed = [(order,) for order in range(180) if order % 5]
    assert own.run(sqlite_url, "SELECT id FROM orders ORDER BY id") == committed
    assert own.run(sqlite_url, "SELECT id FROM shipped ORDER BY id") == committed
    assert own.run(sqlite_url, "PRAGMA integrity_check") == [("ok",)]
