"""The output layouts of ONNX detectors.

Each decoder returns (N, 4) boxes in the input's pixels, and (N, classes) scores.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

STRIDES = (8, 16, 32)
MAX_QUERY_COUNT = 1000
MAX_CLASS_INDEX = 2000
DETR_COCO_LOGIT_COUNT = 92  # 91 classes, and one for "no object"
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)

Outputs = dict[str, np.ndarray]  # By name, without the batch axis
Size = tuple[int, int]  # The input's width and height
Decoded = tuple[np.ndarray, np.ndarray]


class PixelFormat(NamedTuple):
    """How RGB bytes become a model's input: (pixels[..., channel_order] - mean) / std."""

    channel_order: tuple[int, int, int]
    mean: Any  # One value, or one per channel
    std: Any


PIXEL_FORMATS = {
    "bgr": PixelFormat((2, 1, 0), 0.0, 1.0),
    "rgb": PixelFormat((0, 1, 2), 0.0, 255.0),
    "imagenet": PixelFormat((0, 1, 2), IMAGENET_MEAN, IMAGENET_STD),
}


class OutputLayout(NamedTuple):
    """The conventions of one family of exports."""

    decode: Callable[[Outputs, Size], Decoded]
    pixel_format: str = "rgb"  # The key in PIXEL_FORMATS that its library usually uses
    is_stretched: bool = False  # Otherwise the image keeps its aspect ratio, and is padded.
    max_iou: float = 1  # Its library's NMS threshold, or 1 if the model needs no NMS
    is_single_label: bool = False  # Whether its library keeps only the best class of each box


def infer_layout(
    outputs: Outputs, size: Size, metadata: dict[str, str], class_count: int | None
) -> OutputLayout | None:
    """Infer the layout from the names and shapes of a model's `outputs` for an input of `size`, or return None.

    Args:
        metadata: the file's custom metadata.
        class_count: as the file states it, if it does.
    """
    if outputs.keys() >= {"labels", "boxes", "scores"}:  # RT-DETR, D-FINE and DEIM, from their own repositories
        return OutputLayout(_decode_labelled_boxes, is_stretched=True)
    if outputs.keys() >= {"dets", "labels"} and outputs["labels"].ndim == 2:  # RF-DETR
        return OutputLayout(partial(_decode_queries, "dets", "labels", False), "imagenet", is_stretched=True)
    if outputs.keys() >= {"logits", "pred_boxes"}:  # Hugging Face and the original DETR
        uses_softmax = outputs["logits"].shape[1] == (class_count + 1 if class_count else DETR_COCO_LOGIT_COUNT)
        decode = partial(_decode_queries, "pred_boxes", "logits", uses_softmax)
        pixel_format = "imagenet" if uses_softmax else "rgb"
        return OutputLayout(decode, pixel_format, is_stretched=True, is_single_label=uses_softmax)

    output = _get_first_output(outputs)
    if output.ndim != 2:
        return None
    row_count, column_count = output.shape
    cell_count = len(_list_cells(size))
    if "rtdetr" in (metadata.get("head", "") + metadata.get("description", "")).lower().replace("-", ""):
        is_end_to_end = column_count == 6 and (class_count != 2 or not (output[:, 5] % 1).any())
        decoder = _decode_rtdetr_end_to_end if is_end_to_end else _decode_rtdetr
        return OutputLayout(decoder, is_stretched=True, is_single_label=True) if column_count >= 5 else None
    if column_count >= 6 and row_count == cell_count:
        return OutputLayout(_decode_yolox, "bgr", max_iou=0.45, is_single_label=True)
    if column_count >= 6 and row_count == 3 * cell_count:
        return OutputLayout(_decode_yolov5, max_iou=0.45, is_single_label=True)
    if row_count >= 5 and (column_count == cell_count or (class_count and 4 + class_count <= row_count < column_count)):
        return OutputLayout(partial(_decode_yolov8, class_count), max_iou=0.7, is_single_label=True)
    has_extra_columns = column_count > 6 and metadata.get("task") in ("segment", "pose")
    if row_count <= MAX_QUERY_COUNT and (column_count == 6 or has_extra_columns):
        is_normalised = bool(row_count and 0 < abs(output[:, :4]).max() <= 2)
        return OutputLayout(
            _decode_rtdetr_end_to_end if is_normalised else _decode_end_to_end, is_stretched=is_normalised
        )
    return None


def convert_to_corners(rows: np.ndarray) -> np.ndarray:
    """Convert (N, 4 or more) rows that start with centre x, centre y, width, height to (N, 4) x1, y1, x2, y2."""
    return np.concatenate([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)


def _get_first_output(outputs: Outputs) -> np.ndarray:
    return next(iter(outputs.values()))


def _expand_class_scores(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return (N, classes) scores that are 0 outside each row's own class."""
    return scores[:, None] * (labels[:, None] == np.arange(min(labels.max(initial=0), MAX_CLASS_INDEX) + 1))


def _list_cells(size: Size) -> np.ndarray:
    """Return (N, 3) the column, row and stride of each grid cell, in the order of the output."""
    grids = [np.indices((size[1] // stride, size[0] // stride))[::-1].reshape(2, -1).T for stride in STRIDES]
    return np.concatenate([np.insert(grid, 2, stride, 1) for grid, stride in zip(grids, STRIDES, strict=True)])


def _decode_labelled_boxes(outputs: Outputs, _: Size) -> Decoded:
    return outputs["boxes"], _expand_class_scores(outputs["labels"], outputs["scores"])


def _decode_queries(box_name: str, logit_name: str, uses_softmax: bool, outputs: Outputs, size: Size) -> Decoded:
    """With `uses_softmax`, the last logit means "no object"."""
    scores = softmax(outputs[logit_name], 1)[:, :-1] if uses_softmax else expit(outputs[logit_name])
    return convert_to_corners(outputs[box_name]) * (size * 2), scores


def _decode_yolox(outputs: Outputs, size: Size) -> Decoded:
    rows = _get_first_output(outputs)
    if np.median(rows[:, :2]) < STRIDES[0]:  # Otherwise it was exported with its boxes already in pixels.
        cells = _list_cells(size)
        centres = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
        rows = np.hstack([centres, np.exp(rows[:, 2:4].clip(max=20)) * cells[:, 2:], rows[:, 4:]])
    return _decode_yolov5({"output": rows}, size)


def _decode_yolov5(outputs: Outputs, _: Size) -> Decoded:
    rows = _get_first_output(outputs)
    return convert_to_corners(rows), rows[:, 4:5] * rows[:, 5:]


def _decode_yolov8(class_count: int | None, outputs: Outputs, _: Size) -> Decoded:
    rows = _get_first_output(outputs).T
    return convert_to_corners(rows), rows[:, 4:][:, :class_count]  # Mask coefficients or keypoints may follow.


def _decode_end_to_end(outputs: Outputs, _: Size) -> Decoded:
    rows = _get_first_output(outputs)
    return rows[:, :4], _expand_class_scores(rows[:, 5], rows[:, 4])


def _decode_rtdetr(outputs: Outputs, size: Size) -> Decoded:
    rows = _get_first_output(outputs)
    return convert_to_corners(rows) * (size * 2), rows[:, 4:]


def _decode_rtdetr_end_to_end(outputs: Outputs, size: Size) -> Decoded:
    rows = _get_first_output(outputs)
    return convert_to_corners(rows) * (size * 2), _expand_class_scores(rows[:, 5], rows[:, 4])
