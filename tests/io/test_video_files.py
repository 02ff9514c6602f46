import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptdet.io.video import open_video
from adaptdet_runtime.errors import InputError

COUNT = 60
BITS = 8
OPEN_GOP = {"x264-params": "keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
CLOSED_GOP = {"x264-params": "keyint=10:scenecut=0:bframes=3:b-adapt=0"}
KINDS = {
    "closed.mp4": ("libx264", CLOSED_GOP),
    "open.mp4": ("libx264", OPEN_GOP),
    "refresh.mp4": ("libx264", {"x264-params": "keyint=10:intra-refresh=1:bframes=0"}),
    "open.mkv": ("libx264", OPEN_GOP),
    "open.ts": ("libx264", OPEN_GOP),
    "mpeg2.ts": ("mpeg2video", {"g": "9", "bf": "2"}),
    "plain.avi": ("mpeg4", {"g": "10"}),
    "reordered.avi": ("libx264", CLOSED_GOP),
    "mpeg1.mpg": ("mpeg1video", {"g": "9", "bf": "2"}),
    "bare.h264": ("libx264", CLOSED_GOP),
}


def render_number(number):
    """The number in binary as stripes on the upper half, over a red lower half."""
    image = np.zeros((32, 64, 3), np.uint8)
    image[:16] = np.repeat([255 * (number >> bit & 1) for bit in range(BITS)], 8)[:, None]
    image[16:, :, 0] = 200
    return image


def decode_number(image):
    stripes = image[8, image.shape[1] // 16 :: image.shape[1] // 8, 1]
    return sum(int(level > 127) << bit for bit, level in enumerate(stripes))


def write(path, codec="libx264", options=CLOSED_GOP, times=range(COUNT), prepare=None, muxer=None):
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, 25, options=dict(options))
        stream.codec_context.width = 64
        stream.codec_context.height = 32
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(render_number(number))
            frame.pts = time
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_numbers(video):
    return [decode_number(frame.image) for frame in video]


def find_packet_spans(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return {name: write(directory / name, *kind) for name, kind in KINDS.items()}


@pytest.mark.parametrize("name", KINDS)
def test_random_access_matches_sequential_decoding(files, name, caplog):
    video = open_video(files[name])
    assert (video.length, video.width, video.height, video.fps) == (COUNT, 64, 32, 25)
    in_order = list(video)
    assert read_numbers(in_order) == list(range(COUNT))
    assert in_order[0].image[24, 30].tolist() == pytest.approx([200, 0, 0], abs=12)

    @settings(max_examples=12)
    @given(st.sets(st.integers(0, COUNT - 1), max_size=5))
    def check_frames(numbers):
        selected = list(video.select(numbers))
        assert [frame.number for frame in selected] == sorted(numbers)
        assert all(torch.equal(image, in_order[number].image) for number, image in selected)

    check_frames()
    assert not caplog.text


def test_seek_skips_intra_refresh_key_frames(tmp_path):
    video = open_video(write(tmp_path / "a.mp4", *KINDS["refresh.mp4"], times=range(200)))
    for numbers in ([42, 49, 91, 110, 198], [82, 108]):
        assert read_numbers(video.select(numbers)) == numbers


def test_opening_and_selecting_decode_little_of_long_file(tmp_path, monkeypatch):
    from adaptdet_runtime.video import pyav, stream

    path = write(tmp_path / "long.mp4", times=range(250))
    decoded = []
    decode = stream.decode_packets
    for module in (pyav, stream):
        monkeypatch.setattr(
            module, "decode_packets", lambda *args: (decoded.append(1) or frame for frame in decode(*args))
        )
    assert read_numbers(open_video(path).select([105, 204])) == [105, 204]
    assert len(decoded) < 70


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_gives_each_frame_once_and_mean_rate(tmp_path, name):
    video = open_video(write(tmp_path / name, times=np.cumsum([1, 3] * 15).tolist()))
    assert read_numbers(video) == list(range(30))
    assert read_numbers(video.select([17, 29])) == [17, 29]
    assert video.fps == pytest.approx(12.5, abs=0.3)


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [("a.mp4", "libx264", {"movflags": "faststart"}), ("a.mkv", "libx264", {}), ("a.avi", "mpeg4", {})],
)
def test_truncated_file_length_is_decodable_frame_count(tmp_path, caplog, name, codec, muxer):
    path = write(tmp_path / name, codec, {"bf": "0", "g": "10"}, muxer=muxer)
    start, size = find_packet_spans(path)[35]
    path.write_bytes(path.read_bytes()[: start + size // 2])
    video = open_video(path)
    assert len(video) in (35, 36)
    assert read_numbers(video)[:35] == list(range(35))
    assert "ends early" in caplog.text


def test_stream_starts_at_first_key_frame(files, tmp_path):
    path = tmp_path / "late.ts"
    path.write_bytes(files["open.ts"].read_bytes()[find_packet_spans(files["open.ts"])[3][0] :])
    video = open_video(path)
    assert read_numbers(video) == list(range(10, COUNT))
    assert read_numbers(video.select([25])) == [35]


def test_joined_recordings_whose_clock_restarts_keep_every_frame(files, tmp_path):
    (tmp_path / "joined.ts").write_bytes(files["mpeg2.ts"].read_bytes() * 2)
    assert read_numbers(open_video(tmp_path / "joined.ts")) == [*range(COUNT)] * 2


def test_corruption_preserves_later_frame_numbers(tmp_path, caplog):
    path = write(tmp_path / "a.mp4", options={"bf": "0", "g": "10"})
    data = bytearray(path.read_bytes())
    start, size = find_packet_spans(path)[29]
    data[start : start + size] = b"\xff" * size
    path.write_bytes(data)
    assert read_numbers(open_video(path)) == [*range(29), 28, *range(30, COUNT)]
    assert read_numbers(open_video(path).select([29, 45])) == [28, 45]
    assert "damaged at frame 30" in caplog.text


def test_mp4_edit_list_is_applied(tmp_path, caplog):
    video = open_video(write(tmp_path / "a.mp4", times=range(-4, 26)))
    assert read_numbers(video) == list(range(4, 30))
    assert not caplog.text


@pytest.mark.parametrize(
    ("matrix", "rotation"),
    [
        ((0, 1, -1, 0), lambda image: image.rot90(-1)),  # A phone held upright.
        ((0, -1, 1, 0), lambda image: image.rot90(1)),
        ((-1, 0, 0, -1), lambda image: image.rot90(2)),
        ((-1, 0, 0, 1), lambda image: image.flip(1)),
    ],
)
def test_rotation_tag_is_applied(files, tmp_path, matrix, rotation):
    data = bytearray(files["closed.mp4"].read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    (tmp_path / "turned.mp4").write_bytes(data)
    video = open_video(tmp_path / "turned.mp4")
    (plain,) = open_video(files["closed.mp4"]).select([5])
    (rotated,) = video.select([5])
    assert torch.equal(rotated.image, rotation(plain.image))
    assert rotated.image.shape == (video.height, video.width, 3)
    assert rotated.image.is_contiguous()


def set_pixel_aspect(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(2)


def test_pixel_aspect_ratio_is_applied(tmp_path):
    video = open_video(write(tmp_path / "a.mp4", prepare=set_pixel_aspect))
    assert (video.width, video.height) == (128, 32)
    assert read_numbers(video) == list(range(COUNT))


@pytest.mark.parametrize("name", ["12:30.mp4", "hall, été [1] #2 %d.MP4", "-x", "concat:a"])
def test_unusual_file_names_open(files, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(files["closed.mp4"].read_bytes())
    assert read_numbers(open_video(name).select([7])) == [7]


def test_non_utf8_metadata_opens(tmp_path):
    path = write(tmp_path / "a.avi", "mpeg4", {}, prepare=lambda stream: stream.container.metadata.update(title="cafe"))
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(open_video(path)) == COUNT


def test_clips_are_numbered_consecutively(files, tmp_path):
    for name in ("clip10.mp4", "clip2.mp4"):
        write(tmp_path / name, times=range(len(name)))
    for source in (tmp_path, [tmp_path / "clip2.mp4", str(tmp_path / "clip10.mp4")]):
        video = open_video(source)
        assert (video.length, video.recording.starts) == (19, (0, 9))
        assert [(number, decode_number(image)) for number, image in video.select([8, 9, 18])] == [
            (8, 8),
            (9, 0),
            (18, 9),
        ]


def test_fps_overrides_seqinfo_which_overrides_header(tmp_path):
    write(tmp_path / "video.mp4")
    (tmp_path / "seqinfo.ini").write_bytes(b"\xef\xbb\xbf[sequence]\r\nFRAMERATE = 7\r\n")
    assert [open_video(tmp_path).fps, open_video(tmp_path, fps=3).fps] == [7, 3]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.mp4", None, "does not exist"),
        ("empty.mp4", b"", "is empty"),
        ("noise.mp4", bytes(range(256)) * 9, "not a video"),
        ("gt.txt", b"1,1,10,10,20,50,1,-1,-1,-1\n" * 200, "no video|not a video"),
        ("sound.au", b".snd" + struct.pack(">5I", 24, 800, 1, 8000, 1) + bytes(800), "no video"),
        ("other.seq", bytes(2000), "not a Norpix"),
    ],
)
def test_non_video_file_is_rejected(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*({cause})"):
        open_video(tmp_path / name)


@pytest.mark.parametrize("name", ["closed.mp4", "plain.avi"])
def test_decord_gives_same_frames(files, name, monkeypatch):
    pytest.importorskip("decord")
    monkeypatch.setattr("adaptdet.io.decord._BATCH_PIXELS", 3 * 64 * 32)
    numbers = [0, 1, 8, 9, 10, 11, 22, 59]
    actual, reference = (open_video(files[name], reader=reader).select(numbers) for reader in ("pyav", "decord"))
    for first, second in zip(actual, reference, strict=True):
        torch.testing.assert_close(first.image, second.image, atol=3, rtol=0)


def test_decord_rejects_unsupported_files(files, tmp_path):
    pytest.importorskip("decord")
    trimmed = write(tmp_path / "a.mp4", times=range(-4, 26))
    wide = write(tmp_path / "b.mp4", prepare=set_pixel_aspect)
    for path in (files["open.ts"], files["open.mkv"], files["mpeg1.mpg"], trimmed, wide):
        with pytest.raises(InputError, match="Use reader=pyav"):
            open_video(path, reader="decord")
