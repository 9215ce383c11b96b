"""URLs, schemas, roles and `thresher migrate`."""

import secrets
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner

import thresher
from tests.support import own, postgres
from tests.support.processes import eventually, free_port
from thresher.cli import main


@dataclass
class Note:
    number: int


@thresher.batch(order_by=lambda note: note.number, probe=thresher.Probe.individually(attempts=1))
def file(notes: list[Note], db: psycopg.Connection):
    if Note(13) in notes:
        raise ValueError


def migrate(*arguments):
    return CliRunner().invoke(main, ["migrate", *arguments], catch_exceptions=False)


def schemas(url):
    query = "SELECT DISTINCT schemaname FROM pg_tables WHERE schemaname !~ '^(pg_|information)'"
    return {name for (name,) in own.run(url, query)}


def test_each_schema_is_a_store_of_its_own(open_app):
    with postgres.new_database() as url:
        named = [postgres.with_option(url, f"schema={s}") for s in ("Odd-Name", "thresher_2")]
        apps = [open_app(store, file) for store in (url, *named)]
        for count, app in enumerate(apps, start=1):
            app.publish_many(map(Note, range(count)))
        assert [app.drain().handled for app in apps] == [1, 2, 3]
        assert schemas(url) == {"thresher", "Odd-Name", "thresher_2"}


@pytest.mark.parametrize("name", ["", "a%22b", "a.b", "x" * 51])
def test_a_schema_name_that_would_need_escaping_is_refused(open_app, name):
    with pytest.raises(thresher.ConfigError, match="schema= must be"):
        open_app(f"postgresql:///db?schema={name}", file).status()


@pytest.mark.parametrize("table", ["messages", "meta"])
def test_a_schema_in_other_use_is_left_alone(postgres_url, open_app, table):
    schema = postgres.schema_of(postgres_url)
    own.run(postgres_url, f"CREATE SCHEMA {schema}", f"CREATE TABLE {schema}.{table} (a text)")
    with pytest.raises(thresher.ConfigError, match="Give Thresher its own"):
        open_app(postgres_url, file).publish(Note(1))
    tables = f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'"
    assert own.run(postgres_url, tables) == [(table,)]


def test_processes_may_start_on_an_empty_database_at_once(project):
    project.write(
        "start.py",
        """
        import dataclasses, multiprocessing, sys, psycopg, thresher

        @dataclasses.dataclass
        class Note:
            number: int

        @thresher.batch
        def file(notes: list[Note]): ...

        def start():
            together.wait()
            app.publish(Note(1))

        app = thresher.App([file], store=sys.argv[1])
        fork = multiprocessing.get_context("fork")
        together = fork.Barrier(6)
        processes = [fork.Process(target=start) for _ in range(6)]
        [process.start() for process in processes]
        [process.join() for process in processes]
        print(app.drain().handled)
        """,
    )
    with postgres.new_database() as url:
        result = project.run(sys.executable, "start.py", url)
    assert (result.stdout, result.stderr) == ("6\n", "")


def test_an_app_used_before_a_fork_works_on_both_sides(project, postgres_url):
    project.write(
        "forks.py",
        """
        import dataclasses, os, sys, psycopg, thresher

        @dataclasses.dataclass
        class Note:
            number: int

        @thresher.batch
        def file(notes: list[Note], db: psycopg.Connection): ...

        app = thresher.App([file], store=sys.argv[1])
        app.publish(Note(0))
        app.drain()
        sessions = "SELECT pid FROM pg_stat_activity WHERE application_name = 'forks'"
        with app.runtime.database._connection() as connection:
            ours = connection.info.backend_pid
        for child in range(3):
            if not os.fork():
                for number in range(20):
                    app.publish(Note(number))
                if child:
                    app.close()
                sys.exit()  # with finalizers, which must spare the parent's sockets
        for number in range(20):
            app.publish(Note(number))
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
        with app.runtime.database._connection() as connection:
            assert (ours,) in connection.execute(sessions).fetchall()
        print(app.drain().handled)
        """,
    )
    url = postgres.with_option(postgres_url, "application_name=forks")
    result = project.run(sys.executable, "-Wignore:This process", "forks.py", url)  # has threads
    assert (result.stdout, result.stderr) == ("80\n", "")


@pytest.fixture
def restricted(server):
    """A role that may create nothing, a store's URL for its administrator, and one for itself."""
    role = f"app_{secrets.token_hex(4)}"
    own.run(server.url, f"CREATE ROLE {role} LOGIN")
    url = postgres.with_new_schema(server.url)
    return role, url, url.replace("postgres@", f"{role}@")


def use_everything(app):
    try:
        app.publish_many(map(Note, range(10, 15)), id=lambda note: str(note.number))
        with own.connect(app.runtime.url) as connection:
            app.publish(Note(1), connection=connection)
        assert app.drain() == thresher.Drained(handled=5, dead=1)
        assert app.dead_letters.replay() == 1
        assert app.status()["file"].waiting == 1
        app.runtime.database.tidy(10**9)
    finally:
        app.close()


@pytest.mark.parametrize("printed", [False, True])
def test_migrate_serves_a_role_that_may_not_create_tables(restricted, open_app, printed):
    role, as_admin, as_app = restricted
    with pytest.raises(thresher.ConfigError, match="thresher migrate --grant"):
        open_app(as_app, file).publish(Note(1))
    assert "thresher migrate --grant" in migrate(as_app).stderr
    if printed:
        script = migrate(as_admin, "--print", "--grant", role).stdout
        assert postgres.schema_of(as_admin) not in schemas(as_admin)
        with own.connect(as_admin, autocommit=True) as connection:
            connection.execute(script)
    else:
        assert "is up to date" in migrate(as_admin).stdout
        with pytest.raises(thresher.ConfigError, match="thresher migrate --grant"):
            open_app(as_app, file).publish(Note(1))
        assert "is up to date" in migrate(as_admin, "--grant", role).stdout
    use_everything(open_app(as_app, file))
    assert "is up to date" in migrate(as_app).stdout


@pytest.mark.parametrize(
    "right",
    [
        "USAGE ON SCHEMA {}",
        *(f"{verb} ON ALL TABLES IN SCHEMA {{}}" for verb in ("SELECT", "INSERT", "DELETE")),
        "UPDATE ON ALL TABLES IN SCHEMA {}",
        "SELECT ON SEQUENCE {}.last_place",
        "UPDATE ON SEQUENCE {}.last_place",
    ],
)
def test_every_grant_is_needed(restricted, open_app, right):
    role, as_admin, as_app = restricted
    migrate(as_admin, "--grant", role)
    own.run(as_admin, f"REVOKE {right.format(postgres.schema_of(as_admin))} FROM {role}")
    with pytest.raises(thresher.ThresherError, match="permission denied"):
        use_everything(open_app(as_app, file))


def test_the_manual_lists_the_grants():
    printed = migrate("postgresql:///db", "--print", "--grant", "app").stdout
    grants = printed[printed.index("GRANT USAGE") :]
    assert f"```sql\n{grants}```" in (Path(__file__).parents[2] / "docs/deployment.md").read_text()


def test_migrate_finds_the_store_and_refuses_what_makes_no_sense(sqlite_url, monkeypatch):
    assert "THRESHER_STORE" in migrate().stderr
    monkeypatch.setenv("THRESHER_STORE", sqlite_url)
    assert "SQLite has no roles" in migrate("--grant", "app").stderr
    assert "--after needs --print" in migrate("--after", "1").stderr
    assert "CREATE TABLE" in migrate("--print").stdout
    assert "CREATE TABLE thresher_messages" not in migrate("--print", "--after", "1").stdout
    assert "CREATE TABLE" not in migrate("--print", "--after", "3").stdout
    assert migrate().stdout == f"{sqlite_url} is up to date.\n"


def test_a_newer_store_is_refused_by_name(postgres_url, open_app):
    schema = postgres.schema_of(postgres_url)
    migrate(postgres_url)
    own.run(postgres_url, f"UPDATE {schema}.meta SET version = 99")
    app = open_app(postgres_url, file)
    refusal = f"{schema} was written by a newer release.*version 99"
    with own.connect(postgres_url) as connection:
        for use in (app.status, app.drain, lambda: app.publish(Note(1), connection=connection)):
            with pytest.raises(thresher.ConfigError, match=refusal):
                use()
    assert migrate(postgres_url).exit_code == 1


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:hunter2@{at}/db",
        "postgres://app:hunter2%40%2F@{at}/db?schema=a",
        "postgresql://app@{at}/db?password=hunter2",
        "postgresql://app@{at}/db?sslpassword=hunter2",
        "postgresql://app@{at}/db&password=hunter2",
        "postgresql://app@{at}/db?sslmode=disable?password=hunter2",
        "postgresql://app@{at}/db?schema=a?password=hunter2",
        "postgresql://app@{at}/db?pasword=hunter2",
        "postgresql://app:hunter2@{at}/db?nonsense",
        "postgresql://app:hunter2@{at}/db?sslmode=maybe",
        "postgresql://app:hunter2@[{at}/db",
        "postgresql://app:a@hunter2@{at}/db",
        "postgresql://app:1/hunter2@{at}/db",
        "postgresql://app:hunter2?a@{at}/db",
        "postgresql://app:1?user=hunter2@{at}/db",
        "postgresql://app:hunter2#@{at}/db",
        "postgresql://app:hunter2%@{at}/db",
        "postgresql://app:hunter2%ff@{at}/db",
        "postgresql://app:hunter2%00@{at}/db",
        "postgresql://app:hunter2 a@{at}/db",
        "postgresql://app:hunter2\udcff@{at}/db",
        "postgresql://127.0.0.1:hunter2/db",
        "postgresql+psycopg://app:hunter2@{at}/db",
        "postgresql:/app:hunter2@{at}/db",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_no_error_shows_the_password(url, open_app, caplog):
    url = url.format(at=f"127.0.0.1:{free_port()}")
    with pytest.raises(thresher.ThresherError) as raised:
        open_app(url, file).publish(Note(1))
    result = migrate(url)
    assert result.exit_code == 1
    shown = [*traceback.format_exception(raised.value), result.output, caplog.text]
    assert "hunter2" not in "".join(shown)


def test_a_working_store_does_not_show_the_password(server, project):
    url = postgres.with_new_schema(server.url.replace("postgres@", "postgres:hunter2@"))
    project.write("quiet.py", f"import thresher\napp = thresher.App([], store={url!r})")
    project.start(sys.executable, "-m", "thresher", "run", "quiet:app", "--log-level", "debug")
    log = eventually(lambda: [line for line in project.lines("log") if "Serving" in line])
    assert f"postgres@127.0.0.1:{server.port}" in log[0]
    shown = [*project.lines("log"), migrate(url).output, migrate(url, "--print").output]
    assert "hunter2" not in "".join(shown)
