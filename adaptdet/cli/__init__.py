"""The `adaptdet` command. Paths are plain arguments that bypass Hydra's parser, so any file name works.

Each subcommand imports its implementation when it runs, so that `--help` does not import torch.
"""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from adaptdet.cli import adapt, detect, evaluate, export, train, update
from adaptdet.installation import explain_torchvision_mismatch
from adaptdet.serve import cli as serve_cli
from adaptdet_runtime import __version__
from adaptdet_runtime import cli as runtime_cli
from adaptdet_runtime.console import Parser, reject_addresses, report_errors
from adaptdet_runtime.errors import format_suggestion

OVERRIDE_PATTERN = re.compile(r"[+~]{0,2}[A-Za-z_][\w.]*=")
OVERRIDES_HELP = "KEY=VALUE settings, such as min_height=80 or device=cpu, may follow the other arguments."


class Subcommand(NamedTuple):
    """One subcommand of `adaptdet`."""

    name: str
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]
    accepts_overrides: bool = False  # If true, `run` gets the KEY=VALUE arguments as `options.overrides`.


SUBCOMMANDS = (
    Subcommand("adapt", adapt.SUMMARY, adapt.add_arguments, adapt.run_adapt, True),
    Subcommand("watch", runtime_cli.SUMMARY, runtime_cli.add_arguments, runtime_cli.run_watch),
    Subcommand("serve", serve_cli.SUMMARY, serve_cli.add_arguments, serve_cli.run_serve),
    Subcommand("update", update.SUMMARY, update.add_arguments, update.run_update, True),
    Subcommand("cameras", adapt.CAMERAS_SUMMARY, adapt.add_cameras_arguments, adapt.run_cameras, True),
    Subcommand("detect", detect.SUMMARY, detect.add_arguments, detect.run_detect, True),
    Subcommand("samples", export.SAMPLES_SUMMARY, export.add_samples_arguments, export.run_samples),
    Subcommand("export", export.SUMMARY, export.add_arguments, export.run_export),
    Subcommand("evaluate", evaluate.SUMMARY, evaluate.add_arguments, evaluate.run_evaluate),
    Subcommand("train", train.SUMMARY, train.add_arguments, train.run_train, True),
    Subcommand("demo", adapt.DEMO_SUMMARY, adapt.add_demo_arguments, adapt.run_adapt, True),
)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all subcommands."""
    parser = Parser(prog="adaptdet", description="Adapt a pedestrian detector to one camera.")
    parser.add_argument("--version", action="version", version=f"adaptdet {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for subcommand in SUBCOMMANDS:
        epilog = OVERRIDES_HELP if subcommand.accepts_overrides else None
        summary = subcommand.summary
        subparser = subparsers.add_parser(subcommand.name, help=summary, description=summary, epilog=epilog)
        subparser.set_defaults(subcommand=subcommand, format_usage=subparser.format_usage)
        subcommand.add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the subcommand that `arguments` name. They default to `sys.argv[1:]`.

    Raises:
        SystemExit: with status 2 for invalid input, or 130 after an interrupt.
    """
    options = _parse_arguments(list(sys.argv[1:] if arguments is None else arguments))
    with report_errors(), explain_torchvision_mismatch():
        options.subcommand.run(options)


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parse a command line. A URL may contain a password, so it is accepted only where a live source is expected."""
    parser = build_parser()
    name = arguments[0] if arguments else None
    is_recording = name == "adapt" and any(argument.startswith("--record") for argument in arguments)
    if not (is_recording or name in ("detect", "watch")):
        reject_addresses(arguments)
    options, extras = parser.parse_known_args(arguments)
    if name == "watch":
        options.source += [argument for argument in extras if not argument.startswith("--")]
        extras = [argument for argument in extras if argument.startswith("--")]
    elif is_recording or name == "detect":
        source = options.video[0] if is_recording else options.video
        reject_addresses([*extras, *(argument for argument in arguments if argument != source)])
    if name in ("adapt", "update"):
        # argparse can assign overrides to VIDEO, and leave videos that follow an option among the extras.
        positionals = [*options.video, *extras]
        options.video = [argument for argument in positionals if _is_video_argument(argument)]
        extras = [argument for argument in positionals if argument not in options.video]
        if name == "adapt" and not options.video:
            parser.error("adapt needs a VIDEO")
    accepts_overrides = options.subcommand.accepts_overrides
    unknown = [argument for argument in extras if not (accepts_overrides and OVERRIDE_PATTERN.match(argument))]
    if unknown:
        flags = re.findall(r"--[\w-]+", options.format_usage())
        parser.error(f"unrecognised arguments: {' '.join(unknown)}.{format_suggestion(unknown[0], flags)}")
    options.overrides = extras
    return options


def _is_video_argument(argument: str) -> bool:
    is_override = OVERRIDE_PATTERN.match(argument) and not Path(argument).exists()
    return not (is_override or argument.startswith("--"))
