"""A migration leaves the tables that a new store gets, with the rights that the old ones had."""

import pytest

from tests.support import own
from tests.support.postgres import schema_of, with_new_schema, without_schema

pytestmark = pytest.mark.parametrize("history", ["format-1", "format-2"])


def schema(url):
    if url.startswith("sqlite"):
        return own.run(url, "SELECT type, name, sql FROM sqlite_schema ORDER BY name")
    name = schema_of(url)
    columns = own.run(
        url,
        "SELECT table_name, column_name, data_type, collation_name, is_nullable, column_default "
        f"FROM information_schema.columns WHERE table_schema = '{name}' ORDER BY 1, 2",
    )
    indexes = own.run(
        url, f"SELECT indexdef FROM pg_indexes WHERE schemaname = '{name}' ORDER BY 1"
    )
    return columns, [index.replace(name, "") for (index,) in indexes]


def test_a_migrated_schema_equals_a_fresh_one(old, kind, open_app):
    before = schema(old.url)
    fresh = f"{old.url}.fresh" if kind == "sqlite" else with_new_schema(without_schema(old.url))
    for url in (old.url, fresh):
        open_app(url).status()
    assert schema(old.url) == schema(fresh)
    assert old.format > 1 or schema(fresh) != before


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_role_that_could_use_the_store_can_use_its_new_tables(old, open_app):
    name = schema_of(old.url)
    own.run(old.url, f"GRANT SELECT, DELETE ON ALL TABLES IN SCHEMA {name} TO pg_monitor")
    open_app(old.url).status()
    rights = (
        "SELECT table_name, string_agg(privilege_type, ' ' ORDER BY privilege_type) "
        "FROM information_schema.table_privileges "
        f"WHERE grantee = 'pg_monitor' AND table_schema = '{name}' GROUP BY 1"
    )
    tables = own.run(old.url, f"SELECT tablename FROM pg_tables WHERE schemaname = '{name}'")
    assert dict(own.run(old.url, rights)) == {table: "DELETE SELECT" for (table,) in tables}
