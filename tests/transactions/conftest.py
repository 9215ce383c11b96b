import pytest

from tests.support import own


@pytest.fixture
def postgres_url(postgres_url):
    """The run's database is shared, so the application's tables go when the test ends."""
    yield postgres_url
    own.run(postgres_url, "DROP SCHEMA public CASCADE", "CREATE SCHEMA public")
    own.run(postgres_url, "DROP SCHEMA IF EXISTS thresher CASCADE")  # that of django://default
