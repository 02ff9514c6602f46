"""Distribute a machine's GPUs among the jobs that run on it concurrently."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch
from filelock import FileLock, Timeout


@contextmanager
def allocate_device(requested_device: str, lock_directory: Path) -> Iterator[str]:
    """Yield a job's device. For "auto" or "cuda", the job locks the lowest free slot, and slots map to GPUs in turn.

    Job numbers are not used, because jobs end at different times and the remaining ones could all map to one GPU.
    """
    gpu_count = torch.cuda.device_count()
    if requested_device not in ("auto", "cuda") or gpu_count < 2:
        yield requested_device
        return
    for slot in count():
        try:
            lock = FileLock(lock_directory / f"{socket.gethostname()}-{slot}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with lock:
            yield f"cuda:{slot % gpu_count}"
        return
