"""A lock that is safe in a process that forks."""

import os
import threading


def process_lock() -> threading.RLock:
    """A fork waits for it, so a child inherits neither a held lock nor half of a change."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
