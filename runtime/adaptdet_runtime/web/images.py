"""Images for the page: downscaled frames, blurred people and the heat map."""

import base64

import cv2
import numpy as np

JPEG_QUALITY = 80
BLUR_MARGIN = 0.15  # Of a box's width and height, on each side
BLUR_CELLS = 5  # Along a box's longer side
HEAT_MAP_UPSCALE = 8


def limit_width(image: np.ndarray, max_width: int) -> np.ndarray:
    """A new (h, w, 3) image with w <= `max_width`."""
    height, width = image.shape[:2]
    if width <= max_width:
        return image.copy()
    return cv2.resize(image, (max_width, max(round(height * max_width / width), 1)), interpolation=cv2.INTER_AREA)


def blur_boxes(image: np.ndarray, boxes: np.ndarray) -> None:
    """Replace each of the (N, 4) boxes in place by a few interpolated colours, from which no detail can be restored."""
    margins = BLUR_MARGIN * (boxes[:, 2:] - boxes[:, :2])
    for x1, y1, x2, y2 in np.hstack([boxes[:, :2] - margins, boxes[:, 2:] + margins + 1]).clip(0).astype(int):
        region = image[y1:y2, x1:x2]
        if region.size:
            size = region.shape[1::-1]
            cell_counts = [max(round(BLUR_CELLS * side / max(size)), 1) for side in size]
            region[:] = cv2.resize(cv2.resize(region, cell_counts, interpolation=cv2.INTER_AREA), size)


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an (H, W, 3) RGB image."""
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))[1].tobytes()


def decode_jpeg(data: bytes) -> np.ndarray:
    """The inverse of `encode_jpeg`."""
    bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    assert bgr is not None
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


def encode_heat_map(person_seconds: np.ndarray) -> bytes:
    """A translucent PNG of a non-zero (h, w) grid. The square root keeps paths visible beside a waiting area."""
    smooth = cv2.GaussianBlur(person_seconds.astype(np.float32), (0, 0), 1.0)
    levels = cv2.resize(np.sqrt(smooth / smooth.max()), None, fx=HEAT_MAP_UPSCALE, fy=HEAT_MAP_UPSCALE)
    colours = cv2.applyColorMap((60 + 195 * levels).astype(np.uint8), cv2.COLORMAP_INFERNO)
    alpha = (400 * levels).clip(0, 200).astype(np.uint8)
    return cv2.imencode(".png", np.dstack([colours, alpha]))[1].tobytes()


def to_data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
