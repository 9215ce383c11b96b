"""The other side of each broker: a plain client that knows nothing of Thresher.

Each peer makes a queue, topic or stream of its own. `cut` takes the broker away from the sources
and senders that the peer has built, `mute` leaves them connected to a broker that says nothing,
and `mend` gives it back.
"""

import asyncio
import ctypes
import os
import secrets
import socket
from pathlib import Path
from urllib.parse import unquote, urlsplit

import amqp
import boto3
import confluent_kafka
import nats
import pytest
import redis
from confluent_kafka.admin import AdminClient, NewTopic

from tests.brokers.proxy import Proxy
from thresher.brokers import kafka as kafka_broker
from thresher.brokers import nats as nats_broker
from thresher.brokers import rabbitmq as rabbitmq_broker
from thresher.brokers import redis as redis_broker
from thresher.brokers import sqs as sqs_broker


class Peer:
    options = {}  # noqa: RUF012
    hasty = {}  # noqa: RUF012  (options for a sender whose test waits for it to time out)
    unit = 100  # of records, in the tests that need many fetches
    garbage = (b"\xff\x00not json", b"")  # the least readable bodies that it carries

    def __init__(self):
        self.name = f"thresher_test_{secrets.token_hex(6)}"
        self.connect()
        self.create()

    @property
    def address(self):
        return self.url, self.name

    def source(self, message_type, **options):
        return self.module.Source(*self.address, message_type, **self.options | options)

    def sender(self, message_type, to=None, **options):
        return self.module.sender(self.url, to or self.name, message_type, **options)


class ProxiedPeer(Peer):
    def __init__(self, server=None):
        variable = f"THRESHER_TEST_{self.module.__name__.rpartition('.')[2].upper()}"
        self.server = server or os.environ.get(variable, self.server)
        parts = urlsplit(self.server)
        try:
            socket.create_connection((parts.hostname, parts.port), 5).close()
        except OSError:
            pytest.skip(f"No {type(self).__name__} server answers. Start one, or set {variable}.")
        self._proxy = Proxy(self.server)
        self.url, self.cut, self.mend = self._proxy.url, self._proxy.cut, self._proxy.mend
        self.mute, self.redirect = self._proxy.mute, self._proxy.redirect
        super().__init__()

    def close(self):
        self._proxy.close()
        self.delete()
        self.disconnect()


class Redis(ProxiedPeer):
    module = redis_broker
    server = "redis://127.0.0.1:6379"

    def connect(self):
        self.client = redis.Redis.from_url(self.server, protocol=2)
        self.disconnect = self.client.close

    def create(self):
        self._added = 0

    def delete(self):
        self.client.delete(self.name)

    def put(self, bodies, headers=None):
        pipeline = self.client.pipeline()
        for body in bodies:
            self._added += 1  # ids of its own, so that a stream that is made again repeats them
            pipeline.xadd(self.name, {"body": body, **(headers or {})}, id=f"1-{self._added}")
        pipeline.execute()

    def take(self):
        entries = [fields for _, fields in self.client.xrange(self.name)]
        return [(f.pop(b"body"), {k.decode(): v.decode() for k, v in f.items()}) for f in entries]

    def unacknowledged(self):
        [group] = self.client.xinfo_groups(self.name)
        return group["pending"] + group["lag"]


class RabbitMQ(ProxiedPeer):
    module = rabbitmq_broker
    server = "amqp://guest:guest@127.0.0.1:5672"

    def connect(self):
        parts = urlsplit(self.server)
        self._connection = amqp.Connection(
            f"{parts.hostname}:{parts.port}",
            unquote(parts.username),
            unquote(parts.password),
            virtual_host=unquote(parts.path[1:]) or "/",
        )
        self._connection.connect()
        self.channel = self._connection.channel()
        self.disconnect = self._connection.close

    def create(self, **arguments):
        self.channel.queue_declare(self.name, durable=True, auto_delete=False, arguments=arguments)

    def delete(self):
        self.channel.queue_delete(self.name)

    def put(self, bodies, headers=None, **properties):
        self.channel.tx_select()
        for body in bodies:
            given = {"message_id": secrets.token_hex(8), **properties}
            message = amqp.Message(body, application_headers=headers, **given)
            self.channel.basic_publish(message, routing_key=self.name)
        self.channel.tx_commit()

    def take(self):
        messages = iter(lambda: self.channel.basic_get(self.name, no_ack=True), None)
        return [(message.body, message.headers or {}) for message in messages]

    def unacknowledged(self):
        return self.channel.queue_declare(self.name, passive=True).message_count


class Quorum(RabbitMQ):
    def create(self, **arguments):
        super().create(**{"x-queue-type": "quorum", **arguments})


class NATS(ProxiedPeer):
    module = nats_broker
    server = "nats://127.0.0.1:4222"

    def connect(self):
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.run = self._runner.run
        self.client = self.run(nats.connect(self.server))
        self.jetstream = self.client.jetstream(timeout=30)

    def disconnect(self):
        self.run(self.client.close())
        self._runner.close()

    def create(self, **config):
        subjects = [self.name, f"{self.name}.>"]
        self.run(self.jetstream.add_stream(name=self.name, subjects=subjects, **config))

    def delete(self):
        self.run(self.jetstream.delete_stream(self.name))

    def put(self, bodies, headers=None, subject=None):
        async def publish():
            send, to = self.jetstream.publish_async, subject or self.name
            await asyncio.gather(*[await send(to, body, headers=headers) for body in bodies])

        self.run(publish())

    def take(self):
        async def read():
            count = (await self.jetstream.stream_info(self.name)).state.messages
            reader = await self.jetstream.subscribe(self.name, stream=self.name)
            return [await reader.next_msg(30) for _ in range(count)]

        return [(message.data, message.headers or {}) for message in self.run(read())]

    def unacknowledged(self):
        info = self.run(self.jetstream.consumer_info(self.name, "thresher"))
        return info.num_pending + info.num_ack_pending


class SQS(ProxiedPeer):
    """A FIFO queue on moto's server. Its `name` is its URL, which is a sender's destination."""

    module = sqs_broker
    unit = 20  # a fetch takes ten records of a group
    garbage = (b"not json", b" ")
    login = {  # noqa: RUF012
        "region_name": "us-east-1",
        "aws_access_key_id": "dummy",
        "aws_secret_access_key": "dummy",
    }

    def __init__(self, server, fifo=True):
        self.server, self._fifo = server, fifo
        self._proxy = Proxy(server)
        self.url, self.cut, self.mend = self._proxy.url, self._proxy.cut, self._proxy.mend
        self.mute = self._proxy.mute
        self.name = f"{self.url}/123456789012/test_{secrets.token_hex(6)}{'.fifo' * fifo}"
        self.options = {"client": {**self.login, "endpoint_url": self.url}}
        self.client = boto3.client("sqs", endpoint_url=server, **self.login)
        self.disconnect = self.client.close
        self.create()

    @property
    def address(self):
        return (self.name,)

    def sender(self, message_type, to=None, **options):
        return self.module.sender(to or self.name, message_type, **self.options | options)

    def create(self):
        attributes = {"FifoQueue": "true"} if self._fifo else {}
        self.client.create_queue(QueueName=self.name.rpartition("/")[2], Attributes=attributes)

    def delete(self):
        self.client.delete_queue(QueueUrl=self.name)

    def put(self, bodies, headers=None, key="one"):
        attributes = {
            n: {"DataType": "String", "StringValue": v} for n, v in (headers or {}).items()
        }
        entries = [
            {"Id": str(n), "MessageBody": body.decode(), "MessageAttributes": attributes}
            for n, body in enumerate(bodies)
        ]
        for entry in entries if self._fifo else ():
            entry |= {"MessageGroupId": key, "MessageDeduplicationId": secrets.token_hex(8)}
        for at in range(0, len(entries), 10):
            self.client.send_message_batch(QueueUrl=self.name, Entries=entries[at : at + 10])

    def messages(self):
        found, queue = [], {"QueueUrl": self.name}
        asked = {"MessageAttributeNames": ["All"], "MessageSystemAttributeNames": ["All"]}
        while ten := self.client.receive_message(**queue, **asked, MaxNumberOfMessages=10).get(
            "Messages"
        ):
            found += ten
            handles = [{"Id": m["MessageId"], "ReceiptHandle": m["ReceiptHandle"]} for m in ten]
            self.client.delete_message_batch(**queue, Entries=handles)
        return found

    def take(self):
        return [
            (m["Body"].encode(), {n: v["StringValue"] for n, v in m["MessageAttributes"].items()})
            for m in self.messages()
        ]

    def unacknowledged(self):
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        counts = self.client.get_queue_attributes(QueueUrl=self.name, AttributeNames=names)
        return sum(map(int, counts["Attributes"].values()))


class MockCluster:
    """librdkafka's own. The Python client does not wrap its controls."""

    def __init__(self):
        package = Path(confluent_kafka.__file__).parent
        folders = (package.with_name("confluent_kafka.libs"), package / ".dylibs")
        self._library = ctypes.CDLL(next(f for d in folders for f in d.glob("librdkafka*")))
        settings = self._call("conf_new")
        self._call("conf_set", settings, b"log_level", b"0", None, 0)
        self._client = self._call("new", 0, settings, None, 0)
        self._cluster = self._call("mock_cluster_new", self._client, 1)
        self.servers = ctypes.string_at(self.control("cluster_bootstraps")).decode()
        self.control("group_initial_rebalance_delay_ms", 0)

    def control(self, name, *arguments):
        return self._call(f"mock_{name}", self._cluster, *arguments)

    def produce(self, topic, body, header):
        """With a header's name as bytes, which the Python client cannot send."""
        self._call("brokers_add", self._client, self.servers.encode())
        size, copy = ctypes.c_size_t, 2
        # Each argument follows its rd_kafka_vtype_t.
        fields = (1, topic.encode(), 4, body, size(len(body)), 7, copy, 9, header, b"", size(0), 0)
        self._call("producev", self._client, *fields)
        self._call("flush", self._client, 30_000)

    def close(self):
        self.control("cluster_destroy")
        self._call("destroy", self._client)

    def _call(self, name, *arguments):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))


class Kafka(Peer):
    module = kafka_broker
    PARTITIONS = 2
    hasty = {"client": {"message.timeout.ms": 1500}}  # noqa: RUF012

    def __init__(self, needs_mock=False):
        real = None if needs_mock else os.environ.get("THRESHER_TEST_KAFKA")
        self.mock = None if real else MockCluster()
        self.url = real or self.mock.servers
        self._proxy = None
        self.options = {"group": f"thresher_test_{secrets.token_hex(6)}"}
        if self.mock:  # whose rebalance takes a session's length
            timing = {"session.timeout.ms": 1500, "heartbeat.interval.ms": 100}
            self.options["client"] = {**timing, "fetch.wait.max.ms": 20}
        super().__init__()

    def connect(self):
        self._settings = {"bootstrap.servers": self.url, "log_level": 0}

    def create(self):
        if self.mock:
            self.mock.control("topic_create", self.name.encode(), self.PARTITIONS, 1)
        else:
            admin = AdminClient(self._settings)
            admin.create_topics([NewTopic(self.name, self.PARTITIONS)])[self.name].result()

    def delete(self):
        if self.mock:
            self.mock.control("topic_delete", self.name.encode())
        else:
            admin = AdminClient(self._settings)
            admin.delete_topics([self.name])[self.name].result()

    def close(self):
        if self._proxy:
            self._proxy.close()
        (self.mock.close if self.mock else self.delete)()

    def cut(self):
        self.mock.control("broker_set_down", 1)

    def mend(self):
        self._proxy.mend() if self._proxy else self.mock.control("broker_set_up", 1)

    def use_proxy(self):
        """For `mute`. A client goes to the address that the broker gives, so that changes too."""
        self._proxy = Proxy(f"kafka://{self.url}")
        parts = urlsplit(self._proxy.url)
        self.mock.control("broker_set_host_port", 1, parts.hostname.encode(), parts.port)
        self.url, self.mute = parts.netloc, self._proxy.mute

    def refuse(self, *errors):
        """The next requests to produce get these errors."""
        codes = (ctypes.c_int * len(errors))(*errors)
        self.mock.control("push_request_errors_array", 0, ctypes.c_size_t(len(errors)), codes)

    def put(self, bodies, headers=None, key=None, partition=0):
        producer = confluent_kafka.Producer({**self._settings, "enable.idempotence": False})
        producer.list_topics(self.name, 30)
        for body in bodies:
            producer.produce(self.name, body, key, partition, headers=headers)
        assert producer.flush(30) == 0

    def messages(self):
        consumer = self._consumer(**{"enable.partition.eof": True, "fetch.wait.max.ms": 20})
        consumer.assign(self._partitions(0))
        found, ended = [], set()
        while len(ended) < self.PARTITIONS:
            message = consumer.poll(30)
            ended.add(message.partition()) if message.error() else found.append(message)
        consumer.close()
        return found

    def take(self):
        return [(m.value(), {k: v.decode() for k, v in m.headers()}) for m in self.messages()]

    def unacknowledged(self):
        consumer = self._consumer()
        committed = consumer.committed(self._partitions(), 30)
        lag = sum(consumer.get_watermark_offsets(p, 30)[1] - max(p.offset, 0) for p in committed)
        consumer.close()
        return lag

    def _consumer(self, **settings):
        group = {"group.id": self.options["group"], "enable.auto.commit": False}
        return confluent_kafka.Consumer({**self._settings, **group, **settings})

    def _partitions(self, *offset):
        numbers = range(self.PARTITIONS)
        return [confluent_kafka.TopicPartition(self.name, n, *offset) for n in numbers]
