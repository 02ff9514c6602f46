from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support import make_drawn_video

from adaptdet import Detections
from adaptdet.boxes import make_person_boxes
from adaptdet.mining import chunked_tracks
from adaptdet.mining.tracks import track_chunk


def summarise_tracks(tracks):
    """Return each track's top edge and frame numbers, independently of its track number."""
    return sorted(
        (round(float(tracks.boxes[rows[0], 1])), tracks.frames[rows].tolist()) for _, rows in tracks.group_by_track()
    )


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_CHUNK_FRAMES", 70), ("MAX_CHUNK_BOXES", 150)])
def test_chunked_tracks_match_single_chunk(limit_name, limit, monkeypatch):
    video = make_drawn_video(lambda _: torch.zeros(900, 2000, 3, dtype=torch.uint8), 210, fps=5)
    video = replace(video, scene_cuts=(140,))
    frames_by_person = [range(210), range(30, 71), range(69, 120), [*range(40, 68), *range(73, 100)]]
    people = []
    for index, frames in enumerate(map(torch.tensor, frames_by_person)):
        centres = torch.stack([50 + 8.0 * frames, torch.full_like(frames, 100 + 200 * index)], 1)
        ones = torch.ones(len(frames))
        people.append(Detections.of(make_person_boxes(centres, 100 * ones), 0.5 * ones, frames))
    detections = Detections.cat(people)
    expected = track_chunk(detections, video, -1)
    track_chunk_spy = Mock(side_effect=track_chunk)
    monkeypatch.setattr(chunked_tracks, limit_name, limit)
    monkeypatch.setattr(chunked_tracks, "track_chunk", track_chunk_spy)

    tracks = chunked_tracks.make_tracks(detections, video, -1)
    assert track_chunk_spy.call_count >= 3
    assert all(len(call.args[0]) < len(detections) for call in track_chunk_spy.call_args_list)
    assert len(summarise_tracks(expected)) == 5
    assert summarise_tracks(tracks) == summarise_tracks(expected)
    assert abs(tracks.scores.mean() - expected.scores.mean()) < 0.05
