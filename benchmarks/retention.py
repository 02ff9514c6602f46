"""Whether adaptation keeps people that the clip never showed, and whether its result survives a camera shift."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

import adaptdet
from adaptdet import Detections
from adaptdet.boxes import compute_max_overlaps, compute_person_iou
from adaptdet.copy_paste.contour_segmentation import extract_cutouts
from adaptdet.copy_paste.cutouts import Cutout, LabelledPixels
from adaptdet.detectors.base import Detector
from adaptdet.io.datasets import locate
from adaptdet.io.video import Frame, Video
from adaptdet.scene.background import Background
from adaptdet.training.net.collage import Collage, Layer
from adaptdet.training.net.photometric import PhotometricTransform
from adaptdet.training.net.render import render_batch
from adaptdet_runtime.geometry import compute_heights, compute_side_lengths
from benchmarks.measure import Options, print_table
from benchmarks.splits import Split, read_splits, select_splits

INITIAL_DETECTORS = {"distill": "detr", "structural": "dpm", "boosted": "cascade"}  # By method
TRIAL_COUNT = 24
SHIFT_PIXELS = 20
MIN_ADULT_HEIGHT = 95  # So that a child is still above the 50 px that the papers' detectors need
STILL_POSES = ((np.array([70.0, 250]), 125), (np.array([330.0, 215]), 105))  # Foot positions and heights


def run(options: Options) -> None:
    """Print the tables of pasted people, still people and camera shifts."""
    columns = "split", "method", "who is pasted in", "found before", "of those, found after"
    print_table(f"Of {TRIAL_COUNT} people pasted into later footage", columns, _measure_pasted_people(options))
    columns = "method", "frames in which they are found before", "after", "listed as still figures"
    print_table("Two people who stand still throughout the corridor's footage", columns, _measure_still_people(options))
    title = f"Average precision before and after a camera shift of {SHIFT_PIXELS} px"
    print_table(title, ("split", "unshifted", "shifted"), _measure_camera_shift(options))


def extract_labelled_people(split: Split, count: int) -> list[Cutout]:
    """Return at most `count` cut-outs of large, upright, unoccluded people from the split's later footage."""
    labels = adaptdet.read_labels(locate(split.test_on))
    video = split.test_video.spread(40)
    people = Detections(labels.boxes.float(), torch.ones(len(labels)), labels.frames, labels.tracks)
    people = people.select_frames(video.numbers)
    people = people[compute_heights(people.boxes) >= compute_heights(people.boxes).median()]
    people = people[compute_side_lengths(people.boxes)[:, 0] < 0.5 * compute_heights(people.boxes)]
    images = {frame_number: image.numpy() for frame_number, image in video}
    return extract_cutouts(images, people, Background.learn(split.test_video).image.numpy())[:count]


def paste_person(image: np.ndarray, cutout: Cutout, foot: np.ndarray, size: float) -> tuple[np.ndarray, Tensor]:
    """Return a copy of the (H, W, 3) `image` with the cut-out at the (2,) `foot`, `size` pixels long, and its box."""
    collage = Collage(max(image.shape[:2]), [Layer(LabelledPixels(image), np.eye(2, 3))], (0, 0, *image.shape[1::-1]))
    collage.paste_cutout(cutout, foot, np.eye(2) * size / cutout.size)
    batch = render_batch([collage], [PhotometricTransform.sample(0, np.random.default_rng(0))])
    pixels = (255 * batch.images[0, :, : len(image), : image.shape[1]]).round().byte().permute(1, 2, 0)
    return pixels.contiguous().numpy(), batch.labels[0, 0, :4]


def _find_detected(detector: Detector, trials: list[tuple[np.ndarray, Tensor]]) -> Tensor:
    """Return (N,) bool: whether the detector finds the box of each of N pairs of an image and a box."""
    images, boxes = zip(*trials, strict=True)
    people = Detections.of(torch.stack(boxes), torch.ones(len(boxes)), torch.arange(len(boxes)))
    return compute_max_overlaps(people, detector.detect(images), compute_person_iou) >= 0.4


def _load_initial_detector(method: str, video: Video) -> Detector:
    """DETR runs at about the scale that a run gives it."""
    settings = {"zoom": min((3e5 / video.width / video.height) ** 0.5, 2)} if method == "distill" else {}
    return adaptdet.load(INITIAL_DETECTORS[method], **settings)


def _build_trials(split: Split, count: int) -> dict[str, list[tuple[np.ndarray, Tensor]]]:
    """For each kind of person, paste `count` into the split's background, where labelled adults stood."""
    people = extract_labelled_people(split, count)
    strangers = extract_labelled_people(read_splits()["entrance"], count)
    background = Background.learn(split.training_video).image.numpy()
    boxes = adaptdet.read_labels(locate(split.test_on)).boxes
    boxes = boxes[(compute_heights(boxes) >= MIN_ADULT_HEIGHT) & (boxes[:, 3] < split.test_video.height - 2)]
    boxes = boxes[np.linspace(0, len(boxes) - 1, count).astype(int)].numpy()

    def paste_people(cutouts: list[Cutout], scale: float, is_at_edge: bool = False) -> list[tuple[np.ndarray, Tensor]]:
        trials = []
        for cutout, (x1, y1, x2, y2) in zip(cutouts, boxes, strict=False):
            foot_x = 0.14 * (y2 - y1) if is_at_edge else (x1 + x2) / 2
            trials.append(paste_person(background, cutout, np.array([foot_x, y2]), scale * (y2 - y1)))
        return trials

    return {
        "a child, at 60% of the size": paste_people(people, 0.6),
        "an upper half, as if seated": paste_people([cutout.crop_top(0.55) for cutout in people], 0.55),
        "someone at the frame's side": paste_people(people, 1.0, is_at_edge=True),
        "people from another camera": paste_people(strangers, 1.0),
    }


def _measure_pasted_people(options: Options) -> Iterator[tuple]:
    for split in select_splits(options, ("corridor", "campus")):
        trials_by_case = _build_trials(split, 2 if options.quick else TRIAL_COUNT)
        for method in ["distill"] if options.quick else INITIAL_DETECTORS:
            overrides = [] if method == "distill" else [f"method={method}"]
            initial = _load_initial_detector(method, split.test_video)
            adapted = adaptdet.load(split.adapt(options, 0, *overrides))
            for case, trials in trials_by_case.items():
                is_detected = _find_detected(initial, trials)
                is_retained = is_detected & _find_detected(adapted, trials)
                yield split.name, method, case, int(is_detected.sum()), int(is_retained.sum())


def _measure_still_people(options: Options) -> Iterator[tuple]:
    split = read_splits()["corridor"]
    cutouts = extract_labelled_people(read_splits()["entrance"], len(STILL_POSES))

    def paste_still_people(frame: Frame) -> list[tuple[np.ndarray, Tensor]]:
        """Return one trial per person, all with the same image."""
        image = frame.image.numpy()
        boxes = []
        for cutout, (foot, size) in zip(cutouts, STILL_POSES, strict=True):
            image, box = paste_person(image, cutout, foot, size)
            boxes.append(box)
        return [(image, box) for box in boxes]

    video = split.training_video.spread(20) if options.quick else split.training_video
    video = video.with_transform(lambda frame: torch.from_numpy(paste_still_people(frame)[0][0]))
    trials = [trial for frame in split.test_video.spread(12) for trial in paste_still_people(frame)]
    for method in ["boosted"] if options.quick else INITIAL_DETECTORS:
        result = adaptdet.adapt(video, method=method)
        detectors = _load_initial_detector(method, video), result.detector
        counts = (f"{_find_detected(detector, trials).sum()} of {len(trials)}" for detector in detectors)
        yield method, *counts, len(result.still_figures)


def _measure_camera_shift(options: Options) -> Iterator[tuple]:
    def pad_frame(frame: Frame) -> Tensor:
        """Pad on the left and the top, so that nobody leaves the frame and the labels stay valid."""
        padded = cv2.copyMakeBorder(frame.image.numpy(), SHIFT_PIXELS, 0, SHIFT_PIXELS, 0, cv2.BORDER_REPLICATE)
        return torch.from_numpy(padded)

    for split in select_splits(options):
        model = adaptdet.load(split.adapt(options))
        model = model.with_camera(replace(model.camera, size=None, heights_scale=False))
        detections = model.scan(split.test_video.with_transform(pad_frame))
        shifted = split.score(replace(detections, boxes=detections.boxes - SHIFT_PIXELS), model.threshold, options.work)
        yield split.name, split.score_model(model, options.work)["average_precision"], shifted["average_precision"]
