"""Spreads the functions of a large file over all cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

from jitunwind._cli import console

# Each worker has to fill its own caches, which less code than this would not repay.
_CODE_PER_WORKER = 1 << 20
_CHUNKS_PER_WORKER = 32
_MAX_WORKERS = 61  # Windows can wait for no more

_Result = TypeVar("_Result")
_check: Callable[[int], Any]  # in a worker


def each_result(
    check: Callable[[int], _Result], indexes: list[int], size: int
) -> Iterator[_Result]:
    """Of checking the functions at these indexes, in order. They have `size` bytes of code."""
    count = min(_cores(), size // _CODE_PER_WORKER, _MAX_WORKERS)
    pool = _pool(check, count) if count > 1 else None
    try:
        if pool:
            chunk = len(indexes) // (_CHUNKS_PER_WORKER * count) + 1
            results = pool.map(_check_in_worker, indexes, chunksize=chunk)
        with console.progress(len(indexes)) as advance:
            for result in results if pool else map(check, indexes):
                yield result
                advance()
    except (BrokenExecutor, OSError) as error:
        raise console.CannotRunError(f"a worker process failed: {error}") from None
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _pool(check: Callable[[int], Any], count: int) -> ProcessPoolExecutor | None:
    try:
        return ProcessPoolExecutor(count, initializer=_start_worker, initargs=(check,))
    except (OSError, NotImplementedError):
        return None  # the system has no semaphores, as in some containers


def _start_worker(check: Callable[[int], Any]) -> None:
    global _check
    _check = check
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command stops its workers itself
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _check_in_worker(index: int) -> Any:
    return _check(index)
