"""`adaptdet adapt`, `adaptdet demo` and `adaptdet cameras`: the subcommands that start new runs."""

import argparse
from dataclasses import replace
from pathlib import Path

from adaptdet.cli.arguments import (
    EXCLUDE_HELP,
    FRAMES_HELP,
    parse_duration,
    reject_unused_overrides,
    split_path_overrides,
)

SUMMARY = "adapt a detector to unlabelled video from one camera"
DEMO_SUMMARY = "adapt on a synthetic scene that needs no download"
CAMERAS_SUMMARY = "adapt a detector to each of many cameras"
WRITE_VIDEO_HELP = "also draw the detections, before and after, into before_after.mp4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `adapt`."""
    parser.add_argument("video", nargs="+", metavar="VIDEO", help="a video file, an image directory or a MOT sequence")
    parser.add_argument("--out", metavar="DIR", help="the run directory (default: a new one under outputs/)")
    parser.add_argument("--labels", metavar="FILE", help="labels for evaluation; adaptation never reads them")
    parser.add_argument("--frames", metavar="FIRST:LAST", help=FRAMES_HELP)
    parser.add_argument("--exclude", metavar="REGION", help=EXCLUDE_HELP)
    parser.add_argument("--video", dest="write_video", action="store_true", help=WRITE_VIDEO_HELP)
    parser.add_argument(
        "--record", type=parse_duration, metavar="TIME", help="first record a live VIDEO for this long, as in 10m"
    )


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `demo`, which is `adapt` without a video."""
    parser.add_argument("--out", metavar="DIR")
    parser.add_argument("--video", dest="write_video", action="store_true", help=WRITE_VIDEO_HELP)
    parser.set_defaults(video=None, labels=None, frames=None, exclude=None, record=None)


def add_cameras_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cameras`."""
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="each video or subdirectory in it is one camera"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="gets one run directory per camera")
    parser.add_argument("--video", dest="write_video", action="store_true", help=WRITE_VIDEO_HELP)


def run_adapt(options: argparse.Namespace) -> None:
    """Run `adapt` or `demo`."""
    from adaptdet.config import as_config, compose_run
    from adaptdet.pipeline.adaptation import run_adaptation
    from adaptdet.pipeline.recording import record_source
    from adaptdet.pipeline.summary import print_summary

    overrides, paths = split_path_overrides(options.overrides, options.exclude)
    run = compose_run(overrides, **paths)
    reject_unused_overrides(overrides, ("update", "launcher"), "adapt")
    output_directory = options.out or run.out
    scene = {name: getattr(options, name) for name in ("video", "labels", "frames") if getattr(options, name)}
    if options.record:
        recording = record_source(options.video, options.record, output_directory)
        output_directory = output_directory or str(recording.parent)
        scene["video"] = [str(recording)]
    write_video = options.write_video or run.write_video
    run = replace(run, scene=replace(run.scene, **scene), out=output_directory, write_video=write_video)
    print_summary(*run_adaptation(run, as_config(run)))


def run_cameras(options: argparse.Namespace) -> None:
    """Run `cameras`."""
    from adaptdet.config import compose_run, quote_override
    from adaptdet.launcher import launch_cameras

    overrides, paths = split_path_overrides(options.overrides)
    overrides += [f"{key}={quote_override(path)}" for key, path in paths.items()]
    if options.write_video:
        overrides.append("write_video=true")
    compose_run(overrides)  # An invalid setting fails once here, not once per camera.
    launch_cameras(options.directory, options.out.expanduser(), overrides)
