"""Copies from the host to a device that do not make the host wait."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor, an array or nested numbers as a tensor on `device`.

    `Tensor.to` and `new_tensor` block until a GPU has finished all its queued work. This only queues the copy.
    """
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
