"""The student network as a detector. On the CPU it runs in ONNX Runtime, through the code that `watch` uses."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import UNTRACKED, Detections
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.net.batch_processing import postprocess_batch, preprocess_images, select_candidates
from adaptdet.detectors.net.network import STAGE_INPUT_LAYERS, StudentNetwork, decode_maps
from adaptdet.detectors.teaching import TeacherTraits, ZoomRule
from adaptdet.io.video import Frame
from adaptdet.kernels.dispatch import can_use_cpu_kernel
from adaptdet.scene.priors import ScenePriors
from adaptdet_runtime.detection.model import Decoding, FrameDetections, Session, resize_image
from adaptdet_runtime.errors import InputError, check_range

if TYPE_CHECKING:
    import onnx

MIN_INPUT_HEIGHT = 30.0  # The size of `min_height` in the network's input, unless `zoom` is set
SIZE_TOLERANCE = 0.8  # Boxes down to this fraction of `min_height` are reported, since predicted sizes are noisy.
BYTES_PER_FRAME_PIXEL = 24  # On a GPU
BYTES_PER_INPUT_PIXEL = 120

_session_lock = threading.Lock()


@dataclass(frozen=True)
class NetSettings(ScanSettings):
    """Scores are probabilities, `overlap` is an intersection over union, and `min_height` is a box's longer side."""

    floor: float = 0.02
    threshold: float = 0.4
    overlap: float = 0.8
    vote_overlap: float = 0.8
    soft_overlap: float = 0.25  # Soft-NMS lowers the score of a box whose IoU with a better one is higher; 1 for none.
    zoom: float | None = None  # The network's pixels per camera pixel. Adaptation chooses it.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("floor", self.floor, 0.0001, 1)
        check_range("threshold", self.threshold, 0, 1)
        check_range("soft_overlap", self.soft_overlap, 0, 1)
        check_range("zoom", self.zoom, 0.01, 4)
        if self.overlap_of_smaller:
            raise InputError("overlap_of_smaller does not apply to a net, whose NMS uses intersection over union.")


class Net(Detector[NetSettings]):
    """A single-scale detector that runs a `StudentNetwork` once on each frame.

    Args:
        network: it is put in evaluation mode.
        settings: by default, those of the bundled network.
        scales: the result of `calibrate_activation_scales`. With it, a CPU runs the network in int8.
    """

    kind = "net"
    probabilities = True
    max_batch_frames = 128
    # It is small and often gives clutter a marginal score, so a motionless person needs a margin of 0.
    teacher_traits = TeacherTraits(
        "the starting network",
        second_opinion="dpm",
        zoom_rule=ZoomRule(person_size=64.0, probe_pixel_count=200_000, max_zoom=2, min_height=8),
        min_still_margin=0.0,
        confuses_overhead_clutter=True,
    )

    def __init__(
        self, network: StudentNetwork, settings: NetSettings | None = None, scales: list[float] | None = None
    ) -> None:
        super().__init__(settings or NetSettings())
        self.network = network.eval()
        self.scales = scales
        self._session_cache: tuple[object, Session] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session_cache": None}

    @property
    def device(self) -> torch.device:
        return self.network.device

    def make_decoding(self, height_factor: float = 1.0) -> Decoding:
        """Convert the settings to the runtime's form, with the height range multiplied by `height_factor`."""
        settings = self.settings
        min_height = height_factor * settings.min_height
        return Decoding(
            zoom=settings.zoom or MIN_INPUT_HEIGHT / min_height,
            frame_size=self.camera.size,
            floor=settings.floor,
            threshold=settings.threshold,
            max_iou=settings.overlap,
            vote_iou=settings.vote_overlap,
            soft_iou=settings.soft_overlap,
            min_size=SIZE_TOLERANCE * min_height,
            max_height=settings.max_height and height_factor * settings.max_height,
        )

    def make_frame_decoding(self, width: int, height: int) -> Decoding:
        """`make_decoding` for frames of this size. A height range that the user set counts in their pixels."""
        decoding = self.make_decoding()
        return decoding if self.camera.heights_scale else self.make_decoding(decoding.compute_scale(width, height))

    def with_calibration(self, slope: float = 1.0, offset: float = 0.0) -> Self:
        """Return a copy with weights of its own, whose logits are `slope` times the trained ones, plus `offset`."""
        calibrated = self.clone()
        calibrated.network.head.platt.copy_(torch.tensor([slope, offset]))
        return calibrated

    def to_int8(self, images: Iterable[np.ndarray]) -> Self:
        """Return a copy that a CPU runs in int8, calibrated on (H, W, 3) uint8 `images` at the network's scale."""
        from adaptdet.detectors.net.int8 import calibrate_activation_scales

        quantised = self.to_float()
        quantised.scales = calibrate_activation_scales(quantised.build_graph(), images).tolist()
        return quantised

    def to_float(self) -> Self:
        """Return an unquantised copy with weights of its own, which may be trained in place."""
        unquantised = self.clone()
        unquantised.scales = None
        return unquantised

    def to_teacher(self) -> Self:
        """Return a float copy without Platt scaling, whose scores `score_calibration` describes."""
        return self.to_float().with_calibration()

    def estimate_frame_seconds(self, width: int, height: int) -> float:
        return 1e-7 * math.prod(self.make_decoding().compute_input_size(width, height))

    def estimate_bytes_per_pixel(self) -> float:
        return BYTES_PER_FRAME_PIXEL + BYTES_PER_INPUT_PIXEL * self.make_decoding().zoom ** 2

    def build_graph(self) -> "onnx.ModelProto":
        """Build the graph that a CPU runs. It takes (B, H, W, 3) uint8 of any size, and has YOLOv8's output."""
        from adaptdet.detectors.net.graph import build_runtime_graph
        from adaptdet.detectors.net.int8 import quantise_graph

        graph = build_runtime_graph(self.network)
        return quantise_graph(graph, self.scales) if self.scales else graph

    def for_image(self, image: Tensor) -> Self:
        """Return the detector itself, since `Decoding` rescales the heights."""
        return self

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        if not (image.is_cpu and can_use_cpu_kernel()):
            return self.compute_batch_candidates(image[None], priors)
        decoding = self.make_frame_decoding(image.shape[1], len(image))
        return Detections.of(*map(torch.from_numpy, self._run_session(image, decoding, decoding.floor)))

    def postprocess(self, candidates: Detections, image: Tensor, priors: ScenePriors | None) -> Detections:
        height, width = image.shape[:2]
        arrays = FrameDetections(candidates.boxes.detach().numpy(), candidates.scores.detach().numpy())
        detections = self.make_frame_decoding(width, height).postprocess(arrays, width, height)
        return Detections.of(*map(torch.from_numpy, detections))

    def compute_batch_candidates(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        """The torch definition of `candidates`, for (B, H, W, 3) images on any device. The result is on the CPU."""
        boxes, scores = (column.cpu() for column in self._run_network(images))
        frames, rows = (scores >= self.settings.floor).nonzero().unbind(1)
        return Detections.of(boxes[frames, rows], scores[frames, rows], frames)

    def compute_batch_detections(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        height, width = images.shape[1:3]
        return postprocess_batch(*self._run_network(images), self.make_frame_decoding(width, height), width, height)

    def _detect_frame(self, frame: Frame, threshold: float) -> Detections:
        """A frame takes only milliseconds, so this stays in NumPy and skips cells that cannot affect the result."""
        if self.region or not (frame.image.is_cpu and self.network.head.weight.is_cpu and can_use_cpu_kernel()):
            return super()._detect_frame(frame, threshold)
        height, width = frame.image.shape[:2]
        decoding = self.make_frame_decoding(width, height)
        candidates = self._run_session(frame.image, decoding, decoding.compute_min_score(threshold))
        boxes, scores = decoding.postprocess(candidates, width, height, threshold)
        columns = (boxes, scores, np.full(len(scores), frame.number), np.full(len(scores), UNTRACKED))
        return Detections(*map(torch.from_numpy, columns), probabilities=True)  # type: ignore[misc, arg-type]

    def _compute_input_size(self, image: Tensor, decoding: Decoding) -> tuple[int, int]:
        width, height = decoding.compute_input_size(image.shape[1], image.shape[0])
        self.settings.check_enlargement(image, width / image.shape[1])
        return width, height

    def _get_session(self) -> Session:
        """Return a session for the current weights. Any in-place change increments a tensor's version."""
        key = (self.scales, _list_tensor_versions(self.network))
        with _session_lock:
            if self._session_cache is None or self._session_cache[0] != key:
                self._session_cache = (key, Session(self.build_graph().SerializeToString()))
            return self._session_cache[1]

    def _run_session(self, image: Tensor, decoding: Decoding, min_score: float) -> FrameDetections:
        width, height = self._compute_input_size(image, decoding)
        boxes, scores = self._get_session().compute_candidates(resize_image(image.numpy(), width, height), min_score)
        to_frame = np.array([image.shape[1] / width, image.shape[0] / height] * 2, np.float32)
        return FrameDetections(boxes * to_frame, scores)

    def _run_network(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `select_candidates` of (B, H, W, 3) images, with boxes in the images' pixels."""
        frame_height, frame_width = images.shape[1:3]
        width, height = self._compute_input_size(images[0], self.make_frame_decoding(frame_width, frame_height))
        with torch.autocast("cuda", torch.float16, enabled=images.is_cuda):
            maps = self.network(preprocess_images(images, width, height))
        boxes, logits = decode_maps(maps)
        boxes[..., ::2] *= frame_width / width
        boxes[..., 1::2] *= frame_height / height
        return select_candidates(boxes, logits.sigmoid(), self.settings.floor)

    def weights(self) -> dict[str, Tensor]:
        weights = {name: tensor for name, tensor in self.network.state_dict().items() if tensor.is_floating_point()}
        return weights | ({"scales": torch.tensor(self.scales)} if self.scales else {})

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        """Build the detector whose architecture the tensors' shapes imply.

        Raises:
            ValueError: if the tensors' names are not those of a `StudentNetwork`.
        """
        channels = tuple(len(weights[f"{name}.conv.weight"]) for name in STAGE_INPUT_LAYERS)
        scales = weights["scales"].tolist() if "scales" in weights else None
        net = cls(StudentNetwork.from_seed(0, channels), NetSettings(**settings), scales)
        if weights.keys() != net.weights().keys():
            raise ValueError("its tensors do not fit the network.")
        net.network.load_state_dict(weights, strict=False)
        return net


def _list_tensor_versions(network: StudentNetwork) -> list[tuple[int, int]]:
    """Return the version and address of every tensor. It runs for each frame, so it avoids `modules()`'s generators."""
    modules: list[Any] = [network]
    for module in modules:
        modules += module._modules.values()
    tensors = [tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values())]
    return [(tensor._version, tensor.data_ptr()) for tensor in tensors if tensor is not None]
