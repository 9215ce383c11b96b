"""The threads that a handler's calls run on."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    # A daemon, because a handler that never returns must not keep its process from exiting.
    thread = threading.Thread(target=target, name=f"thresher-{name}", daemon=True)
    thread.start()
    return thread


class Pool:
    """Threads are kept, so a handler can keep a connection in a `threading.local`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Callable[[], None], in_flight: int) -> None:
        if in_flight > len(self._threads):
            self._threads.append(start_thread(self._name, self._work))
        self._jobs.put(job)

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # or an idle thread would keep its last batch in memory
