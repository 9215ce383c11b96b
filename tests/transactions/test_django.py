"""Django's connection, and the middleware. Django's settings are global, so each is a process."""

import sys
import textwrap

import pytest

from tests.support import own, postgres
from tests.support.django import settings_for

PRELUDE = """
import asyncio, dataclasses, django, pytest, thresher
from django.conf import settings

settings.configure(DATABASES={databases!r})
django.setup()

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import connection, connections, transaction
from thresher.clock import VirtualClock
from thresher.integrations.django import close_stale_connections

url = {url!r}

@dataclasses.dataclass
class Placed:
    order: int

def query(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None
"""


@pytest.fixture
def run(project, tmp_path):
    def run(url, script, **settings):
        other = f"sqlite:///{tmp_path}/other.db" if url.startswith("sqlite") else postgres.SERVER
        databases = {"default": settings_for(url) | settings, "other": settings_for(other)}
        prelude = PRELUDE.format(databases=databases, url=url)
        project.write("script.py", prelude + textwrap.dedent(script))
        result = project.run(sys.executable, "script.py")
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


def test_atomic_publish_follows_djangos_transactions(run, shared_url):
    own.run(shared_url, "CREATE TABLE orders (id integer PRIMARY KEY)")
    printed = run(
        shared_url,
        """
        @thresher.batch
        def ship(items: list[Placed]):
            print(*[item.order for item in items])

        app = thresher.App([ship], store=url)

        def place(order, publish=app.publish):
            query(f"INSERT INTO orders VALUES ({order})")
            publish(Placed(order), connection=connection)

        with transaction.atomic():  # the store's first use
            place(0)
            transaction.set_rollback(True)
        with transaction.atomic():
            place(1)
            with pytest.raises(KeyError), transaction.atomic():
                place(-1)
                raise KeyError
            app.publish_many([Placed(2)], id=lambda m: "two", connection=connections["default"])
        place(3)  # autocommit
        for order in (-4, 4):
            with transaction.atomic():
                place(order, async_to_sync(app.publish_async))
                transaction.set_rollback(order < 0)
        asyncio.run(app.publish_many_async([Placed(5)], connection=connection))
        with transaction.atomic():
            transaction.set_rollback(True)
            with pytest.raises(transaction.TransactionManagementError):
                app.publish(Placed(-6), connection=connection)
        with pytest.raises(thresher.ConfigError, match="keep both in one"):
            app.publish(Placed(-7), connection=connections["other"])
        app.drain()
        """,
    )
    assert printed == "1 2 3 4 5"
    assert own.run(shared_url, "SELECT id FROM orders ORDER BY id") == [(1,), (3,), (4,)]


SHIPPING = """
        shipped = []

        @thresher.batch(max_wait=0)
        def ship(items: list[Placed]):
            shipped.extend(item.order for item in items)

        app = thresher.App([ship], store="django://default")
        forms = [
            lambda n, **options: app.publish(Placed(n), **options),
            lambda n, **options: app.publish_many([Placed(n)], **options),
            lambda n, **options: async_to_sync(app.publish_async)(Placed(n), **options),
            lambda n, **options: async_to_sync(app.publish_many_async)([Placed(n)], **options),
        ]

        def delivered():
            shipped.clear()
            app.drain()
            return shipped
"""


@pytest.mark.parametrize("sandbox", ["", "Sandbox().__enter__()"], ids=["store", "harness"])
def test_a_publish_joins_the_atomic_block_of_its_stores_database(run, shared_url, sandbox):
    own.run(shared_url, "CREATE TABLE orders (id integer)")
    run(
        shared_url,
        f"""{SHIPPING}
        from thresher.testing import Sandbox
        {sandbox}

        for publish in forms:
            with transaction.atomic():
                query("INSERT INTO orders VALUES (0)")
                publish(-1)
                transaction.on_commit(lambda: publish(-2))
                transaction.set_rollback(True)
            with transaction.atomic():
                transaction.on_commit(lambda: publish(3))
                publish(1)
                with pytest.raises(KeyError), transaction.atomic():
                    publish(-3)
                    raise KeyError
                publish(2)
            publish(4)
            with transaction.atomic():
                publish(5, connection=False)
                transaction.set_rollback(True)
            with transaction.atomic(using="other"):
                publish(6)
                with pytest.raises(thresher.ConfigError, match="keep both in one"):
                    publish(-4, connection=connections["other"])
                transaction.set_rollback(True, using="other")
            assert delivered() == [1, 2, 3, 4, 5, 6], shipped
        """,
    )


def test_a_handlers_publish_joins_its_own_atomic_block(run, shared_url):
    run(
        shared_url,
        f"""{SHIPPING}
        @dataclasses.dataclass
        class Paid:
            order: int

        @thresher.handler
        def place(paid: Paid):
            with transaction.atomic():
                app.publish(Placed(paid.order))
                if paid.order < 0:
                    raise thresher.Poison(paid)

        app = thresher.App([ship, place], "django://default", middleware=[close_stale_connections])
        app.publish_many([Paid(-1), Paid(1)])
        assert delivered() == [1]
        """,
    )


def test_a_coroutine_that_no_thread_waits_for_publishes_at_once(run, shared_url):
    run(
        shared_url,
        f"""{SHIPPING}
        async def main():
            go, tasks = asyncio.Event(), []

            async def later():
                await go.wait()
                await app.publish_async(Placed(2))

            async def view():
                tasks.append(asyncio.create_task(later()))

            async with ThreadSensitiveContext():  # as under ASGI
                await sync_to_async(lambda: asyncio.run(app.publish_async(Placed(1))))()
                await sync_to_async(async_to_sync(view))()
            go.set()
            await tasks[0]

        asyncio.run(main())
        assert delivered() == [1, 2]
        """,
    )


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_a_write_that_would_wait_for_its_callers_lock_is_refused(run, sqlite_url, journal):
    own.run(sqlite_url, "CREATE TABLE orders (id integer)")
    run(
        sqlite_url,
        f"""{SHIPPING}
        query("PRAGMA journal_mode = {journal}")
        apart = [lambda n, form=form: form(n, connection=False) for form in forms]
        others = [
            lambda n: app.request(Placed(n)),
            lambda n: async_to_sync(app.request_async)(Placed(n)),
            lambda n: app.pause(ship),
        ]

        def all_are_refused():
            for write in apart + others:
                with pytest.raises(thresher.ConfigError, match="has locked the SQLite file"):
                    write(-1)

        with transaction.atomic():
            query("INSERT INTO orders VALUES (1)")
            all_are_refused()
        with transaction.atomic():
            for write in apart:  # it has no lock yet
                write(1)
            assert query("SELECT id FROM orders") == [(1,)]
            if {journal == "wal"}:
                apart[0](1)
            else:
                all_are_refused()
        if {journal != "wal"}:
            query("INSERT INTO orders VALUES (2), (3)")
            with connection.cursor() as cursor:  # as QuerySet.iterator() keeps one open
                cursor.execute("SELECT id FROM orders").fetchone()
                all_are_refused()
        connection.transaction_mode = "IMMEDIATE"
        with transaction.atomic():
            all_are_refused()
        assert delivered() == [1] * {5 if journal == "wal" else 4}
        """,
    )


def test_a_request_is_made_apart_from_the_atomic_block(run, postgres_url):
    run(
        postgres_url,
        f"""{SHIPPING}
        with transaction.atomic():
            query("SELECT 1")
            with pytest.raises(TimeoutError):
                app.request(Placed(1), timeout=0.01)
            transaction.set_rollback(True)
        app.close()  # it stores what was submitted
        assert delivered() == [1]
        """,
    )


def test_the_backend_is_asked_for_each_connections_password(run, postgres_url):
    run(
        postgres_url,
        """
        import itertools, psycopg
        from django.db.backends.postgresql.base import DatabaseWrapper

        numbers, used, down = itertools.count(), [], False
        plain = DatabaseWrapper.get_connection_params

        def with_token(self):
            if down:
                raise OSError("no tokens today")
            return plain(self) | {"password": f"token-{next(numbers)}"}

        def noting(connect):
            def noted(cls, conninfo="", *, password, **options):
                used.append(password)
                real = plain(connection).get("password")  # which the server knows
                return connect(cls, conninfo, password=real, **options)

            return classmethod(noted)

        DatabaseWrapper.get_connection_params = with_token
        for driver in (psycopg.Connection, psycopg.AsyncConnection):
            driver.connect = noting(driver.connect.__func__)

        @thresher.handler
        def plainly(item: Placed, db: psycopg.Connection): ...

        @thresher.handler
        async def awaited(item: Placed, db: psycopg.AsyncConnection): ...

        app = thresher.App([plainly, awaited], store="django://default")
        app.publish(Placed(1))
        assert app.drain().handled == 2
        assert len(set(used)) == len(used) >= 4, used

        app.runtime.database.close()
        down = True
        with pytest.raises(thresher.StoreError, match="no tokens today"):
            app.publish(Placed(2))
        """,
    )


@pytest.mark.parametrize(("middleware", "handled"), [("[]", 0), ("[close_stale_connections]", 3)])
def test_middleware_replaces_a_connection_that_the_server_dropped(
    run, postgres_url, middleware, handled
):
    printed = run(
        postgres_url,
        f"""
        def work(item):
            query("SELECT 1" if item.order else "SELECT pg_terminate_backend(pg_backend_pid())")

        once = dict(size=1, probe=thresher.Probe.none(attempts=1))

        @thresher.batch(**once)
        def plain(items: list[Placed]):
            work(items[0])

        @thresher.batch(**once)
        async def awaited(items: list[Placed]):
            await sync_to_async(work)(items[0])

        for handler in (plain, awaited):
            app = thresher.App([handler], store="memory://", middleware={middleware})
            app.publish_many(map(Placed, range(4)))
            print(app.drain().handled, end=" ")
        """,
        CONN_MAX_AGE=None,
    )
    assert printed == f"{handled} {handled}"


def test_middleware_keeps_a_defs_connection_and_gives_each_coroutine_its_own(run, postgres_url):
    run(
        postgres_url,
        """
        kept, opened, together = set(), [], asyncio.Barrier(3)

        def session():
            query("SELECT 1")
            return connection.connection

        @thresher.handler(concurrency=1)
        def plain(item: Placed):
            kept.add(session())

        @thresher.handler
        async def awaited(item: Placed):
            opened.append(mine := await sync_to_async(session)())
            await together.wait()
            while sum(other.closed for other in opened) < item.order:  # they end one by one
                await asyncio.sleep(0.001)
            assert await sync_to_async(session)() is mine

        app = thresher.App([plain, awaited], "memory://", middleware=[close_stale_connections])
        app.publish_many(map(Placed, range(3)))
        assert app.drain().handled == 6
        assert len(kept) == 1
        assert [each.closed for each in set(opened)] == [True] * 3
        """,
        CONN_MAX_AGE=None,
    )


@pytest.mark.parametrize("wrap", ["", "sync_to_async"], ids=["def", "async"])
def test_middleware_closes_the_connections_of_a_hook_and_a_schedule(run, postgres_url, wrap):
    run(
        postgres_url,
        f"""
        opened = []

        def use_database(_):
            query("SELECT 1")
            opened.append(connection.connection)

        def tick(at):
            use_database(at)
            return Placed(1)

        @thresher.handler
        def refuse(item: Placed):
            raise thresher.Poison(item)

        app = thresher.App(
            [refuse], "memory://", middleware=[close_stale_connections],
            on_dead_letter={wrap}(use_database),
            schedules=[thresher.Every(60, {wrap}(tick), name="tick")],
        )
        app.runtime.clock = clock = VirtualClock(1_800_000_001)
        app.drain()
        clock.advance(60)
        assert app.drain().dead == 1
        assert [each.closed for each in opened] == [True, True]
        """,
        CONN_MAX_AGE=None,
    )


@pytest.mark.parametrize("server", ["async_to_sync(view)()", "asyncio.run(view())"])
def test_a_drain_from_a_view_gives_an_async_handler_another_thread(run, postgres_url, server):
    run(
        postgres_url,
        f"""
        @thresher.handler(timeout=5)
        async def awaited(item: Placed):
            await sync_to_async(query)("SELECT 1")

        async def view():
            async with ThreadSensitiveContext():
                return await sync_to_async(app.drain)()

        app = thresher.App([awaited], "memory://", middleware=[close_stale_connections])
        app.publish(Placed(1))
        assert {server}.handled == 1
        """,
    )


def test_on_another_store_a_publish_joins_nothing_by_itself(run, shared_url):
    run(
        shared_url,
        f"""{SHIPPING}
        app = thresher.App([ship], store=url)
        with transaction.atomic():
            for publish in forms:
                publish(1)
                publish(2, connection=False)
            transaction.set_rollback(True)
        assert delivered() == [1, 2] * 4
        """,
    )


def test_the_harness_needs_no_settings_for_a_django_store(project):
    project.write(
        "script.py",
        """
        import dataclasses, thresher
        from thresher.testing import Sandbox

        @dataclasses.dataclass
        class Placed: ...

        @thresher.handler
        def ship(item: Placed): ...

        with Sandbox():
            app = thresher.App([ship], store="django://default")
            app.publish(Placed())
            print(app.drain().handled)
        """,
    )
    result = project.run(sys.executable, "script.py")
    assert result.stdout == "1\n", result.stderr


def test_the_middleware_names_its_extra(project):
    script = "import sys; sys.modules['django'] = None; import thresher.integrations.django"
    assert "pip install 'thresher[django]'" in project.run(sys.executable, "-c", script).stderr
