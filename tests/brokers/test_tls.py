"""TLS is ended by a proxy, in front of the plain server."""

import asyncio
import shutil
import ssl
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from tests.brokers.support import Event, collector

CLIENTS = {
    "rabbitmq": ("amqps", lambda ca: {"ssl": {"ca_certs": ca}}),
    "redis": ("rediss", lambda ca: {"ssl_ca_certs": ca}),
    "nats": (
        "tls",
        lambda ca: {"tls": ssl.create_default_context(cafile=ca), "tls_handshake_first": True},
    ),
}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """For localhost, with its key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed.")
    path = str(tmp_path_factory.mktemp("tls") / "localhost.pem")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    files = ["-keyout", path, "-out", path]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return path


@pytest.fixture(params=CLIENTS)
def secured(request, certificate):
    """The peer, its URL with {} for a host, and the options that trust the certificate."""
    peer = request.getfixturevalue(request.param)
    parts = urlsplit(peer.server)

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        answers, requests = await asyncio.open_connection(parts.hostname, parts.port)
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        server = runner.run(asyncio.start_server(serve, "127.0.0.1", 0, ssl=context))
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        scheme, options = CLIENTS[request.param]
        login, at, _ = parts.netloc.rpartition("@")
        port = server.sockets[0].getsockname()[1]
        yield peer, f"{scheme}://{login}{at}{{}}:{port}{parts.path}", options(certificate)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()


def test_messages_travel_over_tls_only_to_the_host_that_was_named(secured, open_app):
    peer, url, client = secured
    trusted = url.format("localhost")
    sending = open_app("memory://", peer.module.sender(trusted, peer.name, Event, client=client))
    sending.publish_many(Event(n, "x" * 1000) for n in range(300))
    assert sending.drain().handled == 300
    for address, options in [(url.format("127.0.0.1"), client), (trusted, None)]:
        if options is None and "tls_handshake_first" in client:
            options = {"tls_handshake_first": True}
        source = peer.module.Source(address, peer.name, Event, client=options)
        with pytest.raises(Exception, match="certificate verify failed"):
            source.open(30, False)
    source = peer.module.Source(trusted, peer.name, Event, client=client)
    assert open_app("memory://", collector()[0], sources=[source]).drain().handled == 300
