"""Tracks for a video of any length: the flow is solved in overlapping chunks, whose tracks are then stitched."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from adaptdet.boxes import Detections
from adaptdet.io.video import Video
from adaptdet.mining.tracks import TrackSettings, track_chunk
from adaptdet.progress import track_progress
from adaptdet.scene.cuts import detect_cuts
from adaptdet_runtime.geometry import compute_iou

MAX_CHUNK_FRAMES = 2000
MAX_CHUNK_BOXES = 100_000
# Context on each side of a chunk, beyond the longest gap, so that boxes near its boundary are smoothed like any others.
CONTEXT_SECONDS = 6.0
MIN_STITCH_IOU = 0.7


def make_tracks(
    detections: Detections,
    video: Video,
    floor: float,
    settings: TrackSettings | None = None,
    colours: Tensor | None = None,
) -> Detections:
    """Join detections into tracks, using the whole video. No track crosses a scene cut.

    Args:
        detections: a scan of `video`.
        video: the frames that were scanned.
        floor: the minimum score of the scan, which is the detector's `settings.floor`.
        settings: by default, `TrackSettings()`.
        colours: (N, 12) from `compute_colour_descriptors`. Without them, the frames are decoded to compute them.

    Returns:
        Boxes in frame order, each with a track number.
    """
    settings = settings or TrackSettings()
    video = detect_cuts(video)
    if len(video) <= MAX_CHUNK_FRAMES and len(detections) <= MAX_CHUNK_BOXES:
        return track_chunk(detections, video, floor, settings, colours)
    if (detections.frames.diff() < 0).any():
        order = detections.frames.argsort(stable=True)
        detections = detections[order]
        colours = None if colours is None else colours[order]
    frame_numbers = torch.tensor(list(video.numbers), device=detections.frames.device)
    context = round((CONTEXT_SECONDS + settings.costs.max_gap) * video.fps)
    free_ids = count()
    boundary_tracks = detections[:0]
    results = []
    for start, stop in track_progress(list(_plan_chunks(frame_numbers, detections.frames)), "Joining tracks"):
        frames = video.select(frame_numbers[_find_frame_range(frame_numbers, start - context, stop + context)])
        rows = _find_frame_range(detections.frames, start - context, stop + context)
        chunk = track_chunk(detections[rows], frames, floor, settings, None if colours is None else colours[rows])
        interior = chunk[_find_frame_range(chunk.frames, start, stop)]
        global_ids = _stitch_tracks(boundary_tracks, chunk)
        global_ids |= {track: next(free_ids) for track in interior.tracks.unique().tolist() if track not in global_ids}
        results.append(_renumber_tracks(interior, global_ids))
        boundary = chunk[_find_frame_range(chunk.frames, stop - context // 4, stop + context // 4)]
        boundary_tracks = _renumber_tracks(boundary[torch.isin(boundary.tracks, interior.tracks)], global_ids)
    return Detections.cat(results)


def _plan_chunks(frame_numbers: Tensor, detection_frames: Tensor) -> Iterator[tuple[int, int]]:
    """Yield the half-open range of frame numbers of each chunk. Both arguments are sorted."""
    start = 0
    while start < len(frame_numbers):
        stop = min(start + MAX_CHUNK_FRAMES, len(frame_numbers))
        row_limit = int(torch.searchsorted(detection_frames, frame_numbers[start])) + MAX_CHUNK_BOXES
        if row_limit < len(detection_frames):
            stop = min(stop, int(torch.searchsorted(frame_numbers, detection_frames[row_limit])))
        stop = max(stop, start + 1)
        yield int(frame_numbers[start]), int(frame_numbers[stop - 1]) + 1
        start = stop


def _find_frame_range(sorted_frames: Tensor, start: int, stop: int) -> slice:
    return slice(*torch.searchsorted(sorted_frames, sorted_frames.new_tensor([start, stop])).tolist())


def _stitch_tracks(boundary_tracks: Detections, chunk: Detections) -> dict[int, int]:
    """Map each track of a chunk to the track of the previous chunk with which it has the most boxes in common."""
    pairs = [boundary_tracks.tracks.new_empty(0, 2)]
    for number, rows in boundary_tracks.group_by_frame():
        previous = boundary_tracks[rows]
        current = chunk[_find_frame_range(chunk.frames, number, number + 1)]
        previous_rows, current_rows = (compute_iou(previous.boxes[:, None], current.boxes) > MIN_STITCH_IOU).nonzero().T
        pairs.append(torch.stack([previous.tracks[previous_rows], current.tracks[current_rows]], 1))
    unique_pairs, votes = torch.cat(pairs).unique(dim=0, return_counts=True)
    global_ids: dict[int, int] = {}
    for global_id, local_id in unique_pairs[votes.argsort(descending=True, stable=True)].tolist():
        if local_id not in global_ids and global_id not in global_ids.values():
            global_ids[local_id] = global_id
    return global_ids


def _renumber_tracks(tracks: Detections, new_ids: dict[int, int]) -> Detections:
    return replace(tracks, tracks=tracks.tracks.new_tensor([new_ids[track] for track in tracks.tracks.tolist()]))
