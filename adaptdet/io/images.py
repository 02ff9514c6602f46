"""Images from files and from memory, as (H, W, 3) uint8 RGB tensors."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adaptdet_runtime.video import images


def read_image(path: Path | str) -> Tensor:
    """Read an image file and apply its EXIF orientation."""
    return torch.from_numpy(images.read_image(path))


def as_image(image: Any) -> Tensor:
    """Convert a grey, RGB or RGBA array, tensor or PIL image to a contiguous (H, W, 3) uint8 tensor.

    A tensor stays on its device.

    Raises:
        InputError: the shape or dtype is not that of one image.
    """
    if not isinstance(image, Tensor):
        array = images.as_array(image)
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    images.check_frame(tuple(image.shape), str(image.dtype))
    return image.reshape(*image.shape[:2], -1)[..., :3].expand(-1, -1, 3).contiguous()
