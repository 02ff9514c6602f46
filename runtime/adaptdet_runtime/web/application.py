"""The state behind the page: the service, its config file, open checks and adaptation jobs."""

import shutil
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from adaptdet_runtime.alerts.monitor import AlertMonitor
from adaptdet_runtime.alerts.webhook import WebhookSender
from adaptdet_runtime.errors import InputError, check_range
from adaptdet_runtime.extension_settings import ExtensionSettings
from adaptdet_runtime.service.supervisor import Service
from adaptdet_runtime.web import adaptation
from adaptdet_runtime.web.checks.manager import CheckManager
from adaptdet_runtime.web.configuration import Configuration
from adaptdet_runtime.web.paths import PathCache

MAX_RECORDING_SECONDS = 3599


class Application:
    """Its files are beside the database, or in a temporary directory if the service has no database file."""

    def __init__(
        self, service: Service, settings: ExtensionSettings, alerts: AlertMonitor, webhook: WebhookSender
    ) -> None:
        self.service = service
        self.settings = settings
        self.webhook = webhook
        self._alerts = alerts
        self._stack = ExitStack()
        database = service.settings.database
        self._directory = (
            database.parent if database else Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        )
        shutil.rmtree(self._directory / adaptation.WORK_DIRECTORY, ignore_errors=True)  # Left by a killed process
        self.configuration = Configuration(service, self._handle_settings)
        self.checks = CheckManager(service, self._directory)
        self.paths = PathCache(service.history)
        self.adapt_command = adaptation.find_adapt_command()
        self.adaptations: dict[str, adaptation.AdaptationJob] = {}  # The latest of each camera
        self._adaptation_lock = threading.Lock()

    def close(self) -> None:
        for job in self.adaptations.values():
            job.cancel()
        self.checks.close()
        self._stack.close()

    def start_adaptation(self, camera: str, seconds: float) -> None:
        """Record a live camera for `seconds`, adapt, and switch to the new model.

        Raises:
            InputError: if adaptdet is not installed, the model could not be saved, or another job is running.
        """
        check_range("seconds", seconds, 1, MAX_RECORDING_SECONDS)
        if self.adapt_command is None:
            raise InputError("Adapting needs the full adaptdet package, and only its runtime is installed.")
        if self.service.settings.database is None:
            raise InputError("Adapting needs a directory for the model. Set `events` or `database` in the config file.")
        config_directory = self.configuration.path.parent.absolute()

        def install_model(path: Path) -> None:
            path = path.absolute()
            if path.is_relative_to(config_directory):
                path = path.relative_to(config_directory)
            with self.configuration.edit_document() as document:
                document.update_camera(camera, {"model": path.as_posix()})

        with self._adaptation_lock:
            for name, job in self.adaptations.items():
                if job.is_running:
                    raise InputError(f"{name} is being adapted. Wait for it, since one at a time uses every core.")
            self.adaptations[camera] = adaptation.AdaptationJob(
                self.service, camera, seconds, self.adapt_command, self._directory, install_model
            )

    def cancel_adaptation(self, camera: str) -> None:
        if camera in self.adaptations:
            self.adaptations[camera].cancel()

    def _handle_settings(self, settings: ExtensionSettings) -> None:
        self.settings = settings
        self._alerts.evaluator.rules = settings.alerts
        self.webhook.set_url(settings.webhook)
        self.checks.delete_stale_checks()
