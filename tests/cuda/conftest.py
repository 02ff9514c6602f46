from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from cuda_simulation import SimulatedGPU


@pytest.fixture
def simulation(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("simulated and real tensors would meet in cached plans")
    submit = ThreadPoolExecutor.submit

    def run_simulated(function, *arguments):
        with mode:  # A mode holds only on the thread that enters it.
            return function(*arguments)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda pool, *job: submit(pool, run_simulated, *job))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _=None: (2**34, 2**35))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _=None: 0)
    monkeypatch.setattr(
        "adaptdet.training.net.cuda_graph.capture_graph", lambda function, *_: SimpleNamespace(replay=function)
    )
    with SimulatedGPU() as mode:
        yield mode


@pytest.fixture
def gpu(request):
    """A real GPU if there is one, and otherwise a simulated one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("simulation")
    return torch.device("cuda", 0)
