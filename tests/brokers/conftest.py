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
    with closing(peers.Kafka(needs_mock="outage" in request.fixturenames)) as peer:
        yield peer


@pytest.fixture
def outage():
    """Asked for by a test that makes its broker fail, which no real Kafka is made to do."""


@pytest.fixture(params=["redis", "rabbitmq", "nats", "kafka"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def build(open_app, sqlite_url):
    """Builds an app on one SQLite file, with the real clock."""
    return lambda *handlers, **options: open_app(sqlite_url, *handlers, **options)
