import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adaptdet.parallel import map_parallel, prefetch_items


@pytest.fixture
def two_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_count)


def test_workers_run_concurrently_with_one_torch_thread(two_threads):
    barrier = threading.Barrier(2, timeout=20)

    def run_task(number):
        barrier.wait()
        return torch.get_num_threads(), list(map_parallel(abs, [number, -number]))

    assert list(map_parallel(run_task, range(10))) == [(1, [number, number]) for number in range(10)]
    with ThreadPoolExecutor(1) as other_pool:
        assert torch.get_num_threads() == other_pool.submit(torch.get_num_threads).result() == 2


@pytest.mark.parametrize("map_function", [map_parallel, lambda function, items: prefetch_items(map(function, items))])
def test_exception_propagates_and_cancels_pending_items(map_function, two_threads):
    started = []
    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(map_function(lambda number: started.append(number) or 6 // (3 - number), range(100)))
    assert results == [2, 3, 6] and len(started) < 10


def test_prefetch_keeps_order_and_reads_at_most_depth_items_ahead():
    produced = []
    is_ahead = threading.Event()

    def produce_items():
        for number in range(100):
            produced.append(number)
            if number == 5:
                is_ahead.set()
            yield number

    items = prefetch_items(produce_items(), depth=5)
    assert next(items) == 0 and is_ahead.wait(20)
    items.close()
    assert produced == list(range(6))
    assert list(prefetch_items(range(20), depth=5)) == list(range(20))
