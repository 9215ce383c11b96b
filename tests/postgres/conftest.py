import pytest

from tests.support.servers import private_postgres


@pytest.fixture(scope="session")
def _private_server():
    with private_postgres() as server:
        yield server


@pytest.fixture
def server(_private_server):
    """A PostgreSQL that the test may stop, reconfigure and make roles in."""
    _private_server.start()
    return _private_server
