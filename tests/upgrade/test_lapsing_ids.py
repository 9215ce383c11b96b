"""The ids of format 2 lapse with their messages, once the store is upgraded."""

from tests.support import own
from tests.support.messages import Job, Spy
from tests.support.postgres import schema_of
from thresher.core.messages import PublishOptions
from thresher.core.replies import mark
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
        token = mark("address", 60, draft.dedupe_key) if id == "a request" else draft.dedupe_key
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
