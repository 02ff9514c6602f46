"""Download one file with checksum verification, resuming a partial download."""

import os
import shutil
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

from adaptdet_runtime.files import hash_file

TIMEOUT_SECONDS = 20
MAX_ATTEMPTS = 3


class DownloadError(Exception):
    """A download failed. The message is the reason, in a few words."""


def is_offline() -> bool:
    """Return whether the user has forbidden downloads with ADAPTDET_OFFLINE."""
    return os.environ.get("ADAPTDET_OFFLINE", "") not in ("", "0")


def has_checksum(path: Path, sha256: str) -> bool:
    """Return whether `path` is a file with this SHA-256."""
    return path.is_file() and hash_file(path) == sha256


def download_file(url: str, sha256: str, path: Path) -> None:
    """Download `url` to `path`, which appears only when its SHA-256 matches.

    Raises:
        DownloadError: the connection failed or the checksum is wrong, after `MAX_ATTEMPTS` attempts.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.partial")
    with FileLock(path.with_name(f".{path.name}.lock")):  # The jobs of a sweep may download concurrently.
        if has_checksum(path, sha256):
            return
        partial_path.touch()
        for _ in range(MAX_ATTEMPTS):
            byte_offset = partial_path.stat().st_size
            try:
                _append_response(url, partial_path, byte_offset)
            except (OSError, HTTPException) as error:
                reason = str(getattr(error, "reason", error))
                if (
                    partial_path.stat().st_size == byte_offset
                    and getattr(error, "code", 0) < HTTPStatus.INTERNAL_SERVER_ERROR
                ):
                    break
                continue
            if has_checksum(partial_path, sha256):
                partial_path.replace(path)
                return
            partial_path.write_bytes(b"")
            reason = "its checksum is wrong"
            if not byte_offset:
                break
        raise DownloadError(reason)


def _append_response(url: str, partial_path: Path, byte_offset: int) -> None:
    try:
        response = urlopen(
            Request(url, headers={"Range": f"bytes={byte_offset}-"} if byte_offset else {}), timeout=TIMEOUT_SECONDS
        )
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # The partial file is complete.
            return
        raise
    with response, partial_path.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
        shutil.copyfileobj(response, file)
        if getattr(response, "length", None):  # http.client does not raise on a truncated body.
            raise ConnectionError("the connection was lost")
