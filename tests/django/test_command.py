"""`manage.py thresher`, and `store="django://..."`."""

import re
import secrets

import pytest

import thresher
from tests.support import own
from tests.support.django import settings_for

PLACE = "from shop.handlers import place; place(1)"


def test_the_commands_need_no_app(site, shared_url):
    manage = site(shared_url)
    manage("migrate", "--run-syncdb")
    manage("shell", "-c", PLACE)
    manage("thresher", "publish", "Placed", input='{"order": 2}\n')
    assert "4 handled, 0 dead" in manage("thresher", "run", "--drain")
    assert own.run(shared_url, "SELECT id FROM shop_order WHERE shipped AND mailed") == [(1,)]


def test_djangos_options_help_and_exit_codes(project, site, sqlite_url):
    manage = site(sqlite_url)
    project.write("other.py", "from settings import *\nDATABASES['default']['NAME'] = 'a b?.db'\n")
    assert "a b?.db" in manage("thresher", "run", "--settings", "other", "--drain")
    assert "Usage: manage.py thresher [OPTIONS] COMMAND" in manage("help", "thresher")
    assert "No such command" in manage("thresher", "nothing", code=2)
    project.write("other.py", "from settings import *\ndel THRESHER_APP\n")
    assert "THRESHER_APP = " in manage("thresher", "--settings=other", "status", code=1)


def test_call_command_returns_or_raises(site, sqlite_url):
    script = """
import io, json, pytest
from django.core.management import CommandError, call_command

call_command("thresher", "status", "--json", stdout=(out := io.StringIO()))
assert "ship" in json.dumps(json.loads(out.getvalue()))
with pytest.raises(CommandError):
    call_command("thresher", "pause", "nobody")
print("went on")
"""
    assert "went on" in site(sqlite_url)("shell", "-c", script)


def test_the_plain_command_points_to_manage_py(project, site, sqlite_url):
    site(sqlite_url)
    project.write("plain.py", "import thresher\napp = thresher.App([], 'django://default')\n")
    for arguments in ["status shop.handlers:app", "status plain:app", "migrate django://default"]:
        result = project.thresher(*arguments.split())
        assert "python manage.py thresher" in result.stderr
        assert "Traceback" not in result.stderr


def test_postgres_settings_are_carried_over(project, site, postgres_url):
    role = f"thresher test_{secrets.token_hex(6)}"
    options = settings_for(postgres_url)["OPTIONS"] | {
        "assume_role": role,
        "server_side_binding": True,
        "prepare_threshold": 5,
        "isolation_level": 2,
        "pool": True,
    }
    manage = site(postgres_url, OPTIONS=options, PASSWORD="s3cret @:/?&=% ü")
    project.write(
        "plain.py", "import thresher\napp = thresher.App([], 'django://default?schema=q')"
    )
    database = settings_for(postgres_url)["NAME"]
    own.run(postgres_url, f'CREATE ROLE "{role}"', f'GRANT ALL ON DATABASE {database} TO "{role}"')
    try:
        assert "s3cret" not in manage("thresher", "migrate", "plain:app")
        owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'q'"
        assert own.run(postgres_url, owners) == [(role,)]
    finally:
        own.run(postgres_url, f'DROP OWNED BY "{role}" CASCADE', f'DROP ROLE "{role}"')


def test_mistakes_are_named(site, sqlite_url):
    script = """
import sqlite3, psycopg, pytest, thresher
from shop.handlers import Placed

@thresher.batch
def save(items: list[Placed], db: psycopg.Connection): ...

for alias, text in [("nope", "no alias 'nope', only default"), ("default", "lends a sqlite3")]:
    app = thresher.App([save], f"django://{alias}")
    with pytest.raises(thresher.ConfigError, match=text):
        app.status()
print("named")
"""
    assert "named" in site(sqlite_url)("shell", "-c", script)
    refusal = site(sqlite_url, ENGINE="django.db.backends.dummy")("thresher", "status", code=1)
    assert "needs SQLite or PostgreSQL" in refusal


@pytest.mark.parametrize("url", ["django://", "django://me:s3cret@host/db", "django://default?x=1"])
def test_a_wrong_url_is_refused_at_once(url):
    with pytest.raises(thresher.ConfigError, match="django://default or") as refusal:
        thresher.App([], url)
    assert "s3cret" not in str(refusal.value)


def test_pools_and_recycling(site, shared_url):
    manage = site(shared_url)
    manage("migrate", "--run-syncdb")
    manage("shell", "-c", PLACE)
    assert "It has: ship, mail." in manage("thresher", "run", "--only", "shop", code=1)
    assert "1 handled, 0 dead" in manage("thresher", "run", "--drain", "--except", "mail")
    assert "mail has messages and no live worker" in manage("thresher", "status", "--check", code=1)
    assert "1 handled, 0 dead" in manage("thresher", "run", "--drain", "--max-calls", "1")


def test_twelve_handlers_that_use_the_orm_keep_few_connections(project, site, postgres_url):
    manage = site(postgres_url, CONN_MAX_AGE=None)
    project.write(
        "many.py",
        """
        import thresher
        from django.db import connection
        from shop.handlers import Placed

        def count(event: Placed):
            with connection.cursor() as cursor:
                cursor.execute("SELECT numbackends, pg_sleep(0.05) FROM pg_stat_database "
                               "WHERE datname = current_database()")
                print(f"connections {cursor.fetchone()[0]}\\n", end="", flush=True)

        handlers = [thresher.handler(name=f"h{n}")(count) for n in range(12)]
        app = thresher.App(handlers, store="django://default")
        """,
    )
    manage("thresher", "publish", "many:app", "Placed", input='{"order": 1}\n' * 40)
    output = manage("thresher", "run", "many:app", "--drain")
    assert "480 handled" in output
    assert 20 < max(map(int, re.findall(r"connections (\d+)", output))) <= 32 + 11 + 17
