import json
from dataclasses import replace

import pytest
import torch
from support import run_command

from adaptdet import Detections, write_detections
from adaptdet.io.track_summary import write_track_summary

FRAMES = torch.arange(10).repeat(2)
BOXES = torch.tensor([[10.0, 10, 40, 80], [100, 10, 130, 80]]).repeat_interleave(10, 0)
PEOPLE = Detections(BOXES, torch.ones(20), FRAMES, torch.arange(2).repeat_interleave(10))


def test_identity_switches_lower_idf1(tmp_path, capsys):
    pytest.importorskip("motmetrics")
    write_detections(tmp_path / "gt.txt", PEOPLE)

    def evaluate_tracks(tracks):
        write_detections(tmp_path / "tracks.txt", tracks)
        run_command("evaluate", tmp_path / "tracks.txt", "--labels", tmp_path / "gt.txt", "--json", "--tracks-above=0")
        metrics = json.loads(capsys.readouterr().out)
        return metrics["mota"], metrics["idf1"], metrics["switches"]

    assert evaluate_tracks(PEOPLE) == (100, 100, 0)
    assert evaluate_tracks(replace(PEOPLE, tracks=PEOPLE.tracks ^ (FRAMES >= 5))) == (90, 50, 2)
    assert evaluate_tracks(replace(PEOPLE, scores=0.5 - PEOPLE.tracks))[0] == 50
    with pytest.raises(SystemExit):
        evaluate_tracks(Detections.of(BOXES, PEOPLE.scores, FRAMES))
    assert "track number" in capsys.readouterr().err


def test_track_summary_spans_frames_above_threshold(tmp_path):
    scores = torch.where((PEOPLE.tracks == 1) & (FRAMES >= 4), 0.5, -0.5)
    write_track_summary(tmp_path / "people.csv", replace(PEOPLE, scores=scores), torch.arange(10).numpy() / 10, 0)
    assert (tmp_path / "people.csv").read_text().splitlines()[1:] == ["2,5,10,0.40,0.90,0.50"]
