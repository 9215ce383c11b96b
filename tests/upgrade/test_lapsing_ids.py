"""The ids of format 2 lapse with their messages, once the store is upgraded."""

from tests.support import own
from tests.support.messages import Job, Spy
from tests.support.postgres import schema_of
from thresher.core.messages import PublishOptions
from thresher.stores import sql


def test_ids_lapse_after_the_upgrade(open_app, shared_url, clock, monkeypatch):
    spy, migrations, now = Spy(), sql.migrations, clock.now()
    with monkeypatch.context() as format_2:
        format_2.setattr(sql, "migrations", lambda dialect: migrations(dialect)[:2])
        old = open_app(shared_url, spy.handler, clock=clock)
        old.runtime.store.now()
        old.close()
    prefix = "thresher_" if shared_url.startswith("sqlite") else f"{schema_of(shared_url)}."
    lives = {"expired": now + 10, "a request": now + 10, "alive": now + 900, "endless": "NULL"}
    for n, (id, expires_at) in enumerate(lives.items()):
        _, [draft] = old.runtime.router.draft(Job(n), PublishOptions(id=id))
        token = f"?address 60 {draft.dedupe_key}" if id == "a request" else draft.dedupe_key
        own.run(
            shared_url,
            f"INSERT INTO {prefix}ids (queue, token) VALUES ('work', '{draft.dedupe_key}')",
            f"INSERT INTO {prefix}messages (queue, scope, state, place, sent_at, expires_at, id, "
            f"kind, token, body) VALUES ('work', '', 'ready', {now}, {now}, {expires_at}, '{id}', "
            f"'{draft.kind}', '{token}', {blob(shared_url, draft.body)})",
        )
    clock.advance(300)
    app = open_app(shared_url, spy.handler, clock=clock)
    for start in (10, 20):
        for n, id in enumerate(lives, start):
            app.publish(Job(n), id=id)
        app.drain()
    assert spy.handled == [2, 3, 10, 11]


def blob(url, body):
    return f"x'{body.hex()}'" if url.startswith("sqlite") else f"decode('{body.hex()}', 'hex')"


def test_an_id_of_format_1_goes_to_each_known_queue(open_app, shared_url, clock, monkeypatch):
    spies, migrations = [Spy(name=name) for name in ("ran", "runs", "new")], sql.migrations
    handlers = [spy.handler for spy in spies]
    with monkeypatch.context() as format_2:
        format_2.setattr(sql, "migrations", lambda dialect: migrations(dialect)[:2])
        old = open_app(shared_url, *handlers, clock=clock)
        old.runtime.store.now()
        old.close()
    prefix = "thresher_" if shared_url.startswith("sqlite") else f"{schema_of(shared_url)}."
    _, [draft, *_] = old.runtime.router.draft(Job(0), PublishOptions(id="u"))
    own.run(
        shared_url,
        f"INSERT INTO {prefix}ids (queue, token, expires_at) "
        f"VALUES ('', '{draft.dedupe_key}', {clock.now() + 600})",
        f"INSERT INTO {prefix}history VALUES ('ran', 0, 1, 0, 1, 1, 0)",
        f"""INSERT INTO {prefix}workers VALUES ('w', 'host', 1, '["runs"]', 0, 0, 0)""",
    )
    app = open_app(shared_url, *handlers, clock=clock)
    for n in (1, 2):
        app.publish(Job(n), id="u")
        app.drain()
        clock.advance(7200)
    assert [spy.handled for spy in spies] == [[2], [2], [1, 2]]
