"""Command-line options that `adaptdet serve` and `adaptdet-watch --web` share. The imports are light."""

import argparse
from pathlib import Path

DEFAULT_ADDRESS = "127.0.0.1:8080"
PASSWORD_VARIABLE = "ADAPTDET_WEB_PASSWORD"


def add_access_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that control who may open the page."""
    parser.add_argument(
        "--password-file",
        type=Path,
        metavar="FILE",
        help=f"a file that holds the page's password (default: ${PASSWORD_VARIABLE})",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another host name under which the page is opened; may be repeated",
    )
