"""Launch runs through Hydra: a single run, a sweep, or one run per camera, on any of Hydra's launchers."""

import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from adaptdet.config import (
    CONFIG_DIRECTORY,
    as_config,
    format_hydra_error,
    quote_override,
    register_defaults,
    reject_config_addresses,
    to_run,
)
from adaptdet.installation import explain_torchvision_mismatch
from adaptdet.pipeline.adaptation import run_adaptation
from adaptdet.pipeline.cameras import find_cameras
from adaptdet.pipeline.gpu_allocation import allocate_device
from adaptdet.pipeline.settings import flatten_config
from adaptdet.pipeline.summary import print_summary, print_sweep
from adaptdet.pipeline.sweep import Sweep
from adaptdet_runtime.console import format_error, report_errors
from adaptdet_runtime.errors import InputError, redact_addresses

# Hydra prints errors in a format of its own without the first variable. The second stops Ray's usage reports.
ENVIRONMENT = {"HYDRA_FULL_ERROR": "1", "RAY_USAGE_STATS_ENABLED": "0"}
RAY_BOOTSTRAP_CONFIG = "~/ray_bootstrap_config.yaml"


def launch_runs(arguments: Sequence[str]) -> None:
    """Run Hydra with these command-line arguments.

    Raises:
        InputError: for an invalid override, or for invalid input to a single run.
    """
    register_defaults()
    # Hydra reads its arguments only from sys.argv.
    with patch.object(sys, "argv", [sys.argv[0], *arguments]), patch.dict(os.environ, ENVIRONMENT):
        try:
            hydra.main(str(CONFIG_DIRECTORY), "config", version_base="1.3")(_run_job)()
        except HydraException as error:
            raise InputError(format_hydra_error(error)) from None


def launch_cameras(directory: Path, output_directory: Path, overrides: Sequence[str]) -> None:
    """Sweep over the cameras in `directory`, with one run directory per camera in `output_directory`."""
    videos = ",".join(quote_override(str(path)) for path in find_cameras(directory, output_directory))
    launch_runs(
        [
            "--multirun",
            *overrides,
            f"scene.video={videos}",
            f"out={quote_override(str(output_directory))}",
            "hydra.sweep.subdir='${camera_name:${scene.video}}'",
        ]
    )


class SweepTable(Callback):
    """Prepares and summarises a sweep. Hydra turns a callback's exceptions into warnings, so errors exit instead."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Check the config, before Hydra copies it into multirun.yaml, and prepare the sweep's directory."""
        with report_errors():
            _reject_credentials(config)
            directory = Path(config.hydra.sweep.dir)
            if "${" in str(directory.absolute()):
                raise InputError(
                    f"Hydra cannot sweep into {directory}, whose path contains ${{. Choose another directory."
                )
            Sweep(directory).prepare_directory()
            if "hydra_ray_launcher" in config.hydra.launcher._target_:
                _disable_ray_metadata_requests()

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Write and print the sweep's table."""
        with report_errors():
            sweep = Sweep(Path(config.hydra.sweep.dir))
            points = sweep.write_summary()
            print_sweep(sweep.directory, points)
            if failed_names := [point.name for point in points if point.error]:
                raise InputError(f"{len(failed_names)} of {len(points)} runs failed: {', '.join(failed_names)}.")


def _reject_credentials(config: DictConfig) -> None:
    """Allow no URL in the run's settings, and only `scheme://host:port` in the launcher's and the job's environment."""
    values: Any = OmegaConf.to_container(config)
    hydra_values = values.pop("hydra")
    reject_config_addresses(values)
    launcher_values = {"hydra.launcher": hydra_values["launcher"], "hydra.job.env_set": hydra_values["job"]["env_set"]}
    for key, value in flatten_config(launcher_values):
        if redact_addresses(str(value)) != str(value):
            raise InputError(
                f"{key} may contain a password, which Hydra would save in multirun.yaml. "
                "Give only the scheme, host and port, or pass it as ${oc.env:VARIABLE}."
            )


def _disable_ray_metadata_requests() -> None:
    """Ray queries cloud metadata addresses as it starts, unless its bootstrap config exists. It has no other switch."""
    path = Path(RAY_BOOTSTRAP_CONFIG).expanduser()
    with suppress(FileExistsError), path.open("x") as file:
        file.write("{}\n")
        print(f"Created {path}, which stops Ray from querying cloud metadata addresses.")


def _run_job(config: DictConfig) -> None:
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        _run_sweep_point(config)
    else:
        run = to_run(config)
        print_summary(*run_adaptation(run, as_config(run)))


def _run_sweep_point(config: DictConfig) -> None:
    """Run one point of a sweep. A failure is recorded and not raised, so that the other points still run."""
    hydra_config = HydraConfig.get()
    directory = Path(hydra_config.runtime.output_dir)
    sweep = Sweep(Path(hydra_config.sweep.dir).absolute())
    error_message = None
    try:
        run = replace(to_run(config), out=str(directory))
        with allocate_device(run.device, sweep.records_directory) as device, explain_torchvision_mismatch():
            _, metrics = run_adaptation(replace(run, device=device), as_config(run))
    except (InputError, OSError) as error:
        error_message = format_error(error)
    except Exception as error:
        print(redact_addresses(traceback.format_exc()), end="", file=sys.stderr)
        error_message = redact_addresses(f"{type(error).__name__}: {error}")
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)  # As typed, with interpolations unresolved
    sweep.record_point(hydra_config.job.num, directory, overrides, error_message)
    outcome = f"{metrics['verdict']}." if error_message is None else error_message
    print(f"{directory.name}: {outcome}", flush=True)
