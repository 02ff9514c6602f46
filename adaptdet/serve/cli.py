"""The `adaptdet serve` command. Its imports are deferred, so that --help is instant."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.web.arguments import DEFAULT_ADDRESS, add_access_arguments

SUMMARY = "set up cameras, draw lines and see the counts in a browser"
CONFIG_FILE = "cameras.yaml"
INITIAL_CONFIG = """\
# The page edits this file, and keeps what you add to it. docs/web.md and docs/watch.md describe the keys.
events: events.jsonl
cameras:
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        metavar="DIRECTORY",
        help=f"holds {CONFIG_FILE}, the counts and the adapted models; it is created if needed",
    )
    parser.add_argument("--demo", action="store_true", help="count a drawn scene; it needs no camera and no DIRECTORY")
    parser.add_argument(
        "--web",
        metavar="[HOST:]PORT",
        help=f"where the page is served (default: {DEFAULT_ADDRESS}); other machines need a password",
    )
    add_access_arguments(parser)


def run_serve(options: argparse.Namespace) -> None:
    """Count the directory's cameras and serve the page until interrupted."""
    from dataclasses import replace

    from adaptdet_runtime.extensions import attach_extensions
    from adaptdet_runtime.service.config_file import load_yaml, read_config
    from adaptdet_runtime.service.supervisor import Service
    from adaptdet_runtime.web.configuration import write_private_file

    if options.directory is None and not options.demo:
        raise InputError("Give a DIRECTORY for the settings and the counts, or --demo.")
    with ExitStack() as stack:
        directory = options.directory or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adaptdet-demo-")))
        config_path = directory.expanduser() / CONFIG_FILE
        if options.demo:
            from adaptdet.serve.demo import write_demo

            write_demo(config_path)
        elif not config_path.exists():
            write_private_file(config_path, INITIAL_CONFIG)
        document = load_yaml(config_path)
        has_address = isinstance(document, dict) and document.get("web")
        settings = read_config(
            config_path, is_strict=False, web=options.web or (None if has_address else DEFAULT_ADDRESS)
        )
        if settings.database is None:  # Without `events` or `database`, the history would be lost on exit.
            settings = replace(settings, database=config_path.with_name("counts.db"))
        service = stack.enter_context(Service(settings))
        stack.enter_context(attach_extensions(service, options.password_file, options.allow_host))
        service.run()
