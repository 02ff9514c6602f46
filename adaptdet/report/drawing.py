"""Draw detections on frames, with one panel per result."""

from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image, ImageColor, ImageDraw, ImageFont

from adaptdet.boxes import UNTRACKED, Detections
from adaptdet.io.images import as_image
from adaptdet.io.video import Video
from adaptdet.progress import track_progress
from adaptdet.report.figures import COLOURS
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.outputs.drawing import GOLDEN_ANGLE

MIN_PANEL_SIDE = 400  # Pixels, of a panel's longer side
MAX_PANEL_SIDE = 960
TITLE_HEIGHT = 26
PANEL_GAP = 4


def draw(image: Any, **results: Detections) -> Image.Image:
    """Draw one titled panel per result, side by side, as in `draw(image, before=..., after=...)`.

    Args:
        image: an (H, W, 3) uint8 RGB image.
        results: the detections in that image, by panel title.

    Raises:
        InputError: if there is no result.
    """
    if not results:
        raise InputError("Name the boxes to draw, as in draw(image, people=detections).")
    frame = Image.fromarray(as_image(image).cpu().numpy())
    scale = min(max(max(frame.size), MIN_PANEL_SIDE), MAX_PANEL_SIDE) / max(frame.size)
    frame = frame.resize([max(round(side * scale), 1) for side in frame.size], Image.Resampling.BILINEAR)
    panel_stride = frame.width + PANEL_GAP
    canvas = Image.new("RGB", (len(results) * panel_stride - PANEL_GAP, frame.height + TITLE_HEIGHT), "white")
    font = ImageFont.load_default(16)
    for index, (name, detections) in enumerate(results.items()):
        left = index * panel_stride
        colour = COLOURS[index % len(COLOURS)]
        canvas.paste(_draw_boxes(frame, detections, scale, colour), (left, TITLE_HEIGHT))
        title = f"{name}: {len(detections)} {'box' if len(detections) == 1 else 'boxes'}"
        ImageDraw.Draw(canvas).text((left + 4, TITLE_HEIGHT / 2), title, colour, font, "lm")
    return canvas


def draw_frames(video: Video, results: Mapping[str, Detections]) -> Iterator[Image.Image]:
    """Yield `draw` for each frame of `video`."""
    rows_by_frame = {name: dict(detections.group_by_frame()) for name, detections in results.items()}
    for number, image in track_progress(video, "Drawing"):
        yield draw(image, **{name: results[name][rows.get(number, slice(0))] for name, rows in rows_by_frame.items()})


def _draw_boxes(frame: Image.Image, detections: Detections, scale: float, untracked_colour: str) -> Image.Image:
    frame = frame.copy()
    context = ImageDraw.Draw(frame)
    for (x1, y1, x2, y2), track in zip((scale * detections.boxes).tolist(), detections.tracks.tolist(), strict=True):
        colour = untracked_colour if track == UNTRACKED else f"hsl({track * GOLDEN_ANGLE % 360:.0f}, 85%, 40%)"
        context.rectangle((x1 - 3, y1 - 3, x2 + 3, y2 + 3), outline="white")
        context.rectangle((x1 - 2, y1 - 2, x2 + 2, y2 + 2), outline=ImageColor.getrgb(colour), width=2)
    return frame
