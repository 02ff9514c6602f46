"""Find the cameras in a directory, where each video file and each subdirectory is one camera."""

from collections import Counter
from pathlib import Path

from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.image_directory import list_files, make_natural_sort_key
from adaptdet_runtime.video.images import IMAGE_SUFFIXES
from adaptdet_runtime.video.sources import VIDEO_SUFFIXES, list_unknown_files, warn_skipped


def find_cameras(directory: Path, output_directory: Path) -> list[Path]:
    """Return the cameras' absolute paths in natural order, without the subdirectory that holds `output_directory`.

    Raises:
        InputError: if `directory` has no camera or is `output_directory`, or if two cameras have the same name.
    """
    directory = directory.expanduser().absolute()
    output_directory = output_directory.expanduser().resolve()
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. For one video, use `adaptdet adapt`.")
    if output_directory == directory.resolve():
        raise InputError(f"The runs would be mixed with the footage in {directory}. Choose another --out.")
    subdirectories = [path for path in directory.iterdir() if path.is_dir() and not path.name.startswith(".")]
    cameras = list_files(directory, VIDEO_SUFFIXES)
    cameras += [path for path in subdirectories if not output_directory.is_relative_to(path.resolve())]
    if not cameras:
        raise InputError(f"There are no videos or subdirectories in {directory}.")
    warn_skipped([*list_unknown_files(directory), *list_files(directory, IMAGE_SUFFIXES)], "not a known kind of video")
    name, count = Counter(get_camera_name(path).casefold() for path in cameras).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} cameras in {directory} are named {name}, and would share a run directory. Rename them."
        )
    return sorted(cameras, key=lambda path: make_natural_sort_key(path.name))


def get_camera_name(video: Path | str) -> str:
    """Return the name of a camera's run directory, without "${", which Hydra would parse as an interpolation."""
    path = Path(video)
    return (path.name if path.is_dir() else path.stem).replace("${", "_{")
