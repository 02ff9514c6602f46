"""Write images as an H.264 MP4 file."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from adaptdet_runtime.files import write_atomically
from adaptdet_runtime.video.writer import VideoWriter


def write_movie(path: Path, images: Iterable[Image.Image], fps: float) -> None:
    """Write PIL images of one size to `path`, at a constant `fps`."""
    with write_atomically(path) as temporary_path, VideoWriter(temporary_path, fps) as writer:
        for number, image in enumerate(images):
            writer.add(np.asarray(image.convert("RGB")), number / fps)
