"""Export of a run's mined people, and of synthetic frames of them, as data sets for other trainers."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from torch import Tensor

from adaptdet.boxes import Detections, clip_boxes, compute_max_overlaps, compute_person_iou
from adaptdet.copy_paste.crowds import compose_frame
from adaptdet.copy_paste.cutouts import CutoutBatch
from adaptdet.copy_paste.dictionary_segmentation import extract_cutout_batch
from adaptdet.copy_paste.layout import PlacementModel
from adaptdet.copy_paste.mask_dictionary import MaskDictionary
from adaptdet.copy_paste.selection import find_inside_frame, find_isolated, sample_rows_evenly
from adaptdet.detectors.loader import load
from adaptdet.features.crops import Window
from adaptdet.io.labels import read_detections
from adaptdet.io.labels.export import create_directory_atomically, write_sequence
from adaptdet.io.video import Video
from adaptdet.methods.base import load_inpainting_detector
from adaptdet.mining.links import Clock
from adaptdet.mining.redaction import inpaint_boxes, inpaint_excluded_region, make_box_mask
from adaptdet.mining.static import iterate_frames_with_boxes
from adaptdet.mining.survey import learn_priors
from adaptdet.pipeline.inputs import RunInputs
from adaptdet.pipeline.run_directory import read_identity
from adaptdet.pipeline.settings import Scene
from adaptdet.scene.background import Background
from adaptdet_runtime.errors import InputError

THRESHOLD_SLACK = 0.4  # In margins, or half of it in probabilities. A box this far below the threshold may be a person.
MIN_MINED_IOU = 0.4  # With a mined box, for a detection to be the same person
MAX_CUTOUTS = 400

logger = logging.getLogger(__name__)


def export_samples(run: Path, out: Path, synthetic: int, videos: list[str] | None = None) -> dict[str, int]:
    """Write the data sets `out/mined` and `out/synthetic`.

    Args:
        run: the directory of a finished run.
        out: the output directory, which is created atomically.
        synthetic: the number of synthetic frames.
        videos: the run's video files, if they have moved.

    Returns:
        The number of images in each data set that was written, by name.

    Raises:
        InputError: if `synthetic` is negative, `run` is unfinished or mined no person, or the video is not the run's.
    """
    if synthetic < 0:
        raise InputError(f"--synthetic must be 0 or more, but is {synthetic}.")
    video = _open_training_video(run, videos)
    mined = read_detections(run / "mined.txt")
    if not len(mined):
        raise InputError(f"Nobody was mined in {run}, so there are no samples.")
    detector = load(run / "model.safetensors")
    frames = video.select(mined.frames).with_disk_cache()
    with create_directory_atomically(out) as directory:
        if detector.region:
            frames = inpaint_excluded_region(frames, detector.region, mined, load_inpainting_detector(detector))
        priors = detector.priors or learn_priors(frames, mined).priors
        background = priors.background and priors.background.resize(video.width, video.height)
        slack = THRESHOLD_SLACK / 2 if detector.probabilities else THRESHOLD_SLACK
        detections = detector.scan(frames).above(detector.threshold - slack)
        unmined = detections[compute_max_overlaps(detections, mined, compute_person_iou) < MIN_MINED_IOU]
        fps = 1 / Clock.of(frames).frame_interval
        mined_frames = _iterate_mined_frames(frames, mined, unmined, background)
        image_counts = {"mined": write_sequence(directory / "mined", mined_frames, fps)}
        cutouts = _extract_isolated_people(frames, mined, background) if background and synthetic else None
        if background and cutouts:
            placement = PlacementModel(mined.boxes, priors.perspective, video.width, video.height)
            synthetic_frames = _iterate_synthetic_frames(cutouts, background, placement, synthetic)
            image_counts["synthetic"] = write_sequence(directory / "synthetic", synthetic_frames, fps)
        elif synthetic:
            cause = "no person could be segmented from the background" if background else "the camera moves"
            logger.warning("There are no synthetic frames, because %s.", cause)
    return image_counts


def _open_training_video(run: Path, videos: list[str] | None) -> Video:
    if not (run / "metrics.json").is_file():
        raise InputError(f"{run} is not the directory of a finished run.")
    config = yaml.safe_load((run / "config.yaml").read_bytes())
    scene = Scene(videos or config["scene"]["video"], config["scene"]["frames"])
    video = RunInputs.open(scene, config["fps"], config["reader"]).training
    if video.compute_fingerprint() != read_identity(run)["video"][0]:
        raise InputError(f"{video.name} is not the video that {run} was adapted on. Name that one with --video.")
    return video


def _iterate_mined_frames(
    video: Video, mined: Detections, unmined: Detections, background: Background | None
) -> Iterator[tuple[Tensor, Detections]]:
    """Yield each mined frame and its boxes, with `unmined` detections erased: they would train as negatives."""
    for image, rows in iterate_frames_with_boxes(video, mined, "Writing frames"):
        people = replace(mined[rows], boxes=clip_boxes(mined.boxes[rows], video.width, video.height))
        unmined_boxes = unmined.boxes[unmined.frames == people.frames[0]]
        fill = background.compensate_illumination(image) if background else inpaint_boxes(image, unmined_boxes)
        erase_mask = make_box_mask(unmined_boxes, image) & ~make_box_mask(people.boxes, image)
        yield fill.where(erase_mask[..., None], image), people


def _extract_isolated_people(video: Video, mined: Detections, background: Background) -> CutoutBatch:
    people = mined[find_inside_frame(mined.boxes, video.width, video.height) & find_isolated(mined, mined)]
    people = people[sample_rows_evenly(people, MAX_CUTOUTS)]
    return extract_cutout_batch(video, people, background, Window(), MaskDictionary.load())


def _iterate_synthetic_frames(
    cutouts: CutoutBatch, background: Background, placement: PlacementModel, count: int
) -> Iterator[tuple[Tensor, Detections]]:
    """Yield `count` frames and their boxes. Each box has a unique track number, since MOT labels need one."""
    generator = torch.Generator().manual_seed(0)
    next_track = 0
    for _ in range(count):
        crowd = compose_frame(cutouts, background, placement, generator)
        people = Detections.of(crowd.boxes, torch.ones(len(crowd.boxes)))
        yield crowd.image, replace(people, tracks=next_track + torch.arange(len(people)))
        next_track += len(people)
