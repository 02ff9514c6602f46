"""`adaptdet export` and `adaptdet samples`: write a run's network or training samples for other tools."""

import argparse
from pathlib import Path

from adaptdet.cli.arguments import parse_size
from adaptdet_runtime.errors import InputError

SUMMARY = "write a network as an ONNX file for other tools"
SAMPLES_SUMMARY = "write a run's mined and synthetic people as data sets"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `export`."""
    parser.add_argument("model", metavar="MODEL", help="a saved network, or net for the bundled one")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.onnx")
    parser.add_argument(
        "--size", type=parse_size, metavar="WxH", help="the graph's input size (default: from the model's camera)"
    )
    parser.add_argument(
        "--layout", choices=("frame", "yolo"), default="frame", help="from a frame to its boxes (default), or as YOLOv8"
    )


def add_samples_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `samples`."""
    parser.add_argument("run", type=Path, metavar="RUN", help="the directory of a finished run")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new directory: MOT, COCO and YOLO")
    parser.add_argument("--synthetic", type=int, default=300, metavar="FRAMES", help="default: 300")
    parser.add_argument("--video", nargs="+", metavar="VIDEO", help="the run's video, if it has moved")


def run_export(options: argparse.Namespace) -> None:
    """Run `export`."""
    if options.out.suffix != ".onnx":
        raise InputError(f"--out must name an .onnx file, not {options.out}.")
    from adaptdet.detectors.loader import load
    from adaptdet.detectors.net.export import export_onnx
    from adaptdet_runtime.files import replace_output

    with replace_output(options.out) as temporary_path:
        export_onnx(load(options.model), temporary_path, options.size, options.layout)
    print(f"Wrote {options.out}")


def run_samples(options: argparse.Namespace) -> None:
    """Run `samples`."""
    from adaptdet.pipeline.sample_export import export_samples

    for name, image_count in export_samples(options.run, options.out, options.synthetic, options.video).items():
        print(f"Wrote {image_count:,} images to {options.out / name}")
