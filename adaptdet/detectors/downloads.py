"""Fetch published weights. A download is announced, and loading a cached model contacts no host."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from adaptdet.io.download import is_offline
from adaptdet_runtime.errors import InputError, get_first_line

MAX_TIMEOUT_SECONDS = 86_400  # Proxies set HF_HUB_ETAG_TIMEOUT to values so large that the HTTP client overflows.

logger = logging.getLogger(__name__)


class FetchError(InputError):
    """Published weights are not in the cache, and cannot be downloaded."""


def announce_download(name: str, url: str, cache_directory: Path | str) -> None:
    """Log that `name` is about to be downloaded.

    Raises:
        FetchError: if downloads are forbidden.
    """
    if is_offline():
        raise FetchError(f"{name} could not be fetched: ADAPTDET_OFFLINE is set.")
    logger.warning("Downloading %s from %s to %s.", name, url, cache_directory)


def fetch_hub_files(repository: str, file_names: Sequence[str], revision: str | None = None) -> Path:
    """Return the directory in Hugging Face's cache that holds these files of one revision, downloading any missing.

    The user's access token is sent only if the hub refuses an anonymous request.

    Raises:
        FetchError: if a file is not cached and cannot be downloaded.
    """
    from huggingface_hub import constants, try_to_load_from_cache

    for file_name in file_names:
        path = try_to_load_from_cache(repository, file_name, revision=revision)
        if not isinstance(path, str):
            announce_download(f"{repository}/{file_name}", constants.ENDPOINT, constants.HF_HUB_CACHE)
            try:
                path = _download_hub_file(repository, file_name, revision)
            except Exception as error:  # The errors of the hub, its HTTP client and the file system share no base.
                cause = get_first_line(error).split(". ")[0].rstrip(".")
                raise FetchError(f"{repository}/{file_name} could not be fetched: {cause}.") from None
        directory = Path(path).parent
        revision = directory.name  # The commit hash, so that all the files come from one snapshot
    return directory


@contextmanager
def restrict_hub_access(offline: bool) -> Iterator[None]:
    """Turn off the hub client's telemetry and its Xet transport, which has its own. With `offline`, allow no request.

    The library reads its environment variables once, at import, and a user may have imported it first. So this sets
    its constants, and restores them afterwards.
    """
    from huggingface_hub import constants

    changes = {
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_ETAG_TIMEOUT": min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS),
        "HF_HUB_OFFLINE": offline or constants.HF_HUB_OFFLINE,
    }
    originals = {name: getattr(constants, name) for name in changes}
    vars(constants).update(changes)
    try:
        yield
    finally:
        vars(constants).update(originals)


def _download_hub_file(repository: str, file_name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RepositoryNotFoundError

    with restrict_hub_access(offline=False):
        try:
            return hf_hub_download(repository, file_name, revision=revision, token=False)
        except RepositoryNotFoundError:  # A private or gated repository
            return hf_hub_download(repository, file_name, revision=revision)
