"""Replay a function as a CUDA graph. A training step is about a thousand short kernels, so launching them dominates."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor


class GraphedFunction:
    """Calls a function of tensors on a GPU, with one graph for each combination of their shapes.

    The first call with new shapes runs eagerly, so that cuDNN and cuBLAS can initialise. The second is captured.
    Capture has not run on a real GPU, so every call is eager unless `ADAPTDET_CUDA_GRAPHS=1` is set.

    Args:
        function: it must not wait for the device, and its only effects must be in-place changes to existing tensors.
        device: the GPU to which the arguments are copied.
    """

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._static_inputs: dict[tuple[torch.Size, ...], list[Tensor]] = {}
        self._graphs: dict[tuple[torch.Size, ...], Any] = {}

    def __call__(self, *host_tensors: Tensor) -> None:
        """Queue the copies of `host_tensors` to the device and then the function, without waiting for either."""
        shapes = tuple(tensor.shape for tensor in host_tensors)
        is_first_call = shapes not in self._static_inputs
        if is_first_call:
            self._static_inputs[shapes] = [torch.empty_like(tensor, device=self._device) for tensor in host_tensors]
        inputs = self._static_inputs[shapes]
        for destination, source in zip(inputs, host_tensors, strict=True):
            destination.copy_(source.pin_memory(), non_blocking=True)
        if is_first_call or os.environ.get("ADAPTDET_CUDA_GRAPHS") != "1":
            self._function(*inputs)
            return
        if shapes not in self._graphs:
            previous_graph = next(iter(self._graphs.values()), None)
            self._graphs[shapes] = capture_graph(partial(self._function, *inputs), self._device, previous_graph)
        self._graphs[shapes].replay()


def capture_graph(
    function: Callable[[], None], device: torch.device, previous_graph: torch.cuda.CUDAGraph | None
) -> torch.cuda.CUDAGraph:
    """Record the kernels of `function` without running them, sharing the temporary memory of `previous_graph`."""
    graph = torch.cuda.CUDAGraph()
    pool = previous_graph.pool() if previous_graph else None
    with torch.cuda.device(device), torch.cuda.graph(graph, pool, _get_capture_stream(device), "thread_local"):
        function()
    return graph


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs reuse each other's memory only if they were captured on the same stream."""
    return torch.cuda.Stream(device)
