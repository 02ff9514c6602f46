"""`adaptdet-watch`, which is also `adaptdet watch`. Imports are deferred, so --help is instant."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from adaptdet_runtime import __version__
from adaptdet_runtime.console import Parser, report_errors
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.web.arguments import DEFAULT_ADDRESS, add_access_arguments

SUMMARY = "track and count people in recordings and live cameras"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that both commands take."""
    add = parser.add_argument
    add(
        "source",
        nargs="*",
        metavar="SOURCE",
        help="a video, a recorder's directory, camera:0, or an RTSP or HTTP address",
    )
    add(
        "--model",
        type=_parse_path,
        metavar="MODEL",
        help="a run directory, or its model.onnx (default: the bundled net)",
    )
    add("--config", type=_parse_path, metavar="FILE.yaml", help="several cameras, each with its model, lines and zones")

    add = parser.add_argument_group("what to count").add_argument
    add("--line", action="append", default=[], metavar="NAME=X1,Y1,X2,Y2", help="count crossings; may be repeated")
    add("--zone", action="append", default=[], metavar='"NAME=X,Y X,Y X,Y ..."', help="count stays; may be repeated")
    add("--min-stay", type=float, metavar="SECONDS", help="a shorter stay in a zone is not counted")
    add("--inside", action="append", default=[], metavar="NAME=LINE,...", help="keep in minus out over these lines")
    add("--inside-reset", metavar="HH:00", help="the hour at which that returns to 0 (default: 00:00)")
    add("--anchor", choices=("auto", "feet", "centre", "center"), help="the point of a person (default: auto)")
    add("--threshold", type=float, metavar="P", help="the probability that starts a track (default: the model's)")
    add("--frame-size", metavar="WxH", help="the resolution on which lines and zones were drawn")

    add = parser.add_argument_group("the source").add_argument
    add("--name", help="the camera's name in events (default: the source's)")
    add("--frames", metavar="FIRST:LAST", help="only these frames of a recording, counted from 1")
    add("--start-time", metavar="TIME", help="the clock time of a recording's first frame, in ISO 8601")
    add("--fps", type=float, help="a frame rate to use in place of the source's timestamps")
    add("--every-frame", action="store_true", help="decode and scan all of every frame, even where nothing has changed")
    add("--hardware-decoding", metavar="DEVICE", help="auto, or a device type such as cuda; falls back to software")

    add = parser.add_argument_group("outputs").add_argument
    add(
        "--events", type=_parse_path, metavar="FILE.jsonl", help="add the events to this file, instead of printing them"
    )
    add("--totals", type=_parse_path, metavar="FILE.csv", help="totals by hour (default: beside the events)")
    add("--database", type=_parse_path, metavar="FILE.db", help="the history (default: beside the events)")
    add("--mqtt", metavar="URL", help="also publish the events to this broker")
    add("--tracks", type=_parse_path, metavar="FILE.txt", help="write the tracks in MOT format")
    add("--video", type=_parse_path, metavar="FILE.mp4", help="draw identities, lines and totals into a video")
    add("--collect", type=_parse_path, metavar="DIR", help="keep some frames for `adaptdet update`; they show people")
    add("--heartbeat", type=float, metavar="SECONDS", help="between heartbeat events (default: 10)")
    add("--web", nargs="?", const=DEFAULT_ADDRESS, metavar="[HOST:]PORT", help="serve the web page")
    add_access_arguments(parser)

    add = parser.add_argument_group("reading the database, with no SOURCE").add_argument
    add("--export", type=_parse_path, metavar="FILE", help="write the totals, or those of --line and --zone; - prints")
    add("--by", choices=("hour", "day", "event"), help="the rows of the export (default: hour)")
    add("--since", metavar="TIME", help="the start of the export, in ISO 8601")
    add("--until", metavar="TIME", help="its end, which is excluded")


def run_watch(options: argparse.Namespace) -> None:
    """Carry out the command."""
    if options.export:
        from adaptdet_runtime.service.export import run_export

        run_export(options)
        return
    if options.by or options.since or options.until:
        raise InputError("--by, --since and --until need --export.")
    from adaptdet_runtime.service.arguments import read_settings
    from adaptdet_runtime.service.supervisor import Service

    settings = read_settings(options)
    with Service(settings) as service, ExitStack() as stack:
        if settings.web or settings.extensions:
            from adaptdet_runtime.extensions import attach_extensions

            stack.enter_context(attach_extensions(service, options.password_file, options.allow_host))
        service.run()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or with those of the process."""
    parser = Parser(prog="adaptdet-watch", description=f"{SUMMARY.capitalize()}.")
    parser.add_argument("--version", action="version", version=f"adaptdet-watch {__version__}")
    add_arguments(parser)
    options = parser.parse_intermixed_args(sys.argv[1:] if arguments is None else arguments)
    with report_errors():
        run_watch(options)


def _parse_path(text: str) -> Path:
    """Refuse an address, whose password would end up in a directory's name."""
    if "://" in text:
        raise argparse.ArgumentTypeError("takes a file, not an address")
    return Path(text).expanduser()
