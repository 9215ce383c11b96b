import pytest

from thresher import App
from thresher.testing import Sandbox


@pytest.fixture
def harness():
    """What `thresher_test` gives. test_pytest.py tests the plugin itself, in runs of its own."""
    with Sandbox() as sandbox:
        yield lambda *handlers, **options: sandbox.harness(App(handlers, **options))
