"""A disk cache of decoded frames, which keeps memory use constant over repeated passes."""

import shutil
import tempfile
import threading
import weakref

import torch
from torch import Tensor

from adaptdet_runtime.files import get_cache_directory


class FrameStore:
    """Decoded frames of one size in an anonymous temporary file. It is thread-safe."""

    def __init__(self, height: int, width: int) -> None:
        self._shape = (height, width, 3)
        self._lock = threading.Lock()
        self._offsets: dict[int, int] = {}
        get_cache_directory().mkdir(parents=True, exist_ok=True)  # The system's temporary directory is often in memory.
        self.free_bytes = shutil.disk_usage(get_cache_directory()).free
        self._file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115 (it lives as long as the store)
        weakref.finalize(self, self._file.close)
        self.size = 0  # In bytes

    def __contains__(self, number: int) -> bool:
        return number in self._offsets

    def put(self, number: int, image: Tensor) -> None:
        """Store an (H, W, 3) uint8 image under its frame number."""
        with self._lock:
            self._file.seek(self.size)
            self._file.write(image.cpu().numpy().data)
            self._offsets[number] = self.size
            self.size += image.numel()

    def get(self, number: int) -> Tensor:
        """Return the stored image of this frame number."""
        image = torch.empty(self._shape, dtype=torch.uint8)
        with self._lock:
            self._file.seek(self._offsets[number])
            self._file.readinto(image.numpy().data)
        return image
