"""An adapted network, run by ONNX Runtime: from a frame to boxes, with no PyTorch."""

import base64
import hashlib
import json
import math
import os
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from adaptdet_runtime.detection.region import Region
from adaptdet_runtime.detection.view import NO_SHIFT, View
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import apply_nms, compute_heights, compute_iou, compute_sizes
from adaptdet_runtime.video.images import as_array

MODEL_FILE = "model.onnx"
BUNDLED_MODEL_NAME = "net"
BUNDLED_MODEL_PATH = Path(__file__).with_name("net.onnx")
BUNDLED_INPUT_AREA = 512 * 384  # Input pixels of the bundled network, for any larger frame
METADATA_KEY = "adaptdet"
FORMAT_VERSION = 2
PADDING = 114  # The grey that fills the input up to a multiple of ALIGNMENT.
ALIGNMENT = 32
STRIDE = 8  # Input pixels per cell of the output
MAX_CANDIDATES = 4000
MAX_ENLARGEMENT = 4.0
SOFT_NMS_SIGMA = 0.28  # The overlap beyond `soft_iou` at which a score falls to 1/e
MIN_VOTER_FRACTION = 0.2  # Of a box's score. A weaker cell has no vote on it.
MAX_VOTE_IOU = 0.999  # So that a box always votes for itself.
CHECKSUM_BLANK = "0" * 64  # The placeholder for the file's checksum while that is computed


class FrameDetections(NamedTuple):
    """The people in one frame, best first."""

    boxes: np.ndarray  # (N, 4) float32: x1, y1, x2, y2 in the frame's pixels
    scores: np.ndarray  # (N,) float32 probabilities

    def select(self, rows: np.ndarray) -> "FrameDetections":
        """Return the rows that a mask or an index array selects."""
        return FrameDetections(self.boxes[rows], self.scores[rows])


NO_DETECTIONS = FrameDetections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32))


@dataclass(frozen=True)
class Decoding:
    """The scale of a network's input, and the post-processing of its output."""

    zoom: float = 1.0  # The network's pixels to one of the camera's
    frame_size: tuple[int, int] | None = None  # The camera's width and height. Other resolutions of it are rescaled.
    floor: float = 0.02  # The lowest score kept.
    threshold: float = 0.4
    max_iou: float = 0.8  # The NMS threshold
    vote_iou: float = 0.8  # A box is the mean of the cells' boxes that overlap it by more than this; 1 for none.
    soft_iou: float = 0.25  # Soft-NMS lowers the score of a box that overlaps a better one by more; 1 for none.
    min_size: float = 0.0  # Of a box's longer side, in the camera's pixels
    max_height: float | None = None

    def compute_scale(self, width: int, height: int) -> float:
        """Return the camera's pixels per pixel of a frame: 1, unless it is the camera's frame at another resolution."""
        if self.frame_size is None:
            return 1.0
        camera_width, camera_height = self.frame_size
        return camera_height / height if abs(width * camera_height / (height * camera_width) - 1) < 0.02 else 1.0

    def with_frame_size(self, width: int, height: int) -> "Decoding":
        """Return a decoding that treats frames of this size the same, and their downscaled copies equivalently."""
        scale = self.compute_scale(width, height)
        return replace(
            Decoding(**asdict(self)),
            zoom=min(self.zoom * scale, MAX_ENLARGEMENT),
            frame_size=(width, height),
            min_size=self.min_size / scale,
            max_height=self.max_height and self.max_height / scale,
        )

    def compute_input_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height to which a frame of this size is resized."""
        zoom = min(self.zoom * self.compute_scale(width, height), MAX_ENLARGEMENT)
        return max(round(width * zoom), 1), max(round(height * zoom), 1)

    def compute_min_score(self, threshold: float) -> float:
        """Return the lowest score of a cell that has any effect on the people who score at least `threshold`."""
        return max(self.floor, MIN_VOTER_FRACTION * threshold)

    def postprocess(
        self, candidates: FrameDetections, width: int, height: int, threshold: float = 0.0
    ) -> FrameDetections:
        """Clip, apply the size limits, suppress, vote and soften, for boxes in a frame of this size."""
        boxes = candidates.boxes.clip(0, np.array([width, height] * 2, np.float32))
        scale = self.compute_scale(width, height)
        is_valid = (boxes[:, 2:] > boxes[:, :2]).all(1) & (scale * compute_sizes(boxes) >= self.min_size)
        is_valid &= scale * compute_heights(boxes) <= (self.max_height or math.inf)
        boxes = boxes[is_valid]
        scores = candidates.scores[is_valid]
        kept = apply_nms(boxes, scores, self.max_iou)
        kept = kept[scores[kept] >= threshold]
        if not len(kept):
            return NO_DETECTIONS
        ious = compute_iou(boxes[kept, None], boxes)
        is_voter = (ious > min(self.vote_iou, MAX_VOTE_IOU)) & (scores >= MIN_VOTER_FRACTION * scores[kept, None])
        votes = is_voter * scores**2
        excess_ious = np.tril(ious[:, kept] - self.soft_iou, -1).max(1)
        detections = FrameDetections(
            votes @ boxes / votes.sum(1, keepdims=True), scores[kept] * np.exp(-((excess_ious / SOFT_NMS_SIGMA) ** 2))
        )
        count = np.count_nonzero(detections.scores >= max(self.floor, threshold))
        return detections.select(np.argsort(-detections.scores, kind="stable")[:count])


class BundledDecoding(Decoding):
    """For a network that knows no camera. A frame is reduced to `BUNDLED_INPUT_AREA`, and is never enlarged."""

    def compute_scale(self, width: int, height: int) -> float:
        return min(math.sqrt(BUNDLED_INPUT_AREA / (width * height)), 1.0) / self.zoom


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize as both training and detection do. Halving first averages the pixels that would be skipped."""
    while image.shape[1] >= 2 * width and len(image) >= 2 * height:
        rows, columns = (side // 2 for side in image.shape[:2])
        image = cv2.resize(image[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA)
    return image if image.shape[:2] == (height, width) else cv2.resize(image, (width, height))


def align_side(side: int) -> int:
    """Return a side's length after padding to a multiple of `ALIGNMENT`."""
    return side + -side % ALIGNMENT


class Session:
    """A network's graph in ONNX Runtime, on one thread. Several threads may call it at once."""

    def __init__(self, graph: bytes) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # For a program that imported it before ORT_DISABLE_TELEMETRY was set
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_mem_pattern = False  # A plan is kept for every input size, and regions come in many.
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def compute_candidates(self, image: np.ndarray, floor: float) -> FrameDetections:
        """Return every cell's box that scores at least `floor`, for an (H, W, 3) uint8 image at the network's scale."""
        return threshold_cells(self.compute_cells(image).reshape(5, -1), floor)

    def compute_cells(self, image: np.ndarray) -> np.ndarray:
        """Return the (5, rows, columns) output for such an image, as `threshold_cells` takes it."""
        return self.run(image).reshape(5, align_side(len(image)) // STRIDE, -1)

    def run(self, image: np.ndarray) -> np.ndarray:
        """Pad such an image to a multiple of `ALIGNMENT`, and return the graph's output."""
        bottom_padding, right_padding = (align_side(side) - side for side in image.shape[:2])
        padded = cv2.copyMakeBorder(
            image, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT, value=(PADDING,) * 3
        )
        return self._session.run(None, {"pixels": padded[None]})[0]


def threshold_cells(output: np.ndarray, floor: float) -> FrameDetections:
    """Return the cells from `floor` of a (5, N) output in YOLOv8's layout: centre x, y, width, height, probability."""
    rows = np.flatnonzero(output[4] >= floor)
    if len(rows) > MAX_CANDIDATES:
        rows = rows[np.argpartition(-output[4, rows], MAX_CANDIDATES)[:MAX_CANDIDATES]]
    cells = output[:, rows].T
    return FrameDetections(
        np.concatenate([cells[:, :2] - cells[:, 2:4] / 2, cells[:, :2] + cells[:, 2:4] / 2], 1), cells[:, 4]
    )


@dataclass(frozen=True, eq=False)
class Model:
    """The detector in a run directory's model.onnx.

    Example:
        >>> model = Model.load("lobby")  # doctest: +SKIP
        >>> boxes, scores = model.detect(rgb_frame)  # doctest: +SKIP
    """

    session: Session = field(repr=False)
    decoding: Decoding
    region: Region | None = None
    view: View | None = None  # None for a moving camera
    light: tuple[float, float] | None = None  # The minimum and maximum mean brightness that it learned from

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Open a run directory, its model.onnx, or "net", the bundled network that is adapted to no camera.

        Raises:
            InputError: if the file is missing, damaged, of a newer format, or exported for other tools.
        """
        file = resolve_model_file(path)
        if not file.is_file():
            raise InputError(f"There is no {file}. A default `adaptdet adapt` run saves {MODEL_FILE} in its directory.")
        graph = file.read_bytes()
        try:
            session = Session(graph)
            saved = json.loads(session.metadata[METADATA_KEY])
        except Exception:  # ONNX Runtime's errors have no narrower base class.
            raise InputError(f"{file} is damaged, or not the {MODEL_FILE} of an adaptdet run.") from None
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"{file} has model format {saved['format_version']}, which is newer. Upgrade adaptdet.")
        verify_checksum(graph, saved["sha256"], file)
        if saved["layout"] != "run":
            raise InputError(f"{file} was exported for other tools. Give the run directory, or its {MODEL_FILE}.")
        model = cls(session, *parse_metadata(saved))
        return (
            replace(model, decoding=BundledDecoding(**asdict(model.decoding))) if file == BUNDLED_MODEL_PATH else model
        )

    @property
    def threshold(self) -> float:
        return self.decoding.threshold

    def detect(self, image: Any, threshold: float | None = None) -> FrameDetections:
        """Return the people in an (H, W, 3) uint8 RGB image who score at least `threshold`, by default the model's."""
        image = as_array(image)
        threshold = self.threshold if threshold is None else threshold
        resized = resize_image(image, *self.decoding.compute_input_size(image.shape[1], len(image)))
        return self.decode_cells(self.session.compute_cells(resized), resized, image, threshold)

    def decode_cells(
        self, cells: np.ndarray, resized: np.ndarray, image: np.ndarray, threshold: float
    ) -> FrameDetections:
        """Return the people in `image`, from the network's output `cells` for its copy `resized`."""
        candidates = threshold_cells(cells.reshape(5, -1), self.decoding.compute_min_score(threshold))
        height, width = image.shape[:2]
        factors = np.array([width / resized.shape[1], height / len(resized)] * 2, np.float32)
        detections = self.decoding.postprocess(
            FrameDetections(candidates.boxes * factors, candidates.scores), width, height, threshold
        )
        if self.region and len(detections.scores):
            shift = self.view.estimate_shift(image) if self.view and self.region.tied else NO_SHIFT
            return (
                detections
                if shift is None
                else detections.select(~self.region.covers(detections.boxes, width, height, shift))
            )
        return detections


def resolve_model_file(path: str | os.PathLike) -> Path:
    """Return the ONNX file that a path names. "net" is the bundled one, unless a run directory has that name."""
    file = Path(path).expanduser()
    if str(path) == BUNDLED_MODEL_NAME and not (file / MODEL_FILE).exists():
        return BUNDLED_MODEL_PATH
    return file / MODEL_FILE if file.is_dir() else file


def serialise_metadata(
    decoding: Decoding, region: Region | None, view: View | None, light: tuple[float, float] | None
) -> dict[str, Any]:
    """Return all of a model but its graph, in JSON's types. `parse_metadata` is its inverse."""
    return {
        "format_version": FORMAT_VERSION,
        "sha256": CHECKSUM_BLANK,
        "decoding": asdict(decoding),
        "region": region and {"mask": _pack_array(region.mask), "tied": region.tied},
        "view": view and _pack_array(view.edges),
        "light": light,
    }


def parse_metadata(saved: dict[str, Any]) -> tuple[Decoding, Region | None, View | None, tuple[float, float] | None]:
    """Return the fields of a `Model`, after its session."""
    size = saved["decoding"]["frame_size"]
    region = saved["region"]
    return (
        Decoding(**saved["decoding"] | {"frame_size": size and tuple(size)}),
        region and Region(_unpack_array(region["mask"]).astype(bool), region["tied"]),
        saved["view"] and View(_unpack_array(saved["view"])),
        saved["light"] and tuple(saved["light"]),
    )


def embed_checksum(data: bytes) -> bytes:
    """Return a file's bytes with their SHA-256 in place of CHECKSUM_BLANK."""
    return data.replace(CHECKSUM_BLANK.encode(), hashlib.sha256(data).hexdigest().encode(), 1)


def verify_checksum(data: bytes, checksum: str, name: object) -> None:
    """Raise `InputError` for a file that has changed since `embed_checksum`."""
    if hashlib.sha256(data.replace(checksum.encode(), CHECKSUM_BLANK.encode(), 1)).hexdigest() != checksum:
        raise InputError(f"{name} is damaged: its checksum does not match its contents. Copy it again.")


def _pack_array(array: np.ndarray) -> dict[str, Any]:
    return {"shape": array.shape, "data": base64.b64encode(zlib.compress(array.astype(np.int8).tobytes())).decode()}


def _unpack_array(packed: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(packed["data"])), np.int8).reshape(packed["shape"])
