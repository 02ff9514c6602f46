import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adaptdet.io import memory_clips
from adaptdet.io.images import as_image, read_image
from adaptdet.io.video import Video, open_video
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.video import images

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def make_uniform_frames(count):
    return np.broadcast_to(np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 6, 8, 3))


def read_grey_levels(video):
    return [int(frame.image[0, 0, 0]) for frame in video]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("given_as", "expected"),
    [
        (RGB[..., ::-1], RGB[..., ::-1]),
        (np.frombuffer(RGB.tobytes(), np.uint8).reshape(RGB.shape), RGB),
        (np.dstack([RGB, RGB[..., 0]]), RGB),
        (RGB[..., 0], RGB[..., [0, 0, 0]]),
        (torch.tensor(RGB).transpose(0, 1), RGB.swapaxes(0, 1)),
        (Image.fromarray(RGB), RGB),
        (Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), RGB[..., [0, 0, 0]]),
    ],
)
def test_as_image_converts_supported_inputs(given_as, expected):
    image = as_image(given_as)
    assert image.is_contiguous()
    np.testing.assert_array_equal(image.numpy(), expected, strict=True)


def test_as_image_keeps_device():
    assert as_image(torch.empty(6, 8, dtype=torch.uint8, device="meta")).is_meta


@pytest.mark.parametrize(
    ("image", "cause"),
    [(RGB / 255, "uint8"), (RGB.transpose(2, 0, 1), "channels last"), (RGB[:0], "shape"), (None, "NoneType")],
)
def test_ambiguous_image_is_rejected(image, cause):
    with pytest.raises(InputError, match=cause):
        as_image(image)


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, list, iter, lambda frames: frames[..., 0]])
def test_frames_from_python_can_be_read_again(form):
    video = open_video(form(make_uniform_frames(5)), fps=10)
    assert (len(video), video.width, video.height, video.fps) == (5, 8, 6, 10)
    assert read_grey_levels(video) == read_grey_levels(video) == [0, 1, 2, 3, 4]
    assert video.compute_fingerprint() == open_video(make_uniform_frames(5), fps=3).compute_fingerprint()


def test_iterator_may_reuse_its_buffer():
    buffer = np.zeros((6, 8, 3), np.uint8)
    assert read_grey_levels(open_video((np.add(buffer, 1, out=buffer) for _ in range(3)), fps=1)) == [1, 2, 3]


def test_infinite_iterator_is_rejected_at_size_limit(monkeypatch):
    monkeypatch.setattr(memory_clips, "MAX_SPOOLED_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        open_video(RGB for _ in iter(int, 1))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_selections_keep_their_numbers_across_clips(lengths, data):
    starts = np.cumsum(lengths).tolist()
    video = open_video(np.split(make_uniform_frames(starts[-1]), starts[:-1]), fps=5)
    assert video.recording.starts[1:] == tuple(starts[:-1])
    numbers = data.draw(st.lists(st.integers(0, starts[-1] - 1)) | st.just(range(0, starts[-1], 2)))
    selected = video.select(numbers)
    assert (
        [frame.number for frame in selected]
        == read_grey_levels(selected)
        == list(selected.numbers)
        == sorted(set(numbers))
    )
    assert (selected.compute_fingerprint() == video.compute_fingerprint()) == (len(selected) == video.length)

    count = data.draw(st.integers(2, 30))
    spread = selected.spread(count)
    assert len(spread) == min(count, len(selected))
    assert {*selected.numbers[:1], *selected.numbers[-1:]} <= set(spread.numbers) <= set(numbers)


def test_function_video_renders_only_requested_frames():
    rendered_numbers = []
    video = Video.from_function(lambda number: rendered_numbers.append(number) or RGB, 1000, 10, "drawn", "seed 0")
    assert len(list(video.select(torch.tensor([900, 7])))) == 2
    assert (
        video.compute_fingerprint()
        != Video.from_function(lambda _: RGB, 1000, 10, "drawn", "seed 1").compute_fingerprint()
    )
    assert rendered_numbers == [0, 7, 900]


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda: open_video(RGB), "frames, height, width"),
        (lambda: open_video([]), "no frames"),
        (lambda: open_video(iter([])), "no frames"),
        (lambda: open_video(0), "must be a path"),
        (lambda: open_video([RGB], fps=0), "fps"),
        (lambda: open_video([RGB], reader="opencv"), "pyav or decord"),
        (lambda: open_video([[RGB], [RGB[:5]]]), "one camera"),
        (lambda: list(open_video([RGB, RGB[:5]])), "Frame 2 .* 8x5"),
        (lambda: open_video([RGB]).select([1]), "has frames 1 to 1"),
        (lambda: open_video("rtsp://user:secret@127.0.0.1/a"), "^(?!.*secret).*not an address"),
    ],
)
def test_invalid_sources_are_rejected(operation, cause):
    with pytest.raises(InputError, match=cause):
        operation()


def test_directory_with_mixed_files_opens_in_natural_order(tmp_path, caplog):
    for name, mode, level in [
        ("f1.JPG", "L", 10),
        ("F2.png", "RGBA", 20),
        ("f10.jpeg", "CMYK", 30),
        ("f11.bmp", "RGB", 40),
    ]:
        Image.new("RGB", (8, 6), (level,) * 3).convert(mode).save(tmp_path / name)
    for name in ("._f1.JPG", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_bytes(b"not an image")
    video = open_video(tmp_path)
    assert read_grey_levels(video) == pytest.approx([10, 20, 30, 40], abs=2)
    assert "no frame rate" in caplog.text

    before = video.compute_fingerprint()
    Image.new("RGB", (8, 6)).save(tmp_path / "f11.bmp")
    assert open_video(tmp_path).compute_fingerprint() != before


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.rot90(RGB, -1))
    assert (
        (open_video(tmp_path).width, open_video(tmp_path).height)
        == images.read_upright_size(tmp_path / "a.png")
        == (6, 8)
    )


def test_bad_directories_are_rejected_on_opening(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no images or videos"):
        open_video(tmp_path)
    Image.new("L", (8, 6)).save(tmp_path / "a.png")
    Image.new("L", (9, 6)).save(tmp_path / "b.png")
    with pytest.raises(InputError, match=r"b\.png is 9x6"):
        open_video(tmp_path)
    (tmp_path / "b.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"b\.png is not an image"):
        open_video(tmp_path)
    monkeypatch.setattr(images, "MAX_FRAME_PIXELS", 47)
    with pytest.raises(InputError, match="8x6, past the limit"):
        open_video(tmp_path)


def test_motchallenge_sequence_reads_seqinfo(tmp_path, caplog):
    (tmp_path / "img1").mkdir()
    Image.fromarray(RGB).save(tmp_path / "img1" / "000001.png")
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nframeRate=14\nseqLength=2\n")
    assert open_video(tmp_path).fps == open_video(tmp_path / "img1").fps == 14
    assert "seqinfo.ini says 2" in caplog.text
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nframeRate=fast\n")
    with pytest.raises(InputError, match=r"seqinfo\.ini.*fast"):
        open_video(tmp_path)


def build_norpix_file(kind, header_count, body, stride=0):
    header = bytearray(b"\xed\xfe".ljust(1024, b"\0"))
    struct.pack_into("<9Id", header, 548, 8, 6, 24, 8, RGB.size, kind, header_count, 0, stride, 30)
    return bytes(header) + body


@pytest.mark.parametrize("header_count", [0, 3, 9])
@pytest.mark.parametrize("layout", ["png", "padded png", "raw"])
def test_norpix_layouts_decode(tmp_path, caplog, layout, header_count):
    frames = [RGB // (number + 1) for number in range(4)]
    records = []
    for frame in frames:
        Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
        record = struct.pack("<I", file.tell() + 4) + file.getvalue() + b"\1" * 8 + bytes(8 * ("padded" in layout))
        records.append(frame[..., ::-1].tobytes().ljust(160, b"\1") if layout == "raw" else record)
    (tmp_path / "a.seq").write_bytes(
        build_norpix_file(200 if layout == "raw" else 2, header_count, b"".join(records)[:-40], 160)
    )
    video = open_video(tmp_path / "a.seq")
    np.testing.assert_array_equal([frame.image.numpy() for frame in video], frames[:3])
    assert (video.fps, "ends early" in caplog.text) == (30, header_count == 9)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scenes/PETS09-S2L2", (436, 768, 576, 7)),
        ("scenes/PETS09-S2L1", (795, 768, 576, 7)),
        ("scenes/ETH-Sunnyday", (354, 640, 480, 14)),
        ("scenes/TUD-Stadtmitte", (179, 640, 480, 25)),
        ("scenes/CAVIAR-corridor", (295, 384, 288, 25)),
        ("scenes/CAVIAR-front", (295, 384, 288, 25)),
        ("scenes/CAVIAR-front/unlabelled", (383 + 390, 384, 288, 25)),
        ("formats/peds30.seq", (30, 640, 480, pytest.approx(30, abs=1))),
    ],
)
def test_real_videos_have_expected_properties(data, name, expected, caplog):
    video = open_video(data / name)
    assert (len(video), video.width, video.height, video.fps) == expected
    assert [frame.number for frame in video.spread(2)] == [0, len(video) - 1]
    assert not caplog.text
