"""Runs a case: a fresh place, and then a fresh process for each of its steps."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import places
from benchmarks.plan import STORES, Case
from benchmarks.workload import Place

ROOT = Path(__file__).parent.parent
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
PATIENCE = 240

_running: set[subprocess.Popen] = set()


class Failed(Exception):
    """A step raised, hung or miscounted."""


def require(case: Case) -> None:
    for kind in case.needs:
        places.version(kind)
    if case.is_peer and not PEERS_PYTHON.exists():
        raise places.Missing("the peers are not installed. Use make bench.")


class Runner(ExitStack):
    """Fills each case's database once, and measures copies of it. Leaving removes the originals.

    A fill takes longer than a drain, so this halves a run and brings a pair's drains closer.
    """

    def __init__(self) -> None:
        super().__init__()
        self._originals: dict[tuple[Case, int], Place] = {}

    def prepare(self, case: Case, count: int) -> Place | None:
        """The case's filled database. None if it starts empty, or on a broker."""
        if case.steps[0] != "fill" or not set(case.needs) <= STORES.keys():
            return None
        if (case, count) not in self._originals:
            place = self.enter_context(places.fresh(case.needs))
            _run(case, "fill", place, count)
            places.vacuum(place)
            self._originals[case, count] = place
        return self._originals[case, count]

    def measure(self, case: Case, count: int) -> list[Any]:
        """What each step but the fill returned."""
        original = self.prepare(case, count)
        with places.fresh(case.needs, original) as place:
            if case.steps[0] == "fill" and not original:
                _run(case, "fill", place, count)
            return [_run(case, step, place, count) for step in case.steps if step != "fill"]


def _run(case: Case, step: str, place: Place, count: int) -> Any:
    job = {
        "module": case.module,
        "step": step,
        "place": asdict(place),
        "count": count,
        "options": case.options,
    }
    with subprocess.Popen(
        [PEERS_PYTHON if case.is_peer else sys.executable, "-m", "benchmarks.step"],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as child:
        _running.add(child)
        try:
            timeout = PATIENCE + case.options.get("seconds", 0)
            output, _ = child.communicate(json.dumps(job), timeout)
        except subprocess.TimeoutExpired:
            raise Failed(f"{step} did not end in {timeout:.0f} s") from None
        finally:
            _running.discard(child)
            _end(child)
    if child.returncode:
        raise Failed(f"{step} ended with code {child.returncode}")
    return json.loads(output)


def end_all() -> None:
    for child in list(_running):
        _end(child)


def _end(child: subprocess.Popen) -> None:
    with suppress(ProcessLookupError, PermissionError):  # it and its children have ended
        os.killpg(child.pid, signal.SIGKILL)
