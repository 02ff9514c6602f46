"""Thread pools for work that releases the GIL, with as many workers as torch may use."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
ParallelMap = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

_thread_count_lock = threading.Lock()


@cache
def _get_pool(worker_count: int) -> ThreadPoolExecutor:
    """Return a pool whose workers each use one torch thread. Nested OpenMP teams would oversubscribe the cores."""
    pool = ThreadPoolExecutor(worker_count)
    barrier = threading.Barrier(worker_count)

    def initialise_worker(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would overwrite its setting.
        barrier.wait()
        with _thread_count_lock:
            torch.set_num_threads(1)

    list(pool.map(initialise_worker, range(worker_count)))
    torch.set_num_threads(worker_count)  # The setting is also the default of threads that start later.
    return pool


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # A child process has none of the threads.


def map_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, in order and without gradients, with at most two pending items for each worker.

    A nested call runs on the calling thread. An exception in `function` is raised here, and cancels the pending items.
    """
    function = torch.no_grad()(function)
    worker_count = torch.get_num_threads()
    if worker_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(_get_pool(worker_count).submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def prefetch_items(items: Iterable[Item], depth: int = 1) -> Iterator[Item]:
    """Yield `items`, while one other thread produces up to `depth` of the following ones, in order."""
    iterator = iter(items)
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(list, islice(iterator, 1)) for _ in range(depth))
        while ready := pending.popleft().result():
            pending.append(pool.submit(list, islice(iterator, 1)))
            yield from ready
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def open_deterministic_pool(device: torch.device) -> Iterator[ParallelMap]:
    """Provide a `map` in which each call has one torch thread, so that sums round alike on any number of cores.

    For a `device` other than the CPU, the calls run on the calling thread.
    """
    worker_count = torch.get_num_threads()
    map_function = _get_pool(worker_count).map if worker_count > 1 and device.type == "cpu" else map
    torch.set_num_threads(1)
    try:
        yield lambda function, items: list(map_function(torch.no_grad()(function), items))
    finally:
        torch.set_num_threads(worker_count)
