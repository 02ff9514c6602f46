"""The student network, with the frames that it learns from held in memory at its own scale."""

import math
from dataclasses import dataclass, replace
from typing import Self, cast

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.copy_paste.contour_segmentation import extract_cutouts
from adaptdet.copy_paste.cutouts import LabelledPixels
from adaptdet.detectors.base import Detector, ScanSettings
from adaptdet.detectors.loader import load
from adaptdet.detectors.net.detector import Net, NetSettings
from adaptdet.detectors.net.network import SIZES, StudentNetwork
from adaptdet.detectors.postprocess import MIN_HEIGHT
from adaptdet.features.crops import to_bytes
from adaptdet.io.video import Video, open_video
from adaptdet.methods.distill.crops import SceneCrops
from adaptdet.methods.distill.frames import Images, learn_background, read_resized_frames
from adaptdet.methods.distill.replay_buffer import ReplayBuffer
from adaptdet.methods.distill.settings import DistillSettings
from adaptdet.methods.distill.teacher import convert_to_margins
from adaptdet.methods.distill.validation import Matches, Validation
from adaptdet.mining.static import SAMPLED_FRAMES, find_persistent_boxes
from adaptdet.progress import time_stage
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels
from adaptdet.scene.camera import Camera
from adaptdet.training.net.collage import IGNORE_WEIGHT
from adaptdet.training.net.fit import Schedule, fit_network
from adaptdet.training.net.photometric import PhotometricTransform
from adaptdet.training.net.render import render_batch
from adaptdet_runtime.detection.model import ALIGNMENT

MIN_PERSON_SIZE = 30.0  # The range of sizes that the network handles well, in its input pixels
MAX_PERSON_SIZE = 190.0
MAX_ZOOM = 1.4
MAX_INPUT_PIXELS = 1280 * 720
MIN_HEIGHT_RATIO = 0.3  # Of a small person's size, down to which boxes are reported
BATCH_SHAPES = ((7, 128), (7, 128), (3, 192))  # The crop count and crop side of a shard, in rotation
PHOTOMETRIC_STRENGTH = 0.6
LABELLING_NMS = {"overlap": 0.5, "vote_overlap": 0.7, "soft_overlap": 1.0}  # Tracking needs one box per person.
CALIBRATED_MIN_SCORE = 0.0005  # Soft-NMS leaves heavily occluded people with very low scores.
QUANTISATION_FRAME_COUNT = 32  # On which the ranges of the activations are measured
SAMPLE_CROP_COUNT = 16
MIN_DWELL_FRACTION = 0.25  # Of the frames. A person who stays this long may have entered the background.


@dataclass(frozen=True, eq=False)
class Student:
    """Every method takes and returns boxes in the camera's pixels."""

    net: Net
    images: Images  # At the network's scale
    crops: SceneCrops | None = None  # The sampler that it was last trained with

    @classmethod
    def create(
        cls, detector: Detector, video: Video, person_sizes: Tensor, settings: DistillSettings, seed: int
    ) -> Self:
        """Return an untrained student, at the scale that suits people of the (N,) `person_sizes` in pixels.

        It starts from the bundled weights, or from those of the starting `detector` if that is an adapted network.
        """
        channels = SIZES[settings.size]
        if not settings.pretrained:
            network = StudentNetwork.from_seed(seed, channels)
        elif isinstance(detector, Net) and detector.camera.size and detector.network.channels == channels:
            network = detector.network
        else:
            network = cast(Net, load("net" if settings.size == "small" else "net-large")).network
        min_height = settings.min_height
        if not min_height and detector.settings.min_height != ScanSettings.min_height:
            min_height = detector.settings.min_height
        person_sizes = person_sizes[person_sizes >= min(min_height or 0, float(person_sizes.max()))]
        zoom = compute_zoom(person_sizes, settings.person_size, video.width * video.height)
        zoom = align_zoom(zoom, video.width, video.height)
        min_height = min_height or max(round(MIN_HEIGHT_RATIO * float(person_sizes.quantile(0.1))), MIN_HEIGHT)
        max_height = detector.settings.max_height
        net = Net(network, NetSettings(min(min_height, max_height or math.inf), max_height, zoom=zoom))
        return cls(net.with_calibration().to(detector.device), read_resized_frames(video, zoom))

    @property
    def zoom(self) -> float:
        """The network's input pixels per camera pixel."""
        return self.net.make_decoding().zoom

    def detect_for_labelling(self) -> Detections:
        """Return the detections in all the frames, after hard NMS and with margins as scores."""
        return convert_to_margins(self.net, self._scan_frames(self.net.with_settings(**LABELLING_NMS), [*self.images]))

    def train(
        self,
        labels: PseudoLabels,
        held_out_frames: list[int],
        has_background: bool,
        settings: DistillSettings,
        seed: tuple[int, ...],
    ) -> Self:
        """Return a copy trained for `settings.steps` on the labelled frames that are not held out.

        With no positive in those frames, the student is returned unchanged.

        Args:
            has_background: whether to learn the background, for segmenting people and as a source of negatives.
        """
        with time_stage("train the student"):
            labels = labels.select_frames(self.images.keys() - set(held_out_frames))
            labels = replace(labels, boxes=labels.boxes * self.zoom)
            if not len(labels.positives):
                return self
            frame_numbers = torch.cat([labels.complete, labels.frames]).unique().tolist()
            images = {frame_number: self.images[frame_number] for frame_number in frame_numbers}
            background = learn_background(images, labels.positives, 1.0) if has_background else None
            cutouts = extract_cutouts(images, labels.positives, background) if settings.synthetic else []
            labelled_background = None if background is None else _label_background(background, labels)
            crops = SceneCrops(images, labels, cutouts, settings.synthetic, labelled_background)
            net = self.net.to_float()
            schedule = Schedule(
                settings.steps, settings.rate, shapes=BATCH_SHAPES, photometric_strength=PHOTOMETRIC_STRENGTH
            )
            fit_network(net.network, crops.sample_crop, schedule, seed)
            return replace(self, net=net, crops=crops)

    def average_weights(self, other: Net) -> Self:
        """Return a copy whose weights are the mean of its own and `other`'s (Wortsman et al., WiSE-FT, 2022)."""
        net = self.net.to_float()
        for parameter, other_parameter in zip(net.network.parameters(), other.network.parameters(), strict=True):
            parameter.detach().lerp_(other_parameter, 0.5)
        return replace(self, net=net)

    def finalise_network(self, replay_buffer: ReplayBuffer, max_fppi: float | None) -> Self:
        """Return a copy to save: in int8, and with its scores and threshold calibrated on the held-out frames.

        Args:
            max_fppi: the false positives per image to allow at the threshold. None maximises F1 instead.
        """
        labels = replay_buffer.labels.select_frames(replay_buffer.held_out_frames)

        def match_held_out_frames(net: Net) -> Matches:
            detections = self._scan_frames(net, replay_buffer.held_out_frames)
            return Matches.from_detections(detections, labels, net.settings.min_height)

        net = self.net.to_int8(list(self.images.values())[:: math.ceil(len(self.images) / QUANTISATION_FRAME_COUNT)])
        net = net.with_calibration(*match_held_out_frames(net).fit_platt_scaling())
        net = net.with_settings(floor=CALIBRATED_MIN_SCORE, threshold=0.5)
        if max_fppi is not None:
            net = net.with_settings(threshold=round(match_held_out_frames(net).find_fppi_threshold(max_fppi), 3))
        return replace(self, net=net)

    def validate_network(self, replay_buffer: ReplayBuffer) -> Validation:
        """Compare the network, at its threshold, with the pseudo-labels of the held-out frames."""
        return Validation.from_detections(
            self._scan_frames(self.net, replay_buffer.held_out_frames).above(self.net.threshold),
            replay_buffer.labels.select_frames(replay_buffer.held_out_frames),
            replay_buffer.teacher_positives,
            replay_buffer.key_frames,
            self.net.settings.min_height,
        )

    def render_sample_crops(self, seed: int) -> dict[str, Tensor]:
        """Return `Adaptation.sheets`: a few crops from the last training, with positives green and the rest yellow."""
        if self.crops is None:
            return {}
        generator = np.random.default_rng(seed)
        collages = [self.crops.sample_crop(BATCH_SHAPES[0][1], generator) for _ in range(SAMPLE_CROP_COUNT)]
        batch = render_batch(collages, [PhotometricTransform.sample(0, generator) for _ in collages])
        images = to_bytes(255 * batch.images.permute(0, 2, 3, 1))
        for image, rows in zip(images.numpy(), batch.labels.round(decimals=1).tolist(), strict=True):
            for x1, y1, x2, y2, weight in rows:
                colour = (60, 230, 90) if weight else (250, 210, 40)
                cv2.rectangle(image, (int(x1), int(y1)), (int(x2), int(y2)), colour)
        return {"Training crops": images}

    def _scan_frames(self, net: Net, frame_numbers: list[int]) -> Detections:
        """Run `net` on these of the frames, which are already at its scale."""
        if not frame_numbers:
            return Detections.empty()
        max_height = net.settings.max_height
        net = net.with_camera(Camera()).with_settings(
            zoom=1.0,
            min_height=max(net.settings.min_height * self.zoom, MIN_HEIGHT),
            max_height=max_height and max(max_height * self.zoom, MIN_HEIGHT),
        )
        video = open_video([self.images[frame_number] for frame_number in frame_numbers], fps=1)
        detections = net.scan(video, "Scanning with the student")
        frames = torch.tensor(frame_numbers)[detections.frames]
        return replace(detections, boxes=detections.boxes / self.zoom, frames=frames)


def compute_zoom(person_sizes: Tensor, target_size: float, pixel_count: int) -> float:
    """Return the scale that brings the median of (N,) `person_sizes` to `target_size`, or more for small people."""
    small_size, median_size, large_size = person_sizes.quantile(torch.tensor([0.1, 0.5, 0.97])).tolist()
    zoom = max(target_size / median_size, min(MIN_PERSON_SIZE / small_size, MAX_PERSON_SIZE / large_size))
    return round(min(zoom, MAX_ZOOM, math.sqrt(MAX_INPUT_PIXELS / pixel_count)), 3)


def align_zoom(zoom: float, width: int, height: int) -> float:
    """Raise `zoom` until the frame fills the blocks that the input is padded to, which adds no cost."""
    aligned_zoom = min(math.ceil(0.99 * zoom * side / ALIGNMENT) * ALIGNMENT / side for side in (width, height))
    return round(min(aligned_zoom, 1.15 * zoom), 4)


def _label_background(background: np.ndarray, labels: PseudoLabels) -> LabelledPixels:
    """Return the background as a negative image, with ignored boxes wherever a person may have stayed for long."""
    sampled_frames = labels.complete[:: max(len(labels.complete) // SAMPLED_FRAMES, 1)].tolist()
    labels = labels.select_frames(sampled_frames)
    is_doubtful = (labels.kinds == LabelKind.IGNORED) & (labels.sources != LabelSource.TRACK)
    labels = labels[(labels.kinds == LabelKind.POSITIVE) | is_doubtful]
    labels = labels[labels.loss_weights.argsort(descending=True, stable=True)]  # The user's boxes win ties in NMS.
    boxes = find_persistent_boxes(labels.to_detections(), len(sampled_frames), MIN_DWELL_FRACTION).boxes.numpy()
    return LabelledPixels(background, boxes, np.full(len(boxes), IGNORE_WEIGHT))
