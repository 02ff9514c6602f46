"""DETR-R50 (Carion et al., 2020), the default teacher. It is downloaded once, at a pinned revision."""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from adaptdet.boxes import Detections, clip_boxes
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.downloads import fetch_hub_files, restrict_hub_access
from adaptdet.detectors.external.layouts import IMAGENET_MEAN, IMAGENET_STD, convert_to_corners
from adaptdet.detectors.teaching import ScoreCalibration, TeacherTraits, ZoomRule
from adaptdet.features.crops import resize_bytes
from adaptdet.kernels.dispatch import autocast_if_supported
from adaptdet.scene.priors import ScenePriors
from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.geometry import apply_nms, compute_heights

REPOSITORY = "facebook/detr-resnet-50"
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
PERSON_CLASS = 1
SHORT_SIDE = 800  # The input size that it was trained at...
MAX_PIXELS = 800 * 1333  # ...and the greatest input area.
MIN_INPUT_SIDE = 32
BYTES_PER_PIXEL = 600


@dataclass(frozen=True)
class DetrSettings(ScanSettings):
    """Scores are probabilities, which cluster near 1. `overlap` is an intersection over union."""

    floor: float = 0.05
    threshold: float = 0.9
    overlap: float = 0.7
    vote_overlap: float = 1.0
    zoom: float | None = None  # Input pixels per frame pixel. None resizes the shorter side to SHORT_SIDE.
    window: tuple[int, int, int, int] | None = None  # x1, y1, x2, y2 of the only part of the frame to process

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("zoom", self.zoom, 0.01, 8)
        if self.window and not (0 <= self.window[0] < self.window[2] and 0 <= self.window[1] < self.window[3]):
            raise InputError(f"window must be x1, y1, x2, y2 in the frame's pixels, but is {self.window}.")


@cache
def load_pretrained(device: torch.device) -> nn.Module:
    """Load the published model on `device`, with its batch normalisation folded into the convolutions.

    Raises:
        FetchError: if it is not in Hugging Face's cache and cannot be downloaded.
    """
    directory = fetch_hub_files(REPOSITORY, ("config.json", "model.safetensors"), REVISION)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with restrict_hub_access(offline=True):
        model = transformers.DetrForObjectDetection.from_pretrained(directory)
    for module in list(model.requires_grad_(False).modules()):
        layers: list[tuple[str, Any]] = list(module.named_children())
        for (_, conv), (name, norm) in pairwise(layers):
            if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight, conv.bias, norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
                )
                setattr(module, name, nn.Identity())
    return model.eval().to(device, memory_format=torch.channels_last)


class Detr(Detector[DetrSettings]):
    """A model file refers to the published weights, and does not contain them."""

    kind = "detr"
    probabilities = True
    score_calibration = ScoreCalibration((0.0, 0.05, 0.4, 0.88, 0.97, 1.0), (-1.1, -1.0, -0.7, -0.4, 0.3, 1.0))
    teacher_traits = TeacherTraits(
        "DETR-R50",
        second_opinion="dpm",
        zoom_rule=ZoomRule(
            person_size=104.0,
            probe_pixel_count=400_000,
            max_zoom=2.5,
            min_pixel_count=130_000,
            max_pixel_count=MAX_PIXELS,
            has_window=True,
        ),
        min_still_margin=-math.inf,
    )

    def __init__(self, settings: DetrSettings | None = None) -> None:
        super().__init__(settings or DetrSettings())
        self.register_buffer("device_marker", torch.zeros(1))  # `to` moves it, and `device` reads it.
        load_pretrained(torch.device("cpu"))  # So that a failed download raises now

    def candidates(self, image: Tensor, priors: ScenePriors | None) -> Detections:
        return self.compute_batch_candidates(image[None], priors)

    def compute_batch_candidates(self, images: Tensor, priors: ScenePriors | None) -> Detections:
        left, top, right, bottom = self.settings.window or (0, 0, None, None)
        images = images[:, top:bottom, left:right]
        height, width = images.shape[1:3]
        if not height or not width:
            return Detections.empty()
        zoom = self.settings.zoom or min(SHORT_SIDE / min(height, width), (MAX_PIXELS / (height * width)) ** 0.5)
        self.settings.check_enlargement(images[0], 5 * zoom)
        input_size = (max(round(side * zoom), MIN_INPUT_SIDE) for side in (height, width))
        pixels = resize_bytes(images.contiguous(), *input_size).float()
        planes = ((pixels - pixels.new_tensor(IMAGENET_MEAN)) / pixels.new_tensor(IMAGENET_STD)).permute(0, 3, 1, 2)
        model: Any = load_pretrained(images.device)
        with autocast_if_supported(images.device):
            hidden_states = model.model(planes).last_hidden_state.float()
        scores = model.class_labels_classifier(hidden_states).softmax(2)[..., PERSON_CLASS, None]
        outputs = torch.cat([model.bbox_predictor(hidden_states).sigmoid(), scores], 2).cpu()  # One transfer
        frames, rows = (outputs[..., 4] >= self.settings.floor).nonzero().unbind(1)
        boxes = torch.from_numpy(convert_to_corners(outputs[frames, rows].detach().numpy())).clamp(0, 1)
        boxes = boxes * torch.tensor([width, height] * 2) + torch.tensor([left, top] * 2)
        return Detections.of(boxes, outputs[frames, rows, 4], frames)

    def estimate_bytes_per_pixel(self) -> float:
        return BYTES_PER_PIXEL * (self.settings.zoom or 3) ** 2

    def estimate_frame_seconds(self, width: int, height: int) -> float:
        x1, y1, x2, y2 = self.settings.window or (0, 0, width, height)
        return 0.15 + 2.9e-6 * (x2 - x1) * (y2 - y1) * (self.settings.zoom or 1) ** 2

    def postprocess(self, candidates: Detections, image: Tensor, priors: ScenePriors | None) -> Detections:
        candidates = candidates[compute_heights(candidates.boxes) <= (self.settings.max_height or torch.inf)]
        detections = candidates[apply_nms(candidates.boxes.numpy(), candidates.scores.numpy(), self.settings.overlap)]
        return Detections.of(clip_boxes(detections.boxes, image.shape[1], len(image)), detections.scores)

    def weights(self) -> dict[str, Tensor]:
        return {}

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        window: Any = settings["window"] and tuple(settings["window"])
        return cls(replace(DetrSettings(**settings), window=window))
