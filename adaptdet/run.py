"""The Hydra entry point: `python -m adaptdet.run [+experiment=NAME] [KEY=VALUE ...]`, with `-m` for a sweep."""

import sys
from collections.abc import Sequence

from adaptdet.installation import explain_torchvision_mismatch
from adaptdet_runtime.console import reject_addresses, report_errors


def main(arguments: Sequence[str]) -> None:
    """Run Hydra with these command-line arguments. Invalid input exits with status 2."""
    reject_addresses(arguments)
    with report_errors(), explain_torchvision_mismatch():
        from adaptdet.launcher import launch_runs  # Imported here, so that a broken installation is reported.

        launch_runs(arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
