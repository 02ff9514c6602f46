import cv2
import numpy as np
import pytest
from stub_scene import draw_frames, write_video

from adaptdet_runtime.video.base import DecodeOptions
from adaptdet_runtime.video.pyav import PyAVClip

IMAGES, _ = draw_frames(seconds=10, fps=10)
B_FRAMES = {"bf": "3", "x264-params": "b-adapt=0:b-pyramid=normal"}


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("seed", range(2))
def test_skipping_keeps_every_timestamp_and_the_decoded_frames(suffix, seed, tmp_path):
    clip = PyAVClip(write_video(tmp_path / f"a{suffix}", IMAGES[:59], 10, **B_FRAMES), indexed=False)
    random = np.random.default_rng(seed)
    options = DecodeOptions()
    previous = None
    repeat_count = 0
    for (seconds, pixels), (expected_seconds, expected) in zip(
        clip.iterate_frames(options), clip.iterate_frames(), strict=True
    ):
        assert seconds == pytest.approx(expected_seconds)
        repeat_count += pixels is previous
        assert pixels is previous or np.array_equal(pixels.to_rgb(), expected.to_rgb())
        previous = pixels
        options.is_scene_still = random.random() < 0.8
    assert repeat_count > 12


def test_slow_stream_skips_nothing(tmp_path):
    clip = PyAVClip(write_video(tmp_path / "a.mp4", IMAGES[:20], 2, **B_FRAMES), indexed=False)
    frames = [pixels for _, pixels in clip.iterate_frames(DecodeOptions(is_scene_still=True))]
    assert len(set(frames)) == 20


@pytest.mark.parametrize("device", ["auto", "cuda", "abacus"])
def test_hardware_decoding_gives_the_frames_with_or_without_a_device(device, tmp_path, caplog):
    caplog.set_level("INFO")
    clip = PyAVClip(write_video(tmp_path / "a.mp4", IMAGES[40:45]), indexed=False)
    images = [pixels.to_rgb() for _, pixels in clip.iterate_frames(DecodeOptions(device))]
    assert np.abs(np.subtract(images, IMAGES[40:45], dtype=int)).mean() < 3
    assert "decoded in software" in caplog.text


@pytest.mark.parametrize(
    ("min_size", "size"), [((400, 200), (480, 360)), ((200, 150), (240, 180)), ((10, 10), (120, 90))]
)
def test_reduced_frame_matches_the_resized_full_frame(min_size, size, tmp_path):
    clip = PyAVClip(write_video(tmp_path / "a.mp4", IMAGES[40:41], size=(480, 360), colorspace="bt709"), indexed=False)
    _, pixels = next(clip.iterate_frames())
    reduced = pixels.with_min_size(*min_size)
    assert reduced.size == size
    expected = cv2.resize(pixels.to_rgb(), size, interpolation=cv2.INTER_AREA)
    assert np.abs(np.subtract(reduced.to_rgb(), expected, dtype=int)).mean() < 0.5
