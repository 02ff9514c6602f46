"""Identity metrics of tracks: MOTA and IDF1, from py-motmetrics."""

from collections.abc import Sequence

import torch

from adaptdet.boxes import UNTRACKED, Detections, set_aspect_ratio
from adaptdet.evaluation.matching import MIN_OVERLAP
from adaptdet.evaluation.protocol import Protocol
from adaptdet.io.labels import Labels
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_iou


def has_identities(labels: Labels) -> bool:
    """Whether every label that is not ignored has a track number that is unique in its frame."""
    people = labels[~labels.ignored]
    unique_pairs = torch.stack([people.frames, people.tracks], 1).unique(dim=0)
    return bool((people.tracks != UNTRACKED).all()) and len(unique_pairs) == len(people)


def compute_identity_metrics(
    tracks: Detections, labels: Labels, frames: Sequence[int] | None = None, min_height: float = 50
) -> dict[str, float]:
    """Compute "mota" and "idf1" in percent, and the number of identity "switches".

    As for the miss rate, boxes get the standard aspect ratio, and one that matches only an ignored label is dropped.

    Args:
        tracks: every box counts, so apply a threshold first.
        labels, frames, min_height: as for `evaluate`.

    Raises:
        InputError: if motmetrics is not installed, or a box or label has no track number.
    """
    try:
        import motmetrics
    except ImportError:
        raise InputError("MOTA and IDF1 need motmetrics. Install it with: pip install 'adaptdet[mot]'") from None
    is_ignored = torch.from_numpy(Protocol(heights=(min_height, torch.inf)).find_ignored(labels))
    if (tracks.tracks == UNTRACKED).any() or (labels.tracks[~is_ignored] == UNTRACKED).any():
        raise InputError("MOTA and IDF1 need a track number on every box and label. Use `adaptdet detect --tracks`.")
    accumulator = motmetrics.MOTAccumulator()
    rows_by_frame = dict(tracks.group_by_frame())
    label_rows_by_frame = dict(Detections.of(labels.boxes, torch.zeros(len(labels)), labels.frames).group_by_frame())
    no_rows = tracks.frames[:0]
    for number in labels.numbers if frames is None else frames:
        detections = tracks[rows_by_frame.get(number, no_rows)]
        label_rows = label_rows_by_frame.get(number, no_rows)
        label_boxes = set_aspect_ratio(labels.boxes[label_rows].float())
        overlaps = compute_iou(label_boxes[:, None], set_aspect_ratio(detections.boxes))
        is_required = ~is_ignored[label_rows]
        is_match = overlaps >= MIN_OVERLAP
        is_counted = is_match[is_required].any(0) | ~is_match.any(0)
        distances = (1 - overlaps).where(is_match, torch.nan)[is_required][:, is_counted]
        label_ids = labels.tracks[label_rows][is_required].tolist()
        accumulator.update(label_ids, detections.tracks[is_counted].tolist(), distances.numpy(), number)
    summary = motmetrics.metrics.create().compute(accumulator, metrics=["mota", "idf1", "num_switches"])
    mota, idf1, switches = summary.iloc[0]
    return {"mota": round(100 * float(mota), 2), "idf1": round(100 * float(idf1), 2), "switches": int(switches)}
