"""Find the benchmark scenes and reference models: under `$ADAPTDET_DATA`, or else downloaded to the cache."""

import csv
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

from adaptdet.io.download import DownloadError, download_file, has_checksum, is_offline
from adaptdet.io.labels import read_labels, write_labels
from adaptdet.progress import track_progress
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.files import get_cache_directory, write_text

SOURCES = Path(__file__).with_name("sources.csv")
DOWNLOAD_THREAD_COUNT = 4
FRAME_RATES = {  # An image directory has no frame rate, and the header of S2L1's video has a wrong one.
    "CAVIAR-corridor": 25,
    "CAVIAR-front": 25,
    "ETH-Sunnyday": 14,
    "PETS09-S2L1": 7,
    "PETS09-S2L2": 7,
    "TUD-Stadtmitte": 25,
}
_DEMO_HINT = "`adaptdet demo` needs no data."

logger = logging.getLogger(__name__)


class DatasetFile(NamedTuple):
    """A pinned URL and checksum for one file of a data set."""

    file: str  # Relative to the data root
    sha256: str
    url: str


def locate(name: str, *alternatives: str) -> Path:
    """Return the local path of a data set's file or directory, and download it if it is missing.

    Args:
        name: a path relative to the data root, such as "scenes/PETS09-S2L2".
        alternatives: other paths under `$ADAPTDET_DATA` that hold the same data. They are never downloaded.

    Raises:
        InputError: there is no local copy, and the download is unknown, forbidden or failed.
    """
    data_root = os.environ.get("ADAPTDET_DATA")
    for candidate in (name, *alternatives) if data_root else ():
        local_path = Path(str(data_root), candidate).expanduser().absolute()
        if local_path.exists():
            return local_path

    with SOURCES.open(encoding="utf-8", newline="") as file:
        sources = [DatasetFile(**row) for row in csv.DictReader(file)]
    files = [source for source in sources if PurePosixPath(source.file).is_relative_to(name)]
    conversions = {path: xml for path, xml in _find_label_conversions(sources).items() if path.is_relative_to(name)}
    frame_rates = {PurePosixPath("scenes", scene, "seqinfo.ini"): fps for scene, fps in FRAME_RATES.items()}
    frame_rates = {path: fps for path, fps in frame_rates.items() if path.is_relative_to(name)}
    if not (files or conversions or frame_rates):
        raise InputError(f"adaptdet knows no public copy of {name}. Put it at {_format_local_path(name)}. {_DEMO_HINT}")

    cache_directory = get_cache_directory().absolute() / "data"
    for path, fps in frame_rates.items():
        write_text(cache_directory / path, f"[Sequence]\nname={path.parent.name}\nframeRate={fps}\n")
    _download_missing_files(files, cache_directory, name)
    for path, xml in conversions.items():
        write_labels(cache_directory / path, read_labels(locate(xml)))
    return cache_directory / name


def _format_local_path(name: str) -> str:
    data_root = os.environ.get("ADAPTDET_DATA")
    return str(Path(data_root, name)) if data_root else f"DIR/{name} and set ADAPTDET_DATA=DIR"


def _find_label_conversions(sources: list[DatasetFile]) -> dict[PurePosixPath, str]:
    """Map each gt.txt to the XML file in the same directory from which it is generated."""
    paths = (PurePosixPath(source.file) for source in sources)
    return {path.with_name("gt.txt"): str(path) for path in paths if path.match("gt/*.xml")}


def _find_missing_files(sources: list[DatasetFile], cache_directory: Path) -> list[DatasetFile]:
    return [source for source in sources if not has_checksum(cache_directory / source.file, source.sha256)]


def _download_missing_files(sources: list[DatasetFile], cache_directory: Path, name: str) -> None:
    missing = _find_missing_files(sources, cache_directory)
    if not missing:
        return
    if is_offline():
        raise _make_download_error(name, missing, cache_directory, "ADAPTDET_OFFLINE is set")
    hosts = sorted({urlsplit(source.url).hostname or "this computer" for source in missing})
    logger.info("Downloading %s from %s to %s.", name, " and ".join(hosts), cache_directory)
    missing.sort(key=lambda source: not source.url.startswith("file:"))  # A missing local file fails the fastest.
    pool = ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT)
    try:
        results = pool.map(lambda item: download_file(item.url, item.sha256, cache_directory / item.file), missing)
        for _ in track_progress(results, f"Downloading {name}", len(missing)):
            pass
    except (DownloadError, OSError) as error:
        pool.shutdown(cancel_futures=True)
        missing = _find_missing_files(missing, cache_directory) or missing
        raise _make_download_error(name, missing, cache_directory, str(error)) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _make_download_error(name: str, missing: list[DatasetFile], cache_directory: Path, reason: str) -> InputError:
    first = missing[0]
    origin = f"{first.url} (from Debian's opencv-doc package)" if "opencv-doc" in first.url else first.url
    others = f", and likewise the {len(missing) - 1} other missing files of {name} in {SOURCES}" if missing[1:] else ""
    return InputError(
        f"Could not get {name}: {reason}. Run again to resume; or save {origin} as {cache_directory / first.file}"
        f"{others}; or put your own copy at {_format_local_path(name)}. {_DEMO_HINT}"
    )
