import sys
from types import ModuleType

import pytest
from click.testing import CliRunner

from thresher.cli import main


@pytest.fixture
def shop(open_app, shared_url, clock, monkeypatch):
    """Builds an app, and makes it the one that `shop:app` names."""
    module = ModuleType("shop")
    monkeypatch.setitem(sys.modules, "shop", module)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def build(*handlers, **options):
        module.app = open_app(shared_url, *handlers, clock=clock, **options)
        return module.app

    return build


@pytest.fixture
def cli():
    """Runs a command in this process. An error that would print a traceback fails the test."""

    def run(command, *more, code=0, **options):
        result = CliRunner().invoke(
            main, [*command.split(), *map(str, more)], catch_exceptions=False, **options
        )
        assert result.exit_code == code, result.output
        return result

    return run
