"""`adaptdet detect`: run a model on a video, and write its detections or tracks."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from adaptdet.boxes import Detections, compute_max_overlaps
from adaptdet.detectors.base import Detector
from adaptdet.io.labels import write_coco, write_cvat, write_detections, write_yolo
from adaptdet.io.labels.export import check_new_directory
from adaptdet.io.track_summary import write_track_summary
from adaptdet.io.video import Video
from adaptdet.methods.base import get_applicable_region
from adaptdet.mining.chunked_tracks import make_tracks
from adaptdet.mining.redaction import mask_region
from adaptdet.mining.static import iterate_frames_with_boxes
from adaptdet.mining.tracks import TrackSettings
from adaptdet.pipeline.cache import CachedScan
from adaptdet.pipeline.inputs import RunInputs
from adaptdet.pipeline.run_directory import WORK_DIRECTORY, lock_directory
from adaptdet.pipeline.settings import Run
from adaptdet.pipeline.video_output import write_annotated_video
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import check_replaceable, is_own_output, mark_own_output
from adaptdet_runtime.video.sources import is_live

FORMAT_BY_SUFFIX = {".txt": "mot", ".csv": "mot", ".json": "coco", ".xml": "cvat"}
MIN_TRACKED_FRACTION = 0.5  # Of the confident boxes. A lower fraction suggests a wrong frame rate.
MAX_LISTED_CUTS = 5

logger = logging.getLogger(__name__)


def run_detection(
    run: Run, output_path: Path, with_tracks: bool, output_format: str | None = None, video_path: Path | None = None
) -> int:
    """Detect the people in the run's video or live source.

    Args:
        run: the model, the source and the settings.
        output_path: the detection file, or a new directory for the YOLO format.
        with_tracks: whether to link the boxes into tracks, and write a .people.csv file beside `output_path`.
        output_format: "mot", "coco", "cvat" or "yolo". Default: inferred from the suffix of `output_path`.
        video_path: an .mp4 file into which to draw the boxes.

    Returns:
        The number of boxes written.

    Raises:
        InputError: for invalid input, or if an output would overwrite a user's file.
    """
    output_format = output_format or FORMAT_BY_SUFFIX.get(output_path.suffix.lower(), "mot")
    _check_output_names(run, output_path, output_format, video_path)
    if isinstance(run.scene.video, str) and is_live(run.scene.video):
        if with_tracks or video_path or output_format != "mot":
            raise InputError(
                "--tracks, --video and --format use the whole video. For a live source, use `adaptdet watch`."
            )
        from adaptdet.pipeline.live_detection import run_live_detection  # It imports PyAV, which is slow.

        return run_live_detection(run, run.scene.video, output_path)

    summary_path = output_path.with_suffix(".people.csv")
    if with_tracks:
        check_replaceable(summary_path)
    if output_format == "yolo":
        check_new_directory(output_path)
    else:
        check_replaceable(output_path)
    if video_path:
        check_replaceable(video_path)
    detector = run.load_detector()
    video = RunInputs.open(run.scene, run.fps, run.reader).test
    detector = run.apply_region(detector, video.width, video.height)
    work_directory = output_path.absolute().with_name(f".{output_path.name}{WORK_DIRECTORY}")
    with _open_work_directory(work_directory):  # An unwritable directory fails here, not after the scan.
        scan = CachedScan(work_directory, run.reader)
        if with_tracks:
            detections, video, colours = scan.scan_for_tracking(detector, video)
            detections = compute_final_tracks(detections, video, detector, run.tracks, colours)
            for note in describe_cuts(video):
                logger.info(note)
        else:
            detections = scan(detector, video)
        min_score = run.get_min_output_score(detector)
        # Labelling tools treat every box in their formats as a label, so those default to the model's threshold.
        uses_threshold = run.threshold is None and output_format != "mot"
        written_detections = detections.above(detector.threshold if uses_threshold else min_score)
        _write_output(written_detections, video, output_format, work_directory, output_path)
        if with_tracks:
            write_track_summary(work_directory / summary_path.name, detections, video.times, detector.threshold)
            _publish_file(work_directory / summary_path.name, summary_path)
        elif is_own_output(summary_path):
            summary_path.unlink()  # It describes the tracks that were just replaced.
        if video_path:
            masked_video = mask_region(video, get_applicable_region(detector, video))
            write_annotated_video(video_path, masked_video, detections.above(max(detector.threshold, min_score)))
    return len(written_detections)


def compute_final_tracks(
    detections: Detections, video: Video, detector: Detector, settings: TrackSettings, colours: Tensor | None = None
) -> Detections:
    """Link the `detections` of `detector` into tracks, and warn if the frame rate seems wrong.

    A person who passes through the excluded region keeps their track, but has no boxes there. `colours` are the
    (N, D) descriptors of the detections, which are otherwise computed from `video`.
    """
    tracks = make_tracks(detections, video, detector.settings.floor, settings, colours)
    sample = detections.above(detector.threshold).select_frames(video.spread(200).numbers)
    if len(sample) >= 10:
        tracked_fraction = float((compute_max_overlaps(sample, tracks.above(detector.threshold)) > 0.3).float().mean())
        if tracked_fraction < MIN_TRACKED_FRACTION:
            logger.warning(
                "Only %.0f%% of the people's boxes join into tracks at %g frames a second. If %s is a "
                "time-lapse, give its true rate as fps=N.",
                100 * tracked_fraction,
                video.fps,
                video.name,
            )
    if detector.region is None:
        return tracks
    # Only interpolated or smoothed boxes can have entered the region.
    moved_rows = (compute_max_overlaps(tracks, detections) < 0.999).nonzero()[:, 0]
    is_excluded = torch.zeros(len(tracks), dtype=torch.bool)
    for image, indices in iterate_frames_with_boxes(video, tracks[moved_rows], "Applying the region"):
        rows = moved_rows[indices]
        is_excluded[rows] = detector.camera.find_excluded(tracks.boxes[rows], image)
    return tracks[~is_excluded]


def describe_cuts(video: Video) -> list[str]:
    """Return a note for the user if `video` has scene cuts, and otherwise no note."""
    cuts = video.scene_cuts
    if not cuts:
        return []
    frame_list = ", ".join(str(cut + 1) for cut in cuts[:MAX_LISTED_CUTS])
    if len(cuts) > MAX_LISTED_CUTS:
        frame_list += f" and {len(cuts) - MAX_LISTED_CUTS} more"
    noun = "frames" if len(cuts) > 1 else "frame"
    return [f"The scene is cut, or the camera moved, at {noun} {frame_list}. No track crosses a cut."]


def _check_output_names(run: Run, output_path: Path, output_format: str, video_path: Path | None) -> None:
    has_valid_suffix = FORMAT_BY_SUFFIX.get(output_path.suffix.lower()) == output_format
    if output_format != "yolo" and (not has_valid_suffix or output_path.is_dir()):
        raise InputError(
            "--out must name a .txt or .csv (MOT), .json (COCO) or .xml (CVAT) file that matches --format, "
            f"not {output_path}."
        )
    if run.weights and output_path.resolve() == Path(run.weights).expanduser().resolve():
        raise InputError(f"--out would overwrite the model {output_path}. Choose another file.")
    if video_path and video_path.suffix.lower() != ".mp4":
        raise InputError(f"--video must name an .mp4 file, not {video_path}.")
    if video_path and video_path.resolve() == Path(str(run.scene.video)).expanduser().resolve():
        raise InputError(f"--video would overwrite the input {video_path}. Choose another file.")


def _write_output(
    detections: Detections, video: Video, output_format: str, work_directory: Path, output_path: Path
) -> None:
    """Write a file in `work_directory` first, so that a killed process leaves nothing beside the user's files."""
    if output_format == "yolo":
        write_yolo(output_path, detections, video)
        return
    temporary_path = work_directory / output_path.name
    if output_format == "mot":
        write_detections(temporary_path, detections)
    elif output_format == "coco":
        write_coco(temporary_path, detections, video)
    else:
        write_cvat(temporary_path, detections, video)
    _publish_file(temporary_path, output_path)


def _publish_file(temporary_path: Path, output_path: Path) -> None:
    check_replaceable(output_path)
    mark_own_output(temporary_path, output_path.name)
    temporary_path.replace(output_path)


@contextmanager
def _open_work_directory(work_directory: Path) -> Iterator[None]:
    """Lock the directory, and remove it afterwards unless a failure leaves a checkpoint to resume from."""
    has_finished = False
    with lock_directory(work_directory):
        try:
            yield
            has_finished = True
        finally:
            if has_finished or not any(work_directory.glob("*/[0-9]*")):
                shutil.rmtree(work_directory, ignore_errors=True)
