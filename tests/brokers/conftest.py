from contextlib import closing

import pytest

from tests.brokers import peers


@pytest.fixture
def redis():
    with closing(peers.Redis()) as peer:
        yield peer


@pytest.fixture
def rabbitmq():
    with closing(peers.RabbitMQ()) as peer:
        yield peer


@pytest.fixture
def nats():
    with closing(peers.NATS()) as peer:
        yield peer


@pytest.fixture
def kafka(request):
    with closing(peers.Kafka(needs_mock="mocked" in request.fixturenames)) as peer:
        yield peer


@pytest.fixture
def mocked():
    """Asked for by a test that needs the controls of Kafka's mock, even if there is a real one."""


@pytest.fixture(params=["redis", "rabbitmq", "nats", "kafka"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def build(open_app, sqlite_url):
    """Builds an app on one SQLite file, with the real clock."""
    return lambda *handlers, **options: open_app(sqlite_url, *handlers, **options)
