"""`adaptdet update`: continue a finished run with corrections or new footage."""

import argparse
from pathlib import Path

from adaptdet.cli.arguments import FRAMES_HELP, reject_unused_overrides, split_path_overrides
from adaptdet_runtime.errors import InputError

SUMMARY = "continue a run with corrections or new footage"
UNUSED_KEYS = ("exclude", "out", "update", "compare", "score_rounds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `update`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="the directory of a finished default run")
    parser.add_argument("video", nargs="*", metavar="VIDEO", help="new footage from the same camera")
    parser.add_argument("--corrections", metavar="FILE", help="the report's corrections.json, or a few labelled frames")
    parser.add_argument("--out", required=True, metavar="DIR", help="the new run directory")
    parser.add_argument("--labels", metavar="FILE", help="labels for evaluation; training never reads them")
    parser.add_argument("--frames", metavar="FIRST:LAST", help=f"of the new footage, {FRAMES_HELP}")


def run_update(options: argparse.Namespace) -> None:
    """Run `update`."""
    if not (options.video or options.corrections):
        raise InputError("There is nothing to learn from. Give new footage, or --corrections.")
    if options.frames and not options.video:
        raise InputError("--frames is for new footage, and none is given.")
    from adaptdet.config import as_config, compose_update_run
    from adaptdet.pipeline.adaptation import run_adaptation
    from adaptdet.pipeline.summary import print_summary
    from adaptdet.pipeline.update import read_saved_config

    saved_config = read_saved_config(options.run.expanduser())
    reject_unused_overrides(options.overrides, UNUSED_KEYS, "update")
    overrides, paths = split_path_overrides(options.overrides)
    source = vars(options) if options.video else saved_config["scene"]
    scene = {"video": source["video"], "frames": source["frames"], "labels": options.labels}
    update = {"run": str(options.run), "corrections": options.corrections, "new_footage": bool(options.video)}
    run = compose_update_run(saved_config, overrides, **paths, scene=scene, update=update, out=options.out)
    print_summary(*run_adaptation(run, as_config(run)))
