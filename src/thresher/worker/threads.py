"""Starting a thread."""

import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    # A daemon, because a handler that never returns must not keep its process from exiting.
    thread = threading.Thread(target=target, name=f"thresher-{name}", daemon=True)
    thread.start()
    return thread
