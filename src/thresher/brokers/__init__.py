"""Sources and senders: `from thresher.brokers import kafka, nats, rabbitmq, redis, sqs`.

The names here are for writing another. docs/brokers.md shows how.
"""

from thresher.brokers.sending import Outgoing, Refused, SenderOptions, Writer, sender
from thresher.core.sources import Reader, Received, Record, Source, SourceOptions

__all__ = [
    "Outgoing",
    "Reader",
    "Received",
    "Record",
    "Refused",
    "SenderOptions",
    "Source",
    "SourceOptions",
    "Writer",
    "sender",
]
