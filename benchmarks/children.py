"""Child processes, which share their parent's memory maps."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from benchmarks.workload import check

# Each fork comes while this process has no other thread, and no connection that a child would use.
forks = multiprocessing.get_context("fork")


@contextmanager
def children(*targets: Callable[[], None]) -> Iterator[None]:
    """Runs each target in a process. Leaving waits for them, and fails if one did."""
    started = [_start(target) for target in targets]
    yield
    for child in started:
        child.join()
        check(child.exitcode, 0, "a child's exit code")


@contextmanager
def killed_afterwards(target: Callable[[], None]) -> Iterator[None]:
    """Runs the target in a process. Leaving sends it SIGKILL, and fails if it had already ended."""
    child = _start(target)
    try:
        yield
        check(child.exitcode, None, "a child's exit code")
    finally:
        child.kill()
        child.join()


def _start(target: Callable[[], None]) -> BaseProcess:
    child = forks.Process(target=target, daemon=True)
    child.start()
    return child
