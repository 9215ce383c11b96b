"""Logical replication copies a store's rows, and leaves its sequences at their start."""

import pytest
from click.testing import CliRunner

import thresher
from tests.support import own
from tests.support.messages import AT_ONCE, Job, Spy, by_key, dead, jobs
from tests.support.postgres import schema_of
from thresher.cli import main


def test_migrate_mends_every_sequence(postgres_url, open_app, clock):
    def sequences():
        listed = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = '{}'"
        return dict(own.run(postgres_url, listed.format(schema_of(postgres_url))))

    def migrate():
        assert CliRunner().invoke(main, ["migrate", postgres_url]).exit_code == 0
        return sequences()

    spy = Spy(order_by=by_key, probe=AT_ONCE)
    app = open_app(postgres_url, spy.handler, clock=clock)
    app.publish_many(jobs(3, bad=[1], keys=3))
    app.drain(give_up=True)
    app.publish(Job(3, "a"))
    app.publish(Job(4, "b"), delay=3600)
    before = sequences()
    assert migrate() == before

    def restart():
        for name in before:
            own.run(postgres_url, f"ALTER SEQUENCE {schema_of(postgres_url)}.{name} RESTART")

    restart()
    with pytest.raises(thresher.StoreError, match="thresher migrate"):
        app.publish_many(jobs(9))
    restart()
    assert migrate() == before

    clock.advance(-100)  # the new server's clock is behind
    app.publish_many([Job(5, "a"), Job(6, "c", bad=True)])
    app.drain(give_up=True)
    assert ([n for n in spy.handled if n in (3, 5)], dead(app)) == ([3, 5], [1, 6])
