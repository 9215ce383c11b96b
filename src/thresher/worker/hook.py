"""Shows a dead letter to `on_dead_letter`, from any of a worker's threads."""

import logging

from thresher.core.handlers import AnyHandler
from thresher.core.letters import apply_hook
from thresher.core.messages import DeadRow
from thresher.worker import invoke
from thresher.worker.setup import Setup

log = logging.getLogger("thresher")


def through_hook(setup: Setup, handler: AnyHandler, row: DeadRow) -> DeadRow:
    hook = setup.hook
    if hook is None:
        return row
    row, failure = apply_hook(lambda letter: invoke.resolve(hook(letter), setup.loop), row, handler)
    if failure is not None:
        log.error(
            "%s: on_dead_letter raised %s. The letter is stored without its error text.",
            handler.name,
            type(failure).__name__,
        )
    return row
