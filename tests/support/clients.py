"""Errors that real client libraries raise, each against a mock server of its own on loopback."""

import asyncio
import json
import os
import smtplib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler
from unittest import mock

import aiohttp
import botocore.config
import botocore.session
import elasticsearch
import elasticsearch.helpers
import google.api_core.exceptions
import google.api_core.grpc_helpers
import googleapiclient.http
import grpc
import httplib2
import pytest
import redis
import requests
import stripe
import urllib3

PRIVATE = "ann@example.com"  # every server's error text holds it


def raised(function, *arguments, **options):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(*arguments, **options)
    return caught.value


@contextmanager
def _serving(handler):
    """Gives the port of a server that takes one connection. Clients see none of the environment's
    proxies, credentials or settings meanwhile."""
    environment = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    environment["AWS_EC2_METADATA_DISABLED"] = "true"

    def serve():
        connection, address = listener.accept()
        with connection:
            connection.settimeout(30)
            handler(connection, address, None)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        mock.patch.dict(os.environ, environment, clear=True),
    ):
        listener.settimeout(30)
        thread = threading.Thread(target=serve)
        thread.start()
        yield listener.getsockname()[1]
        thread.join()


@contextmanager
def _http(status, body, headers=None):
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    usual = {"Content-Type": "application/json", "Content-Length": len(content)}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response_only(status)
            for name, value in (usual | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer

    with _serving(Handler) as port:
        yield f"http://127.0.0.1:{port}"


def _aws(service, url):
    return botocore.session.Session().create_client(
        service,
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )


def ses(code, status=400):
    error = f"<Error><Code>{code}</Code><Message>{PRIVATE}</Message></Error>"
    with _http(status, f"<ErrorResponse>{error}</ErrorResponse>") as url:
        return raised(_aws("ses", url).send_raw_email, RawMessage={"Data": b"hello"})


def dynamodb(code):
    with _http(400, {"__type": f"com.amazonaws.dynamodb#{code}", "message": PRIVATE}) as url:
        return raised(_aws("dynamodb", url).put_item, TableName="users", Item={})


def kinesis(code):
    with _http(400, {"__type": code, "message": PRIVATE}) as url:
        return raised(_aws("kinesis", url).put_record, StreamName="s", Data=b"", PartitionKey="k")


def s3(code):
    with _http(400, f"<Error><Code>{code}</Code><Message>{PRIVATE}</Message></Error>") as url:
        return raised(_aws("s3", url).get_object, Bucket="files", Key="k")


@contextmanager
def _grpc(code):
    def refuse(request, context):
        context.abort(grpc.StatusCode[code], PRIVATE)

    methods = {"Call": grpc.unary_unary_rpc_method_handler(refuse)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("Mock", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]
        finally:
            server.stop(None).wait()


def grpc_call(code, wrap=lambda call: call):
    with _grpc(code) as target, grpc.insecure_channel(*target) as channel:
        return raised(wrap(channel.unary_unary("/Mock/Call")), b"")


def grpc_async_call(code):
    async def call(target):
        async with grpc.aio.insecure_channel(*target) as channel:
            await channel.unary_unary("/Mock/Call")(b"")

    with _grpc(code) as target:
        return raised(asyncio.run, call(target))


def google_grpc(code):
    return grpc_call(code, google.api_core.grpc_helpers.wrap_errors)


def _google_body(reason):
    return {"error": {"message": PRIVATE, "errors": [{"reason": reason}] if reason else []}}


def google_rest(status, reason=None):
    with _http(status, _google_body(reason)) as url:
        return google.api_core.exceptions.from_http_response(requests.get(url))


def google_discovery(status, reason=None, headers=None):
    with _http(status, _google_body(reason), headers) as url:
        http = httplib2.Http(proxy_info=None)
        return raised(googleapiclient.http.HttpRequest(http, None, url).execute)


def stripe_call(status, headers=None):
    with _http(status, {"error": {"message": PRIVATE}}, headers) as url:
        client = stripe.StripeClient("dummy", base_addresses={"api": url}, max_network_retries=0)
        return raised(client.v1.customers.create)


_ELASTIC = {"X-Elastic-Product": "Elasticsearch"}


def elastic(status, headers=None):
    with (
        _http(status, {"error": PRIVATE}, _ELASTIC | (headers or {})) as url,
        elasticsearch.Elasticsearch(url, max_retries=0) as client,
    ):
        return raised(client.index, index="users", document={})


def elastic_bulk(*statuses):
    items = [{"index": {"status": status, "error": PRIVATE}} for status in statuses]
    with (
        _http(200, {"errors": True, "items": items}, _ELASTIC) as url,
        elasticsearch.Elasticsearch(url) as client,
    ):
        return raised(elasticsearch.helpers.bulk, client, [{"_index": "users"} for _ in items])


def requests_out_of_retries():
    retry = urllib3.Retry(total=0, status_forcelist=[503])
    with _http(503, PRIVATE) as url, requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        return raised(session.get, url)


def aiohttp_get(status, headers=None):
    async def get(url):
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await (await session.get(url)).read()

    with _http(status, PRIVATE, headers) as url:
        return raised(asyncio.run, get(url))


def smtp(*recipients, greeting=220, sender=250):
    """Sends a mail to a server that answers with these codes."""

    class Handler(StreamRequestHandler):
        def handle(self):
            codes = iter([250, sender, *recipients])  # the first answers EHLO
            self.wfile.write(f"{greeting} {PRIVATE}\r\n".encode())
            for line in self.rfile:
                code = 221 if line.lower().startswith(b"quit") else next(codes, 250)
                self.wfile.write(f"{code} {PRIVATE}\r\n".encode())

    def send(port):
        with smtplib.SMTP("127.0.0.1", port, local_hostname="localhost") as client:
            client.sendmail(PRIVATE, [f"{n}{PRIVATE}" for n in range(len(recipients))], "hello")

    with _serving(Handler) as port:
        return raised(send, port)


def redis_set(code):
    class Handler(StreamRequestHandler):
        def handle(self):
            for count in self.rfile:  # of a command's words, each a length and a value
                lines = [self.rfile.readline() for _ in range(2 * int(count[1:]))]
                reply = f"-{code} {PRIVATE}" if lines[1] == b"SET\r\n" else "+OK"
                self.wfile.write(f"{reply}\r\n".encode())

    with _serving(Handler) as port, redis.Redis("127.0.0.1", port, protocol=2) as client:
        return raised(client.set, "key", "value")
