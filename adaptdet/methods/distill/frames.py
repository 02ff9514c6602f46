"""Frames held in memory at a reduced scale, and their background."""

from dataclasses import replace

import numpy as np
import torch

from adaptdet.boxes import Detections
from adaptdet.io.video import Frame, Video, open_video
from adaptdet.parallel import map_parallel
from adaptdet.progress import track_progress
from adaptdet.scene.background import Background
from adaptdet_runtime.detection.model import resize_image

Images = dict[int, np.ndarray]  # (H, W, 3) uint8 RGB images by frame number, in ascending order


def read_resized_frames(video: Video, zoom: float, description: str = "Reading frames") -> Images:
    """Return every frame of `video` resized by `zoom`. `description` labels the progress bar."""
    width = max(round(video.width * zoom), 1)
    height = max(round(video.height * zoom), 1)
    # One allocation: small arrays kept among freed whole frames fragment the heap, to four times their size.
    images = dict(zip(video.numbers, np.empty((len(video), height, width, 3), np.uint8), strict=True))

    def resize_frame(frame: Frame) -> tuple[int, np.ndarray]:
        images[frame.number][:] = resize_image(frame.image.cpu().numpy(), width, height)
        return frame.number, images[frame.number]

    return dict(track_progress(map_parallel(resize_frame, video), description, len(video)))


def learn_background(images: Images, people: Detections, zoom: float) -> np.ndarray:
    """Return the (H, W, 3) median of `images`, excluding the boxes of `people` multiplied by `zoom`."""
    people = people.select_frames(images)
    frame_indices = torch.searchsorted(torch.tensor(list(images)), people.frames)
    people = replace(people, boxes=people.boxes * zoom, frames=frame_indices)
    return Background.learn(open_video(list(images.values()), fps=1), people).image.numpy()
