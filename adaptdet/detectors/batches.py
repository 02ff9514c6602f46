"""Frames on their way to a GPU: decoded ahead, batched to fit its free memory, and uploaded on a side stream."""

from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

from adaptdet.io.video import Frame
from adaptdet.parallel import prefetch_items

MAX_FRAMES = 32  # A larger batch delays its first frame's result for longer.
MEMORY_FRACTION = 0.5
MAX_BYTES = 2**35  # Keeps every tensor under 2**31 elements, which some of torch's CUDA operations require.


def iterate_batches(
    frames: Iterable[Frame], device: torch.device, bytes_per_pixel: float, max_frames: int = MAX_FRAMES
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield the numbers and the (B, H, W, 3) images, on `device`, of consecutive frames of one size.

    Args:
        bytes_per_pixel: the device memory that processing takes, which limits a batch to half of what is free.
    """
    max_pixels = min(MEMORY_FRACTION * get_free_memory(device), MAX_BYTES) / bytes_per_pixel
    batches = _group_frames(frames, max_pixels, max_frames)
    return prefetch_items(([frame.number for frame in batch], _upload_frames(batch, device)) for batch in batches)


def get_free_memory(device: torch.device) -> int:
    """Return the free bytes, including those that torch has cached. It is 0 for a device that does not report them."""
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _group_frames(frames: Iterable[Frame], max_pixels: float, max_frames: int) -> Iterator[list[Frame]]:
    batch: list[Frame] = []
    for frame in frames:
        if batch and frame.image.shape != batch[0].image.shape:
            yield batch
            batch = []
        batch.append(frame)
        if len(batch) == max_frames or (len(batch) + 1) * frame.image.shape[0] * frame.image.shape[1] > max_pixels:
            yield batch
            batch = []
    if batch:
        yield batch


def _upload_frames(frames: list[Frame], device: torch.device) -> Tensor:
    images = [frame.image for frame in frames]
    if not (images[0].is_cpu and device.type == "cuda" and torch.cuda.is_available()):
        return torch.stack(images).to(device)
    pinned = torch.empty(len(images), *images[0].shape, dtype=images[0].dtype, pin_memory=True)
    torch.stack(images, out=pinned)
    with torch.cuda.stream(_get_upload_stream(device)):
        batch = pinned.to(device)  # It blocks only this thread, while the previous batch is being processed.
    batch.record_stream(torch.cuda.default_stream(device))
    return batch


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
