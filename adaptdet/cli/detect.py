"""`adaptdet detect`: run a model on a video or a live source."""

import argparse
from dataclasses import replace
from pathlib import Path

from adaptdet.cli.arguments import EXCLUDE_HELP, FRAMES_HELP, reject_unused_overrides, split_path_overrides

SUMMARY = "detect the people in a video"
UNUSED_KEYS = (
    "cache",
    "compare",
    "compare_axis",
    "launcher",
    "max_frames",
    "method",
    "out",
    "scene",
    "score_rounds",
    "seed",
    "solver",
    "stated",
    "update",
    "weights",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `detect`."""
    parser.add_argument("video", metavar="VIDEO", help="as for adapt, or live: camera:0, or an RTSP or HTTP address")
    parser.add_argument(
        "--model", required=True, metavar="FILE_OR_NAME", help="a model, its run directory, or an external detector"
    )
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help=".txt or .csv (MOT), .json (COCO) or .xml (CVAT)"
    )
    parser.add_argument(
        "--format",
        choices=("mot", "coco", "cvat", "yolo"),
        help="default: inferred from the suffix of --out; yolo writes a directory",
    )
    parser.add_argument(
        "--video",
        dest="annotated_video",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE.mp4",
        help="also draw the boxes into a video (default: beside --out)",
    )
    parser.add_argument("--tracks", action="store_true", help="link the boxes into tracks, using the whole video")
    parser.add_argument("--frames", metavar="FIRST:LAST", help=FRAMES_HELP)
    parser.add_argument("--exclude", metavar="REGION", help=f"{EXCLUDE_HELP}; none drops the model's region")


def run_detect(options: argparse.Namespace) -> None:
    """Run `detect`."""
    reject_unused_overrides(options.overrides, UNUSED_KEYS, "detect")
    reject_unused_overrides(options.overrides, ("write_video",), "detect", " Use --video.")
    if not options.tracks:
        reject_unused_overrides(options.overrides, ("tracks",), "detect", " Add --tracks.")
    from adaptdet.config import compose_run
    from adaptdet.pipeline.detection import run_detection
    from adaptdet.pipeline.settings import Scene

    overrides, paths = split_path_overrides(options.overrides, options.exclude)
    run = compose_run(overrides, **paths, weights=options.model)
    run = replace(run, scene=Scene(options.video, options.frames))
    video_path = options.out.with_suffix(".mp4") if options.annotated_video is True else options.annotated_video
    box_count = run_detection(run, options.out, options.tracks, options.format, video_path)
    print(f"Wrote {box_count:,} boxes to {options.out}")
