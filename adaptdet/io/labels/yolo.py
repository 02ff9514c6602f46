"""YOLO labels: a text file for each image, with rows of class, centre and size as fractions of the image."""

from collections.abc import Mapping
from pathlib import Path

from adaptdet.io.labels.delimited import read_table
from adaptdet.io.labels.image_names import get_stem, resolve_frame_numbers
from adaptdet.io.labels.parsing import ENCODING, guard_parsing, map_ignored_classes
from adaptdet.io.labels.table import Label, Labels, build_labels, cxcywh_to_corners
from adaptdet.io.video import Video
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video.image_directory import list_files
from adaptdet_runtime.video.images import IMAGE_SUFFIXES, read_upright_size

_CLASS_LIST_FILES = ("obj.names", "classes.txt", "data.yaml", "dataset.yaml")
_FORMAT_NAME = "YOLO labels (class, x, y, width, height)"


def read_yolo(
    directory: Path, video: Video | None = None, sizes: Mapping[str, tuple[int, int]] | None = None
) -> Labels:
    """Read a YOLO directory. Image sizes come from `sizes` (by image name), `video`, or the image files."""
    directory = next(
        (directory / name for name in ("labels", "obj_train_data") if (directory / name).is_dir()), directory
    ).absolute()
    files = {
        path.stem: path for path in list_files(directory, frozenset({".txt"})) if path.name not in _CLASS_LIST_FILES
    }
    images = {path.stem: path for path in _list_images(directory)}
    if not files:
        raise InputError(
            f"{directory} holds neither gt/gt.txt nor YOLO .txt files. Name the label file or its own directory."
        )
    sizes_by_stem = {get_stem(name): size for name, size in (sizes or {}).items()}
    stems = list({**files, **images, **sizes_by_stem})
    frames = resolve_frame_numbers(stems, video, directory)
    names = _read_class_names(directory)
    has_class_list = names is not None
    names = names or {0: "person"}
    ignored_by_class = map_ignored_classes(names.values(), directory)
    rows = []

    for stem, frame in zip(stems, frames, strict=True):
        if stem not in files:
            continue
        with guard_parsing(files[stem], _FORMAT_NAME):
            table = read_table(files[stem], 5)
            if table.shape[1] > 6 or (abs(table[:, 1:5] - 0.5) > 1.5).any() or (table[:, 0] % 1).any():
                raise ValueError("its rows are not a class and four numbers from 0 to 1")
        if stem in sizes_by_stem:
            width, height = sizes_by_stem[stem]
        elif video is not None:
            width = video.width
            height = video.height
        elif stem in images:
            width, height = read_upright_size(images[stem])
        else:
            raise InputError(f"{files[stem]} needs the size of its image. Put the images beside it, or in images/.")
        for class_id, *box in (table[:, :5] * (1, width, height, width, height)).tolist():
            if int(class_id) not in names:
                hint = (
                    "Its list of classes is too short."
                    if has_class_list
                    else "Put a classes.txt or data.yaml beside it."
                )
                raise InputError(f"{files[stem]} has class {class_id:g}, and nothing says what that is. {hint}")
            name = names[int(class_id)]
            if name in ignored_by_class:
                rows.append(Label(frame, cxcywh_to_corners(*box), ignored=ignored_by_class[name]))
    # An image with no label file is empty. Without image files, every frame of the video counts as annotated.
    return build_labels(rows, directory, range(video.length) if video is not None and not images else sorted(frames))


def _list_images(directory: Path) -> list[Path]:
    directories = [directory]
    for parent in (directory, directory.parent):
        if parent.name == "labels":
            directories.append(parent.with_name("images") / directory.relative_to(parent))
    return [path for candidate in directories if candidate.is_dir() for path in list_files(candidate, IMAGE_SUFFIXES)]


def _read_class_names(directory: Path) -> dict[int, str] | None:
    """Read the nearest list of class names, in this directory or two levels above it."""
    candidates = (candidate / name for candidate in (directory, *directory.parents[:2]) for name in _CLASS_LIST_FILES)
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return None
    with guard_parsing(path, "a list of YOLO classes"):
        text = path.read_text(encoding=ENCODING)
        names = _parse_yaml_names(text) if path.suffix == ".yaml" else text.strip().splitlines()
        return {
            int(class_id): str(name)
            for class_id, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }


def _parse_yaml_names(text: str) -> list[str] | dict[int, str]:
    import yaml

    try:
        return yaml.safe_load(text)["names"]
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
