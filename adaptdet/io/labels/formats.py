"""Choose the reader for a label file."""

from collections.abc import Mapping
from pathlib import Path

from adaptdet.io.labels.caltech import read_vbb
from adaptdet.io.labels.coco import read_coco
from adaptdet.io.labels.idl import read_idl
from adaptdet.io.labels.mot import read_mot_labels
from adaptdet.io.labels.table import Labels, check_labels_fit
from adaptdet.io.labels.xml_formats import read_xml
from adaptdet.io.labels.yolo import read_yolo
from adaptdet.io.video import Video


def read_labels(
    path: Path | str, video: Video | None = None, *, sizes: Mapping[str, tuple[int, int]] | None = None
) -> Labels:
    """Read person labels from a MOT, .vbb, .idl, XML or COCO file, a MOTChallenge sequence, or a YOLO directory.

    Args:
        video: if given, labelled images are matched to its frames by name.
        sizes: the width and height of each named image, for YOLO labels without a video or image files.

    Raises:
        InputError: the file is malformed, or has labels past the end of `video`.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path = next(filter(Path.is_file, (path / "gt" / "gt.txt", path / "gt.txt")), path)
    match path.suffix.lower():
        case _ if path.is_dir():
            labels = read_yolo(path, video, sizes)
        case ".vbb":
            labels = read_vbb(path)
        case ".idl":
            labels = read_idl(path, video)
        case ".xml":
            labels = read_xml(path, video)
        case ".json":
            labels = read_coco(path, video)
        case _:
            labels = read_mot_labels(path)
    if video is not None:
        check_labels_fit(labels, video.length)
    return labels
