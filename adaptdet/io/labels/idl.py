"""ETH .idl: a line for each image, with 0-based corners in either order."""

import re
from pathlib import Path

from adaptdet.io.labels.image_names import get_stem, parse_name_counters, resolve_frame_numbers
from adaptdet.io.labels.parsing import ENCODING, guard_parsing
from adaptdet.io.labels.table import Label, Labels, build_labels
from adaptdet.io.video import Video

_LINE_PATTERN = re.compile(r'"(?P<name>[^"]+)"(?P<boxes>.*)')
_BOX_PATTERN = re.compile(r"\(([^()]*)\)(?:\s*:\s*[-+.\deE]+)?")


def read_idl(path: Path, video: Video | None = None) -> Labels:
    """Read an ETH annotation file, whose images are frames of `video`."""
    with guard_parsing(path, "an ETH .idl file"):
        names: list[str] = []
        rows = []
        for number, line in enumerate(path.read_text(encoding=ENCODING).splitlines(), 1):
            if not line.strip():
                continue
            parts = _LINE_PATTERN.fullmatch(line.strip())
            boxes = [box.split(",") for box in _BOX_PATTERN.findall(parts["boxes"])] if parts else []
            if (
                not parts
                or _BOX_PATTERN.sub("", parts["boxes"]).strip(" \t:,;.")
                or any(len(box) != 4 for box in boxes)
            ):
                raise ValueError(f'line {number} is not of the form "image": (x1, y1, x2, y2), ...;')
            for x1, y1, x2, y2 in (map(float, box) for box in boxes):
                rows.append(Label(len(names), (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))))
            names.append(parts["name"])
        frames = _number_frames(names, video, path)
        return build_labels([row._replace(frame=frames[row.frame]) for row in rows], path, sorted(frames))


def _number_frames(names: list[str], video: Video | None, path: Path) -> list[int]:
    """Return the frame of each image. ETH numbers its images from 0, but Bahnhof's labels omit image 0."""
    counters = parse_name_counters([get_stem(name) for name in names])
    if video is not None and counters and sorted(counters) == list(range(1, video.length)):
        return counters
    return resolve_frame_numbers(names, video, path)
