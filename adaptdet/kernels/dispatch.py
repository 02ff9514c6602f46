"""The choice between an operation's torch definition and its kernel."""

import logging
import math
import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from adaptdet_runtime.errors import get_first_line

_ALIGNMENT = 64  # A cache line: vector loads that straddle two take twice as long.
_are_kernels_enabled = True
# A pool of unused blocks of 2**bits floats, from 128 kB to 512 MB.
_free_blocks: dict[int, deque[np.ndarray]] = {bits: deque(maxlen=16 if bits < 23 else 4) for bits in range(15, 28)}

logger = logging.getLogger(__name__)


def needs_gradient(*tensors: Tensor) -> bool:
    """Return whether autograd would record an operation on `tensors`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def can_use_cpu_kernel(*tensors: Tensor) -> bool:
    """Return whether the Numba kernels apply: to float32 CPU tensors that need no gradient."""
    is_supported = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
    return _are_kernels_enabled and is_supported and not needs_gradient(*tensors)


def can_use_triton(*tensors: Tensor) -> bool:
    """Return whether the Triton kernels apply: to CUDA tensors that are not float64 and need no gradient.

    They have not run on a GPU, so they also need the environment variable `ADAPTDET_TRITON=1`.
    """
    is_enabled = _are_kernels_enabled and os.environ.get("ADAPTDET_TRITON") == "1"
    is_supported = all(tensor.is_cuda and tensor.dtype != torch.float64 for tensor in tensors)
    return is_enabled and is_supported and not needs_gradient(*tensors) and is_triton_working()


@cache
def is_triton_working() -> bool:
    """Return whether Triton can run here. It needs a C compiler and a recent GPU, and has no wheel for Windows."""
    if not torch.cuda.is_available():
        return False
    try:
        from adaptdet.kernels.cuda import maps

        maps.run_smoke_test()
    except Exception as error:  # The import's, the compiler's and the driver's errors share no base class.
        logger.warning("Triton does not run here, so the DPM and the cascade are slower: %s", get_first_line(error))
        return False
    return True


def autocast_if_supported(device: torch.device) -> torch.autocast:
    """Autocast to bfloat16 if `device` has instructions for it. Elsewhere it is emulated, and slower."""
    if device.type == "cpu":
        is_native = bool(torch.cpu.get_capabilities().get("avx512_bf16", False))
    else:
        is_native = device.type == "cuda" and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
    return torch.autocast(device.type if is_native else "cpu", torch.bfloat16, enabled=is_native)


@contextmanager
def without_kernels() -> Iterator[None]:
    """Run the torch definitions instead of the kernels, on every thread."""
    global _are_kernels_enabled
    were_enabled = _are_kernels_enabled
    _are_kernels_enabled = False
    try:
        yield
    finally:
        _are_kernels_enabled = were_enabled


def allocate_aligned(*shape: int, spare: int = 0) -> np.ndarray:
    """Return an uninitialised float32 array on a cache line, followed by `spare` zeros that a vector may overrun.

    Large arrays return to a pool once nothing refers to them: page faults would cost a scan a sixth of its time.
    """
    size = math.prod(shape)
    block = _allocate_block(size + spare + _ALIGNMENT // 4)
    start = -block.ctypes.data % _ALIGNMENT // 4
    block[start + size : start + size + spare] = 0
    return block[start : start + size].reshape(shape)


def _allocate_block(size: int) -> np.ndarray:
    bits = size.bit_length()
    if bits not in _free_blocks:
        return np.empty(size, np.float32)
    try:
        memory = _free_blocks[bits].pop()
    except IndexError:
        memory = np.empty(2**bits, np.float32)
    block = np.frombuffer(memory.data, np.float32)  # Its views keep it alive, where a slice's would skip to `memory`.
    weakref.finalize(block, _free_blocks[bits].append, memory)
    return block
