import os
from contextlib import closing

import pytest

from tests.brokers import peers, servers
from tests.support.processes import Project


@pytest.fixture
def redis():
    with closing(peers.Redis()) as peer:
        yield peer


@pytest.fixture
def rabbitmq():
    with closing(peers.RabbitMQ()) as peer:
        yield peer


@pytest.fixture
def quorum():
    with closing(peers.Quorum()) as peer:
        yield peer


@pytest.fixture
def nats():
    with closing(peers.NATS()) as peer:
        yield peer


@pytest.fixture
def kafka(request):
    with closing(peers.Kafka(needs_mock="mocked" in request.fixturenames)) as peer:
        yield peer


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # So that boto3 asks no other host, whatever this machine is set up for.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1", prepend=",")
        patch.delenv("AWS_PROFILE", raising=False)
        with Project(tmp_path_factory.mktemp("moto")) as project:
            yield servers.moto(project)


@pytest.fixture
def sqs(moto):
    with closing(peers.SQS(moto)) as peer:
        yield peer


@pytest.fixture
def mocked():
    """Asked for by a test that needs the controls of Kafka's mock, even if there is a real one."""


@pytest.fixture(params=["redis", "rabbitmq", "quorum", "nats", "kafka", "sqs"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def impatient(broker, monkeypatch):
    """Shortens the waits on the broker."""
    monkeypatch.setattr(broker.module, "TIMEOUT", 0.5)
    monkeypatch.setattr(broker.module, "GRACE", 0.2, raising=False)


@pytest.fixture
def own_redis(project):
    with closing(peers.Redis(servers.redis(project))) as peer:
        yield peer


@pytest.fixture
def build(open_app, sqlite_url):
    """Builds an app on one SQLite file, with the real clock."""
    return lambda *handlers, **options: open_app(sqlite_url, *handlers, **options)
