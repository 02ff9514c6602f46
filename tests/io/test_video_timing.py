"""Every file is read or named as skipped, and time comes from the frames' timestamps."""

import csv
from fractions import Fraction

import av
import pytest
import torch
from PIL import Image
from support import encode_video, read_images, run_command

from adaptdet import Detections, load, open_video
from adaptdet.demo import small_scene
from adaptdet.mining.chunked_tracks import make_tracks
from adaptdet.mining.tracks import TrackSettings
from adaptdet.pipeline.cameras import find_cameras
from adaptdet.pipeline.detection import compute_final_tracks

VIDEO, PEOPLE, _ = small_scene(seconds=3, fixture_count=0)
IMAGES = read_images(VIDEO)


def encode_with_timestamps(path, seconds, images=IMAGES, codec="libx264", rate=25, form=None):
    with av.open(str(path), "w", format=form) as container:
        options = {"preset": "ultrafast"} | ({"x265-params": "log-level=none"} if codec == "libx265" else {})
        stream = container.add_stream(codec, rate, options=options)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for second, image in zip(seconds, images, strict=False):
            frame = av.VideoFrame.from_ndarray(image.numpy())
            frame.pts = round(second * rate)
            frame.time_base = Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def test_videos_are_preferred_to_snapshots(tmp_path, caplog):
    for name in "ab":
        encode_video(tmp_path / f"{name}.mp4", IMAGES[:10])
    for number in range(3):
        Image.fromarray(IMAGES[0].numpy()).save(tmp_path / f"snap{number}.jpg")
    assert len(open_video(tmp_path)) == 20 and "snap0.jpg" in caplog.text


def test_numbered_copies_are_all_read_in_order(tmp_path):
    for length, name in enumerate(("video", "video (1)", "video (2)"), 3):
        encode_video(tmp_path / f"{name}.mp4", IMAGES[:length])
    assert [clip.length for clip in open_video(tmp_path).clips] == [3, 4, 5]


def test_bare_streams_are_read_in_directory_and_as_cameras(tmp_path):
    encode_video(tmp_path / "0800.mp4", IMAGES[:5])
    for name, codec, form in (
        ("0900.h264", "libx264", "h264"),
        ("1000.h265", "libx265", "hevc"),
        ("1100.dav", "libx264", "h264"),
    ):
        encode_with_timestamps(tmp_path / name, [n / 25 for n in range(5)], codec=codec, form=form)
    assert len(open_video(tmp_path)) == 20 and len(find_cameras(tmp_path, tmp_path / "out")) == 4


def test_unfinished_segment_is_skipped_with_warning(tmp_path, caplog):
    files = [encode_video(tmp_path / f"{number}.mp4", IMAGES[:10]) for number in range(3)]
    files[2].write_bytes(files[2].read_bytes().partition(b"moov")[0][:-4])
    assert len(open_video(tmp_path)) == 20 and "2.mp4" in caplog.text


@pytest.mark.parametrize(("minutes", "is_continuous"), [(0, True), (5, False)])
def test_consecutive_segments_are_one_recording(minutes, is_continuous, tmp_path):
    for part in range(3):
        encode_video(tmp_path / f"20260131_08{minutes * part:02}{part:02}.mp4", IMAGES[10 * part : 10 * part + 10])
    tracks = make_tracks(Detections.of(PEOPLE.boxes, PEOPLE.scores, PEOPLE.frames), open_video(tmp_path), -1)
    assert (len(tracks.tracks.unique()) == len(PEOPLE.tracks.unique())) == is_continuous


@pytest.mark.parametrize(("name", "codec", "rate"), [("a.h264", "libx264", 8), ("a.hevc", "libx265", 12)])
def test_bare_stream_has_rate_in_its_header(name, codec, rate, tmp_path):
    video = open_video(encode_with_timestamps(tmp_path / name, [n / rate for n in range(20)], codec=codec, rate=rate))
    assert video.fps == rate and video.times[-1] == pytest.approx(19 / rate)


@pytest.mark.parametrize(("name", "pause"), [("a.mkv", 600), ("a.ts", 3600)])
def test_no_track_crosses_pause(square, name, pause, tmp_path):
    file = encode_with_timestamps(tmp_path / name, [n / 10 + pause * (n >= 15) for n in range(30)], rate=10)
    run_command("detect", file, "--model", square.run, "--tracks", "--out", tmp_path / "a.txt")
    rows = list(csv.DictReader((tmp_path / "a.people.csv").read_text().splitlines()))
    assert max(float(row["last_second"]) for row in rows) == pytest.approx(pause + 2.9)
    assert all(float(row["last_second"]) - float(row["first_second"]) < 2 for row in rows)


def test_change_of_rate_keeps_each_frames_time(tmp_path):
    seconds = [n / 25 for n in range(15)] + [0.6 + n / 5 for n in range(15)]
    assert open_video(encode_with_timestamps(tmp_path / "a.mp4", seconds)).times.tolist() == pytest.approx(seconds)


def test_time_lapse_with_wrong_rate_warns(tmp_path, caplog):
    video, people, _ = small_scene(seconds=30, fps=1, fixture_count=0)
    detections = Detections.of(people.boxes, people.scores, people.frames)
    time_lapse = open_video(read_images(video), fps=25)
    compute_final_tracks(detections, time_lapse, load("cascade"), TrackSettings())
    assert "25 frames a second" in caplog.text and "fps=" in caplog.text


def test_initial_small_frames_do_not_set_frame_size(tmp_path):
    small = encode_with_timestamps(
        tmp_path / "a.ts", [0, 0.04, 0.08], [image[::2, ::2].contiguous() for image in IMAGES]
    )
    large = encode_with_timestamps(tmp_path / "b.ts", [n / 25 for n in range(3, 30)])
    (tmp_path / "c.ts").write_bytes(small.read_bytes() + large.read_bytes())
    video = open_video(tmp_path / "c.ts")
    assert (len(video), video.width) == (30, 240) and torch.stack(read_images(video)).shape[1:3] == (180, 240)
