"""`adaptdet train`: train a generic model on still images."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from adaptdet_runtime.errors import InputError

SUMMARY = "train a generic model on still images"


@dataclass(frozen=True)
class _MaskTraining:
    seed: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `train`."""
    parser.add_argument("kind", choices=("dpm", "cascade", "net", "masks"))
    parser.add_argument("--labels", type=Path, metavar="FILE.json", help="people, in COCO format (dpm, cascade, net)")
    parser.add_argument("--negatives", type=Path, metavar="DIR", help="images without people (dpm, cascade, net)")
    parser.add_argument("--masks", type=Path, metavar="DIR", help="silhouettes, white on black (masks)")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.safetensors")
    parser.add_argument("--device", default="auto")


def run_train(options: argparse.Namespace) -> None:
    """Run `train`."""
    _check_options(options)
    from adaptdet.config import parse_settings
    from adaptdet.methods.selection import select_device
    from adaptdet.training.cascade.generic import CascadeTraining, train_cascade
    from adaptdet.training.dpm.generic import DPMTraining, train_dpm
    from adaptdet.training.masks import train_masks
    from adaptdet.training.net.generic import NetTraining, train_net
    from adaptdet_runtime.files import check_replaceable, mark_own_output

    check_replaceable(options.out)
    paths = (options.labels, options.negatives, options.out)
    device = select_device(options.device)
    if options.kind == "dpm":
        train_dpm(*paths, parse_settings(DPMTraining, options.overrides), device)
    elif options.kind == "cascade":
        train_cascade(*paths, parse_settings(CascadeTraining, options.overrides), device)
    elif options.kind == "net":
        train_net(*paths, parse_settings(NetTraining, options.overrides), device)
    else:
        train_masks(options.masks, options.out, parse_settings(_MaskTraining, options.overrides).seed)
    mark_own_output(options.out, options.out.name)
    print(f"Saved {options.out}")


def _check_options(options: argparse.Namespace) -> None:
    required_flags = ("masks",) if options.kind == "masks" else ("labels", "negatives")
    for flag in required_flags:
        if getattr(options, flag) is None:
            raise InputError(f"train {options.kind} needs --{flag}.")
    if options.out.suffix != ".safetensors":
        raise InputError(f"--out must name a .safetensors file, not {options.out}.")
    for flag in ("labels", "negatives", "masks"):
        if flag not in required_flags and getattr(options, flag):
            raise InputError(f"--{flag} has no effect on `adaptdet train {options.kind}`.")
