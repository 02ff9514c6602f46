"""`adaptdet evaluate`: score a detection file against a label file."""

import argparse
import json
from pathlib import Path

from adaptdet.cli.arguments import FRAMES_HELP, parse_size

SUMMARY = "score detections against labels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `evaluate`."""
    parser.add_argument("detections", type=Path, metavar="DETECTIONS")
    parser.add_argument("--labels", required=True, type=Path, metavar="FILE")
    parser.add_argument("--frames", metavar="FIRST:LAST", help=FRAMES_HELP)
    parser.add_argument("--min-height", type=float, metavar="PIXELS", help="ignore shorter people (default: 50)")
    parser.add_argument("--rules", choices=("caltech", "any-pose", "coco"), default="caltech", help="default: caltech")
    parser.add_argument(
        "--size", type=parse_size, metavar="WxH", help="the frame size, for any-pose (default: from seqinfo.ini)"
    )
    parser.add_argument("--threshold", type=float, metavar="SCORE", help="add precision, recall and F1 at this score")
    parser.add_argument("--tracks-above", type=float, metavar="SCORE", help="add MOTA and IDF1 at this threshold")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in percent")


def run_evaluate(options: argparse.Namespace) -> None:
    """Run `evaluate`."""
    from adaptdet.pipeline.scoring import METRIC_TITLES, score_files

    metrics = score_files(
        options.detections,
        options.labels,
        options.frames,
        options.rules,
        options.min_height,
        options.size,
        options.threshold,
        options.tracks_above,
    )
    if options.json:
        print(json.dumps(metrics))
        return
    print(f"{metrics['people']:,} {metrics['subset']}, in {metrics['frames']:,} frames")
    for name, title in METRIC_TITLES.items():
        if name in metrics:
            print(f"{title:<25}{metrics[name]:6.2f}")
