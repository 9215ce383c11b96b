"""Durable batch message processing: one bad message costs one message, and an outage costs none."""

from thresher.app import App
from thresher.core.bundles import Bundle, BundleExists, Progress
from thresher.core.context import BatchContext, Outcome
from thresher.core.endings import Ended
from thresher.core.errors import ConfigError, MessageError, RequestFailed, StoreError, ThresherError
from thresher.core.handlers import Handler, batch, handler
from thresher.core.limits import Limit
from thresher.core.messages import DeadLetter, Envelope, Item
from thresher.core.rules import On, Poison, Probe, RetryLater, Rule
from thresher.core.schedules import Cron, Every
from thresher.messages import PendingMessage
from thresher.stores.admin.status import QueueStatus
from thresher.stores.sources.intake import SourceStatus
from thresher.worker.totals import Drained

__all__ = [
    "App",
    "BatchContext",
    "Bundle",
    "BundleExists",
    "ConfigError",
    "Cron",
    "DeadLetter",
    "Drained",
    "Ended",
    "Envelope",
    "Every",
    "Handler",
    "Item",
    "Limit",
    "MessageError",
    "On",
    "Outcome",
    "PendingMessage",
    "Poison",
    "Probe",
    "Progress",
    "QueueStatus",
    "RequestFailed",
    "RetryLater",
    "Rule",
    "SourceStatus",
    "StoreError",
    "ThresherError",
    "batch",
    "handler",
]
