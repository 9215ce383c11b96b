"""A worker's ticker that a test moves by hand."""

from thresher.core.policy.state import Mode
from thresher.worker.ticker import Ticker


def _raise(error):
    raise error


def ticker_of(app, start=lambda make: make(), on_error=_raise):
    context = app.runtime.worker_context(Mode())
    ticker = Ticker(context, lambda timer, error: on_error(error), start)
    ticker.open()
    return ticker
