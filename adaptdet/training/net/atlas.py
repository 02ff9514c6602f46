"""A texture atlas: frames and cut-outs in one buffer on the device, each uploaded when a crop first needs it."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import cv2
import numpy as np
import torch

from adaptdet.copy_paste.cutouts import LabelledPixels
from adaptdet.training.net.render import to_rgba
from adaptdet_runtime.errors import InputError

# Transparent texels around each image. A sample clamped to the first of them needs no bounds check.
LEADING_BORDER = 1
TRAILING_BORDER = 2


class AtlasUpdate(NamedTuple):
    """Texels that the device does not have yet."""

    offset: int
    texels: np.ndarray  # (N,) int32, each of which is four RGBA bytes


class TextureAtlas:
    """A cache of images on the device, which is emptied when it is full.

    `allocate_images` only uses the host, so it may run ahead on another thread. Its updates must reach `upload_texels`
    in the same order, each just before the batch that it was allocated for is rendered.

    Args:
        capacity: the number of texels, of 4 bytes each.
        device: where they are stored.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.texels = torch.empty(capacity, dtype=torch.int32, device=device)
        self._capacity = capacity
        self._used_count = 0
        self._offsets: WeakKeyDictionary[LabelledPixels, int] = WeakKeyDictionary()

    def allocate_images(self, images: Sequence[LabelledPixels]) -> tuple[list[int], AtlasUpdate]:
        """Return the offset of each image's first border texel, and the update that stores the missing images.

        Raises:
            InputError: if `images` alone exceed the capacity.
        """
        missing = {image: _to_texels(image) for image in images if image not in self._offsets}
        if self._used_count + sum(map(len, missing.values())) > self._capacity:
            if not self._used_count:
                raise InputError(
                    f"The images of one training batch exceed the {4 * self._capacity / 1e6:.0f} MB that are "
                    "available for them on the GPU. Free GPU memory, use smaller images, or set device=cpu."
                )
            self._offsets.clear()
            self._used_count = 0
            return self.allocate_images(images)
        update = AtlasUpdate(self._used_count, np.concatenate([np.zeros(0, np.int32), *missing.values()]))
        for image, texels in missing.items():
            self._offsets[image] = self._used_count
            self._used_count += len(texels)
        return [self._offsets[image] for image in images], update

    def upload_texels(self, update: AtlasUpdate) -> None:
        """Copy an update to the device without waiting for it."""
        destination = self.texels[update.offset : update.offset + len(update.texels)]
        destination.copy_(torch.from_numpy(update.texels).pin_memory(), non_blocking=True)


def _to_texels(image: LabelledPixels) -> np.ndarray:
    borders = (LEADING_BORDER, TRAILING_BORDER) * 2
    return cv2.copyMakeBorder(to_rgba(image.pixels), *borders, cv2.BORDER_CONSTANT).view(np.int32).ravel()
