"""Contact sheets, thumbnails, and images encoded as data URIs for a page."""

import base64
import io
import math
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.mining.static import iterate_frames_with_boxes
from adaptdet_runtime.files import write_atomically
from adaptdet_runtime.geometry import compute_centres, compute_intersections, compute_iou, compute_sizes

MAX_SHEET_COLUMNS = 20
MAX_SHEET_ROWS = 3
SHEET_GAP = 2  # Pixels
SHEET_WIDTH = 1320  # Pixels. Wider images get fewer columns.
MAX_EMBEDDED_TILES = 24
MAX_CROP_SIDE = 224  # Pixels
CROP_CONTEXT = 1.7  # A crop's side, as a multiple of its box's longer side
MAX_FRAME_SIDE = 1280  # Pixels
MAX_DIVERSITY_CANDIDATES = 2000


class EmbeddedImage(NamedTuple):
    """One plot, or a row of small images, as data URIs."""

    title: str
    caption: str
    sources: list[str]

    @classmethod
    def from_sheet(cls, title: str, caption: str, images: Tensor) -> "EmbeddedImage":
        """Embed the first `MAX_EMBEDDED_TILES` of (N, H, W, 3) uint8 images."""
        tiles = images[:MAX_EMBEDDED_TILES].cpu().numpy()
        return cls(title, caption, [to_data_uri(Image.fromarray(tile), "jpeg") for tile in tiles])


def contact_sheet(pictures: Tensor, columns: int | None = None) -> Image.Image:
    """Arrange images in a grid of at most `MAX_SHEET_ROWS` rows, on white.

    Args:
        pictures: (N, H, W, 3) uint8 images, with N at least 1.
        columns: default: as many as fill `SHEET_WIDTH`.
    """
    columns = columns or min(MAX_SHEET_COLUMNS, math.ceil(SHEET_WIDTH / pictures.shape[2]) + 1)
    tiles = pictures[: MAX_SHEET_ROWS * columns].cpu().numpy()
    row_stride = tiles.shape[1] + SHEET_GAP
    column_stride = tiles.shape[2] + SHEET_GAP
    row_count = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * column_stride - SHEET_GAP, row_count * row_stride - SHEET_GAP), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(tile), (column * column_stride, row * row_stride))
    return sheet


def select_diverse_boxes(detections: Detections, max_count: int) -> Detections:
    """Greedily select at most `max_count` boxes that differ in track and position, in their original order."""
    candidate_count = min(len(detections), MAX_DIVERSITY_CANDIDATES)
    candidates = detections[torch.linspace(0, len(detections) - 1, candidate_count).long()]
    centres = compute_centres(candidates.boxes)
    similarities = torch.zeros(candidate_count)
    selected_rows: list[int] = []
    while len(selected_rows) < max_count and candidate_count and similarities.min() < 2:
        row = int((similarities - 1e-3 * candidates.scores).argmin())
        selected_rows.append(row)
        box = candidates.boxes[row]
        is_same_track = (candidates.tracks == candidates.tracks[row]) & (candidates.tracks >= 0)
        proximity = (-(centres - centres[row]).norm(dim=1) / compute_sizes(box)).exp()
        # A position that has been selected twice reaches the limit of 2.
        similarities += 0.6 * is_same_track + 0.2 * proximity + 1.0 * (compute_iou(candidates.boxes, box) > 0.5)
        similarities[row] = torch.inf
    return candidates[torch.tensor(sorted(selected_rows), dtype=torch.int64)]


def crop_thumbnails(
    video: Video, groups: Mapping[str, Detections], context: Detections | None = None
) -> dict[str, list[dict[str, Any]]]:
    """Crop a square thumbnail around every box, in one pass over `video`.

    Args:
        video: the source of the frames.
        groups: the boxes, by group name.
        context: other detections, which are outlined where they intersect a thumbnail.

    Returns:
        By group name, a card per box, with "frame" (counted from 1), "box", "score", "view" (the crop's left, top,
        width and height), "others" (the context boxes) and "image" (a data URI).
    """
    detections = Detections.cat(groups.values())
    context = context or Detections.empty()
    cards_by_row = {}
    for image, rows in iterate_frames_with_boxes(video, detections, "Cutting crops"):
        frame = Image.fromarray(image.cpu().numpy())
        number = int(detections.frames[rows[0]])
        context_boxes = context.boxes[context.frames == number]
        for row in rows.tolist():
            card = _crop_card(frame, detections.boxes[row], context_boxes)
            cards_by_row[row] = {"frame": number + 1, "score": float(detections.scores[row])} | card
    cards = (cards_by_row[row] for row in range(len(detections)))
    return {name: list(islice(cards, len(group))) for name, group in groups.items()}


def encode_frame(image: Tensor) -> str:
    """Encode an (H, W, 3) uint8 frame as a JPEG data URI, with no side above `MAX_FRAME_SIDE`."""
    thumbnail = Image.fromarray(image.cpu().numpy())
    thumbnail.thumbnail((MAX_FRAME_SIDE, MAX_FRAME_SIDE), Image.Resampling.BILINEAR)
    return to_data_uri(thumbnail, "jpeg")


def encode_image(image: Image.Image, image_format: str) -> bytes:
    """Encode `image` as a "png" or "jpeg" file."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=78, compress_level=3)
    return buffer.getvalue()


def to_data_uri(image: Image.Image, image_format: str) -> str:
    """Encode `image` as a "png" or "jpeg" data URI."""
    return f"data:image/{image_format};base64,{base64.b64encode(encode_image(image, image_format)).decode()}"


def write_png(path: Path, image: Image.Image) -> None:
    """Write `image` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_image(image, "png"))


def _crop_card(frame: Image.Image, box: Tensor, context_boxes: Tensor) -> dict[str, Any]:
    side = max(round(CROP_CONTEXT * float(compute_sizes(box))), 8)
    left, top = (compute_centres(box) - side / 2).round().long().tolist()
    bounds = (left, top, left + side, top + side)
    crop = frame.crop(bounds)
    crop.thumbnail((MAX_CROP_SIDE, MAX_CROP_SIDE))
    is_visible = compute_intersections(context_boxes, box.new_tensor(bounds)) > 0
    return {
        "box": [round(coordinate, 1) for coordinate in box.tolist()],
        "view": [left, top, side, side],
        "others": context_boxes[is_visible & (compute_iou(context_boxes, box) < 0.99)].round().tolist(),
        "image": to_data_uri(crop, "jpeg"),
    }
