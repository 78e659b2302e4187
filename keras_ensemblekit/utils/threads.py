"""A thread pool for work that releases the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache


def get_usable_cores() -> list[int]:
    """Return the cores in this process's affinity mask, limited by the container's CPU quota."""
    allowed_cores = get_allowed_cores()
    return allowed_cores[: _get_core_quota(len(allowed_cores))]


def get_allowed_cores() -> list[int]:
    """Return the cores in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def run_in_threads(work: Callable[[int], object], count: int, max_threads: int = 32) -> None:
    """Call `work(index)` for each index below `count`, in any order.

    The calling thread takes part, so a nested call cannot deadlock.
    """
    remaining_indices = iter(range(count))

    def process_indices() -> None:
        try:
            for index in remaining_indices:
                work(index)
        finally:
            # After an error or an interrupt, exhaust the iterator so that the other threads stop.
            for _ in remaining_indices:
                pass

    thread_count = min(max_threads, count)
    if thread_count > 1:  # A single item does not wait for joblib's import.
        thread_count = min(thread_count, len(get_usable_cores()))
    futures = [_get_pool(os.getpid()).submit(process_indices) for _ in range(thread_count - 1)]
    try:
        process_indices()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


@cache
def _get_core_quota(allowed_core_count: int) -> int:
    """Cached for each `allowed_core_count`, because joblib reads cgroup files on every call."""
    import joblib  # Slow to import, and `--help` does not need it.

    return joblib.cpu_count()


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Cached for each `process_id`, because threads do not survive a fork."""
    return ThreadPoolExecutor(len(get_usable_cores()))
