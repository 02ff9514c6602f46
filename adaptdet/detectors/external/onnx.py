"""Third-party ONNX detectors. A file's own metadata takes priority, and the rest is inferred from a probe image."""

import ast
import copy
import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import set_aspect_ratio
from adaptdet.detectors.external.layouts import PIXEL_FORMATS, Decoded, Outputs, PixelFormat, Size, infer_layout
from adaptdet.detectors.external.sources import FileSource, find_person_classes
from adaptdet_runtime.detection.model import PADDING
from adaptdet_runtime.errors import InputError, get_first_line
from adaptdet_runtime.geometry import compute_iou

DEFAULT_SIDE = 640  # For a model that accepts any size and states none
COCO_PERSON_CLASSES = {1: [0], 80: [0], 91: [1]}  # By the number of classes
MIN_PROBE_SCORE = 0.15  # The mean over the probe image's people
DEFAULT_FORMAT_PREFERENCE = 1.5  # Another pixel format must score this many times as high as the layout's usual one.


def open_onnx_source(name: str) -> FileSource:
    """Open the ONNX file at the path `name`, on one thread, because frames are processed in parallel.

    Raises:
        InputError: if it is missing, cannot be run, or has no known layout.
    """
    import onnxruntime

    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"The external detector {path} does not exist.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise InputError(f"{path} is not an ONNX model that can be run: {get_first_line(error)}") from None
    tensor_names = [tensor.name for tensor in (*session.get_inputs(), *session.get_outputs())]
    is_end_to_end = tensor_names == ["image", "boxes", "scores"] and "uint8" in session.get_inputs()[0].type
    return EndToEndOnnxSource(name, session) if is_end_to_end else OnnxSource(name, session)


class EndToEndOnnxSource(FileSource):
    """What `adaptdet export` writes for a format 1 network: from a frame's bytes to boxes, with margins as scores."""

    scheme = "onnx"
    score_range = (-1.0, 1.0)
    max_iou = 1.0
    image_seconds = 0.02

    def __init__(self, name: str, session: Any) -> None:
        super().__init__(name)
        self.session = session

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        height, width, _ = self.session.get_inputs()[0].shape
        boxes, scores = self.session.run(None, {"image": cv2.resize(image.cpu().numpy(), (width, height))})
        scales = torch.tensor([image.shape[1] / width, len(image) / height] * 2)
        return torch.from_numpy(boxes) * scales, torch.from_numpy(scores)


class OnnxSource(FileSource):
    """A model of the YOLO or the DETR family, with one of the outputs in `layouts.py`."""

    scheme = "onnx"

    def __init__(self, name: str, session: Any) -> None:
        super().__init__(name)
        self.session = session
        self.metadata = session.get_modelmeta().custom_metadata_map
        self.image_seconds = 0.1 + self.path.stat().st_size / 10**8
        try:
            (self.image_input,) = (tensor for tensor in session.get_inputs() if len(tensor.shape) == 4)
            self.preprocessor_config = self._read_sidecar("preprocessor_config.json")
            self.pixel_format = self._read_pixel_format()
            class_names = self._read_class_names()
            width, height = self._compute_input_size(DEFAULT_SIDE, DEFAULT_SIDE)
            outputs = self._run_session(np.full((3, height, width), 0.5, np.float32))
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise InputError(f"{self.name} is not an ONNX model of one float image: {get_first_line(error)}") from None
        self.person_classes = find_person_classes(class_names, self.name) if class_names else None
        layout = infer_layout(outputs, (width, height), self.metadata, max(class_names) + 1 if class_names else None)
        if layout is None or self.metadata.get("task", "detect") not in ("detect", "segment", "pose"):
            shapes = ", ".join(str(output.shape) for output in outputs.values())
            raise InputError(
                f"{self.name} gives outputs of shape {shapes}, which is no YOLO or DETR layout of upright boxes."
            )
        self.layout = layout
        self.max_iou = layout.max_iou
        self.input_side = max(width, height)
        self.class_count = layout.decode(outputs, (width, height))[1].shape[1]

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        assert self.pixel_format and self.person_classes
        boxes, class_scores = self._predict_boxes(image.cpu().numpy(), self.pixel_format)
        columns = [index for index in self.person_classes if index < class_scores.shape[1]]
        scores = class_scores[:, columns].max(1, initial=0)
        return torch.from_numpy(boxes[scores > 0]).float(), torch.from_numpy(scores[scores > 0]).float()

    @lru_cache(maxsize=8)  # noqa: B019
    def with_options(self, pixels: str | None, person_class: int | None) -> Self:
        """Infer from the probe image whatever neither the file nor these settings state."""
        source = copy.copy(self)
        source.pixel_format = PIXEL_FORMATS[pixels] if pixels else self.pixel_format
        stated_classes = self.person_classes if person_class is None else [person_class]
        source.person_classes = stated_classes or COCO_PERSON_CLASSES.get(self.class_count)
        if not (source.pixel_format and source.person_classes):
            source.pixel_format, source.person_classes = source._infer_options()
        return source

    def _infer_options(self) -> tuple[PixelFormat, list[int]]:
        """Return the pixel format and the person classes that score highest on the probe image."""
        default_formats = [PIXEL_FORMATS[name] for name in dict.fromkeys([self.layout.pixel_format, *PIXEL_FORMATS])]
        formats = [self.pixel_format] if self.pixel_format else default_formats
        trials = [self._score_probe(pixel_format) for pixel_format in formats]
        class_count = max(*map(len, trials), max(self.person_classes or [0]) + 1)
        scores = np.stack([np.pad(trial, (0, class_count - len(trial))) for trial in trials])
        scores = scores[:, self.person_classes] if self.person_classes else scores
        preferences = np.array([DEFAULT_FORMAT_PREFERENCE, 1, 1])[: len(formats), None]
        format_index, class_index = np.unravel_index((scores * preferences).argmax(), scores.shape)
        if scores[format_index, class_index] < MIN_PROBE_SCORE and self._is_input_dependent():
            advice = "pixels to bgr, rgb or imagenet" if self.person_classes else "person_class (and detector.pixels)"
            raise InputError(
                f"{self.name} does not state its preprocessing, and detected nobody in a test image. "
                f"Set detector.{advice}."
            )
        return formats[format_index], self.person_classes or [int(class_index)]

    def _read_sidecar(self, file_name: str) -> dict[str, Any]:
        """Read a JSON file that Hugging Face's exporters leave in the model's directory or its parent."""
        paths = [directory / file_name for directory in self.path.parents[:2] if (directory / file_name).is_file()]
        return json.loads(paths[0].read_bytes()) if paths and self.image_input.name == "pixel_values" else {}

    def _read_class_names(self) -> dict[int, str]:
        """Ultralytics writes them into the file's metadata, and Hugging Face into config.json."""
        if "names" in self.metadata:
            names = ast.literal_eval(self.metadata["names"])
        else:
            names = self._read_sidecar("config.json").get("id2label") or {}
        return {int(index): name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))}

    def _read_pixel_format(self) -> PixelFormat | None:
        config = self.preprocessor_config
        if not config:
            return PIXEL_FORMATS["rgb"] if "names" in self.metadata else None
        scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        if not config.get("do_normalize", False):
            return PixelFormat((0, 1, 2), 0.0, scale)
        return PixelFormat((0, 1, 2), scale * np.array(config["image_mean"]), scale * np.array(config["image_std"]))

    def _compute_input_size(self, width: int, height: int) -> Size:
        """Return the model's input size for an image of this size."""
        if all(isinstance(side, int) for side in self.image_input.shape[2:]):
            return self.image_input.shape[3], self.image_input.shape[2]
        if "imgsz" in self.metadata:
            input_height, input_width = ast.literal_eval(self.metadata["imgsz"])
            return input_width, input_height
        size = self.preprocessor_config.get("size", {})
        size = size if isinstance(size, dict) else {"shortest_edge": size}
        if "shortest_edge" in size:
            max_zoom = (size.get("longest_edge") or 1333) / max(width, height)
            zoom = min(size["shortest_edge"] / min(width, height), max_zoom)
            return round(width * zoom), round(height * zoom)
        return size.get("width", DEFAULT_SIDE), size.get("height", DEFAULT_SIDE)

    def _run_session(self, planes: np.ndarray) -> Outputs:
        """Run the model on (3, H, W) normalised `planes`."""
        dtype = np.float16 if "float16" in self.image_input.type else np.float32
        inputs: dict[str, np.ndarray] = {self.image_input.name: planes[None].astype(dtype)}
        for tensor in self.session.get_inputs():
            if tensor.name == "pixel_mask":
                sides = zip(tensor.shape, (1, *planes.shape[1:]), strict=True)
                shape = [declared if isinstance(declared, int) else actual for declared, actual in sides]
                inputs[tensor.name] = np.ones(shape, np.int64 if "int" in tensor.type else np.float32)
            elif tensor.name == "orig_target_sizes":
                inputs[tensor.name] = np.array([planes.shape[:0:-1]], np.int64)
        outputs = zip(self.session.get_outputs(), self.session.run(None, inputs), strict=True)
        return {tensor.name: np.asarray(batch[0], np.float32) for tensor, batch in outputs}

    def _predict_boxes(self, image: np.ndarray, pixel_format: PixelFormat) -> Decoded:
        """Return (N, 4) boxes in the (H, W, 3) image's pixels, and (N, classes) scores."""
        image_size = np.array(image.shape[1::-1])
        input_size = self._compute_input_size(*image_size.tolist())
        zoom = input_size / image_size if self.layout.is_stretched else (input_size / image_size).min()
        resized_size = (image_size * zoom).round().clip(1).astype(int)
        width, height = resized_size.tolist()
        # Ultralytics pads on both sides, and the others only below and to the right.
        left, top = ((input_size - resized_size) // 2).tolist() if "names" in self.metadata else (0, 0)
        canvas = np.full((*input_size[::-1], 3), PADDING, np.uint8)
        interpolation = cv2.INTER_AREA if self.preprocessor_config and width < image_size[0] else cv2.INTER_LINEAR
        canvas[top : top + height, left : left + width] = cv2.resize(
            image, (width, height), interpolation=interpolation
        )
        pixels = (canvas[..., pixel_format.channel_order] - np.float32(pixel_format.mean)) / np.float32(
            pixel_format.std
        )
        boxes, scores = self.layout.decode(self._run_session(pixels.transpose(2, 0, 1)), input_size)
        if self.layout.is_single_label:
            scores = scores * (scores == scores.max(1, keepdims=True))
        return (boxes - (left, top) * 2) * np.tile(image_size / resized_size, 2), scores

    def _score_probe(self, pixel_format: PixelFormat) -> np.ndarray:
        """Return (classes,) the mean score on the probe image's people."""
        image, person_boxes = _render_probe()
        boxes, scores = self._predict_boxes(image, pixel_format)
        ious = compute_iou(set_aspect_ratio(person_boxes)[:, None], set_aspect_ratio(torch.from_numpy(boxes).float()))
        return np.mean([scores[is_match].max(0, initial=0) for is_match in (ious > 0.5).numpy()], 0)

    def _is_input_dependent(self) -> bool:
        image, _ = _render_probe()
        _, scores = self._predict_boxes(image, PIXEL_FORMATS["rgb"])
        _, inverted_scores = self._predict_boxes(255 - image, PIXEL_FORMATS["rgb"])
        return not np.array_equal(scores, inverted_scores)


@cache
def _render_probe() -> tuple[np.ndarray, Tensor]:
    """Return an image of the synthetic scene, and the (N, 4) boxes of its unoccluded people."""
    from adaptdet.demo import small_scene

    video, people, visibility = small_scene(fixture_count=0)
    people = people[visibility > 0.9]
    ((frame_number, image),) = video.select([int(people.frames.mode().values)])
    return cv2.resize(image.numpy(), None, fx=2, fy=2), 2 * people.boxes[people.frames == frame_number]
