import json
import re

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adaptdet.boxes import Detections
from adaptdet.io.labels import (
    Labels,
    parsing,
    read_detections,
    read_image_set,
    read_labels,
    write_coco,
    write_detections,
    write_image_set,
    write_labels,
    write_yolo,
)
from adaptdet.io.video import open_video
from adaptdet_runtime.errors import InputError

BOX = [10.0, 20.0, 40.0, 80.0]  # In the second of three frames of 200x100.
CORNERS = 'xtl="10" ytl="20" xbr="40" ybr="80"'
COCO = {
    "images": [{"id": 70, "file_name": "f10.png"}, {"id": 5, "file_name": "f8.png"}, {"id": 0, "file_name": "f9.png"}],
    "categories": [{"id": 1, "name": "car"}, {"id": 4, "name": "Person"}],
    "annotations": [
        {"image_id": 0, "category_id": 4, "bbox": [10, 20, 30, 60]},
        {"image_id": 0, "category_id": 1, "bbox": [0, 0, 9, 9]},
    ],
}
ONE_BOX = {
    "mot15.txt": "2,1,11,21,30,60,1,7,7,7\n",
    "mot17.txt": "2,1,11,21,30,60,1,1,1\n2,2,1,1,9,9,1,3,1\n",
    "classes.txt": "2,1,11,21,30,60,1,1\n2,2,1,1,9,9,1,3\n",
    "bare.csv": "2,1,11,21,30,60",
    "eth.idl": '"left/f8.png";\n"left/f9.png": (40, 20, 10, 80):-1;\n"left/f10.png":.\n',
    "caviar.xml": '<dataset><frame number="1"><objectlist><object id="0"><box xc="26" yc="51" w="30" h="60"/></object>'
    '</objectlist><grouplist><group id="0"><box xc="9" yc="9" w="9" h="9"/></group></grouplist></frame></dataset>',
    "cvat-video.XML": f'<annotations><track label="Pedestrian"><box frame="1" outside="0" {CORNERS}/>'
    f'<box frame="2" outside="1" {CORNERS}/></track><track label="car"><box frame="0" {CORNERS}/></track>'
    "</annotations>",
    "cvat-images.xml": f'<annotations><image id="0" name="f10.png"/><image id="1" name="f8.png"/><image id="2" '
    f'name="f9.png"><box label="person" {CORNERS}/><polygon label="car"/></image></annotations>',
    "coco.json": json.dumps(COCO),
}
MOT = "1,1,11.5,21.25,30,60,1,-1,-1,-1\n2,7,1201,5,30.5,61,0,-1,-1,-1\n"
HEADER = "Frame,ID,bb_left,bb_top,bb_width,bb_height,Conf,x,y,z\n"


@pytest.fixture
def video(tmp_path):
    (tmp_path / "images").mkdir()
    for number in (8, 9, 10):
        Image.new("L", (200, 100)).save(tmp_path / "images" / f"f{number}.png")
    return open_video(tmp_path / "images", fps=10)


def write_label_file(directory, name, content):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def get_columns(labels):
    return labels.boxes.tolist(), labels.frames.tolist(), labels.tracks.tolist(), labels.ignored.tolist()


@pytest.mark.parametrize("name", ONE_BOX)
def test_each_format_reads_same_box(tmp_path, video, name):
    for content in (ONE_BOX[name], "\ufeff" + ONE_BOX[name].replace("\n", "\r\n")):
        for known in (None, video):
            labels = read_labels(write_label_file(tmp_path, name, content), known)
            assert (labels.boxes.tolist(), labels.frames.tolist(), labels.ignored.tolist()) == ([BOX], [1], [False])


@pytest.mark.parametrize(("name", "classes"), [("classes.txt", "car\nperson\n"), ("data.yaml", "names: [car, person]")])
def test_yolo_reads_same_box(tmp_path, video, name, classes):
    write_label_file(tmp_path, "labels/f9.txt", "1 0.125 0.5 0.15 0.6\n0 0.5 0.5 0.1 0.1\n")
    write_label_file(tmp_path, name, classes)
    for labels in (read_labels(tmp_path), read_labels(tmp_path / "labels", video)):
        assert (labels.boxes.tolist(), labels.frames.tolist(), list(labels.numbers)) == ([BOX], [1], [0, 1, 2])


def test_vbb_reads_same_box(tmp_path):
    fields = [(name, object) for name in ("id", "pos", "posv")]
    frames = np.empty((1, 3), object)
    frames[0, 0] = np.empty((0, 0))
    frames[0, 1] = np.array([(1, [11, 21, 30, 60], [11, 21, 30, 15])], fields)
    frames[0, 2] = np.array([(2, [1, 1, 9, 9], [0] * 4), (3, [1, 1, 9, 9], [0] * 4)], fields)
    classes = np.array(["person", "people", "car"], object)
    scipy.io.savemat(tmp_path / "a.vbb", {"A": {"nFrame": 3, "objLists": frames, "objLbl": classes}})
    labels = read_labels(tmp_path / "a.vbb")
    assert get_columns(labels) == ([BOX, [0, 0, 9, 9]], [1, 2], [0, 1], [False, True])
    assert (labels.visibility.tolist(), labels.numbers) == ([0.25, np.inf], range(3))


@pytest.mark.parametrize(
    "text",
    [
        *(MOT.replace(",", mark) for mark in (";", "\t", " ", "   ", ", ", "|", " ; ")),
        *(MOT.replace("\n", end) for end in ("\r\n", "\r", ",\n", "\n\n", "\n,,,,\n")),
        MOT.replace(",", ";").replace(".", ","),
        re.sub(r"[^,\n]+", r'"\g<0>"', HEADER + MOT),
        HEADER.upper() + MOT,
        f"# {HEADER}{MOT}# end\n",
        f"Lobby camera\n\n{HEADER}{MOT}",
        HEADER.replace("z", "note") + MOT.replace("-1\n", "seen\n"),
        "id,frame,w,h,x,y,flag\n1,1,30,60,11.5,21.25,1\n7,2,30.5,61,1201,5,0\n",
    ],
)
def test_mot_variants_read_identically(tmp_path, text):
    expected = [[10.5, 20.25, 40.5, 80.25], [1200, 4, 1230.5, 65]], [0, 1], [0, 6], [False, True]
    assert get_columns(read_labels(write_label_file(tmp_path, "gt.txt", text))) == expected


@pytest.mark.parametrize("text", ["", "\n", HEADER])
def test_empty_file_reads_as_empty_table(tmp_path, text):
    path = write_label_file(tmp_path, "a.txt", text)
    for table in (read_labels(path), read_detections(path)):
        assert (table.boxes.shape, table.boxes.dtype, table.frames.dtype) == ((0, 4), torch.float32, torch.int64)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "0,1,1,1,9,9,1\n5,1,1,1,9,9,1", "frames 0 to 5.*counts from 1"),
        ("a.txt", "1700000000,1,1,1,9,9,1", "timestamps"),
        ("a.txt", "2,1,1,1,9,9,1\n4,1,1,1,9,9,1", "frames 2 to 4.*video has frames 1 to 3"),
        ("a.txt", MOT + "3,1,1,1", "line 3 has 4 columns"),
        ("a.txt", MOT.replace("1201", "nan"), "line 2 has 'nan'"),
        ("a.txt", MOT + "#REF!" + MOT[1:], "line 3 has '#REF!'"),
        ("a.txt", "x" + MOT, "line 1 has 'x1'"),
        ("a.txt", "1;1;1,201;1;9;9;1", "1,201 on line 1 may mark thousands"),
        ("a.txt", "frame,id,x1,y1,x2,y2,flag\n1,1,5,5,9,9,1", "does not name"),
        ("a.txt", "1,1,1,1,-9,9,1", "negative"),
        ("a.txt", "1,-1,1,1,9,9,0.73", "detections"),
        ("a.txt", "0 0.5 0.5 0.1 0.1", "5 columns"),
        ("a.txt", MOT.encode("utf-16"), "UTF-8"),
        ("a.txt", "Some notes", "no rows of numbers"),
        ("a.idl", '"f8.png": (1, 2, 3);', "line 1"),
        ("a.xml", "<dataset><frame", "not PETS"),
        ("a.xml", "<html/>", "<html>"),
        ("a.xml", "<a>" * 99, "64 levels"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
        ("a.json", "[" * 100_000, "not COCO"),
        ("a.json", "{}", "'images' is missing"),
        ("a.json", json.dumps(COCO).replace("Person", "walker"), "only 'car', 'walker'"),
        ("a.json", json.dumps(COCO).replace("f10", "f11"), "f11, which images does not have"),
        ("a.vbb", b"", "not a Caltech"),
        ("a.vbb", bytes(range(256)), "not a Caltech"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_malformed_file_raises_one_line_error(tmp_path, video, name, content, cause):
    with pytest.raises(InputError, match=f"^[^\n]*{name}[^\n]*{cause}[^\n]*$"):
        read_labels(write_label_file(tmp_path, name, content), video)


def test_missing_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        read_labels(tmp_path / "a.txt")
    monkeypatch.setattr(parsing, "MAX_DOCUMENT_BYTES", 10)
    with pytest.raises(InputError, match="past the limit"):
        read_labels(write_label_file(tmp_path, "a.json", ONE_BOX["coco.json"]))


def test_partial_image_labels_map_to_video_frames(tmp_path):
    video = open_video(np.zeros((60, 8, 8, 3), np.uint8), fps=1)
    text = ONE_BOX["coco.json"]
    with pytest.raises(InputError, match="do not say which of the 60 frames"):
        read_labels(write_label_file(tmp_path, "a.json", text), video)
    labels = read_labels(write_label_file(tmp_path, "a.json", text.replace("f8", "f0")), video)
    assert (labels.frames.tolist(), labels.numbers) == ([9], [0, 9, 10])


def test_first_and_last_frame_count_from_one_on_disk(tmp_path):
    write_detections(
        tmp_path / "a.txt", Detections.of(torch.tensor([BOX, BOX]), torch.tensor([0.1, -2]), torch.tensor([0, 9]))
    )
    assert (
        tmp_path / "a.txt"
    ).read_text() == "1,-1,11.0,21.0,30.0,60.0,0.1,-1,-1,-1\n10,-1,11.0,21.0,30.0,60.0,-2.0,-1,-1,-1\n"


@given(seed=st.integers(0, 999), count=st.integers(0, 30), visibility=st.booleans())
def test_mot_round_trip(tmp_path_factory, seed, count, visibility):
    path = tmp_path_factory.getbasetemp() / "round trip.txt"
    random = np.random.default_rng(seed)
    boxes = torch.tensor(np.sort(random.integers(-9000, 4_000_000, (count, 2, 2)), 1).reshape(-1, 4) / 1000).float()
    frames = torch.tensor(random.integers(0, 99, count))
    tracks = torch.tensor(random.integers(-1, 5, count))
    scores = torch.tensor(random.normal(size=count) * 10.0 ** random.integers(-9, 9)).float()
    write_detections(path, detections := Detections(boxes, scores, frames, tracks))
    torch.testing.assert_close(vars(read_detections(path)), vars(detections), atol=0, rtol=0)

    labels = Labels(boxes, frames, tracks, scores > 0, torch.tensor(random.random(count)) if visibility else None)
    write_labels(path, labels)
    assert get_columns(read_labels(path)) == get_columns(labels)
    if visibility and count:
        assert torch.equal(read_labels(path).visibility, labels.visibility)


@pytest.mark.parametrize("named", [True, False])
def test_coco_and_yolo_round_trips(tmp_path, video, named):
    video = video if named else open_video([frame.image for frame in video], fps=10)
    boxes = torch.tensor([BOX, [150, 50, 230, 90], [0, 0, 50, 50]])
    labels = Labels(boxes, torch.tensor([0, 2, 2]), torch.tensor([4, -1, 0]), torch.tensor([False, False, True]))
    write_coco(tmp_path / "a.json", labels, video)
    assert get_columns(read_labels(tmp_path / "a.json", video)) == get_columns(labels)

    write_yolo(tmp_path / "yolo", labels, video)
    yolo = read_labels(tmp_path / "yolo", video)
    torch.testing.assert_close(yolo.boxes, torch.tensor([BOX, [150, 50, 200, 90]]))
    assert yolo.frames.tolist() == [0, 2]
    with pytest.raises(InputError, match="already exists"):
        write_yolo(tmp_path / "yolo", Detections.empty(), video)


def test_empty_detections_export(tmp_path, video):
    write_coco(tmp_path / "a.json", Detections.empty(), video)
    write_yolo(tmp_path / "yolo", Detections.empty(), video, scores=True)
    for labels in (read_labels(tmp_path / "a.json", video), read_labels(tmp_path / "yolo", video)):
        assert (len(labels), list(labels.numbers)) == (0, [0, 1, 2])


def test_image_set_is_written_atomically(tmp_path):
    samples = [
        (torch.zeros(100, 200, 3, dtype=torch.uint8), torch.tensor([BOX])),
        (np.zeros((9, 9), np.uint8), torch.empty(0, 4)),
    ]
    with pytest.raises(InputError):
        write_image_set(tmp_path / "set", [*samples, (None, None)])
    assert not list(tmp_path.iterdir())
    assert write_image_set(tmp_path / "set", samples) == 2
    assert [image.boxes.tolist() for image in read_image_set(tmp_path / "set" / "coco.json")] == [[BOX], []]
    assert read_labels(tmp_path / "set").boxes.tolist() == [BOX]


def test_image_set_separates_crowds_and_validates_paths(tmp_path, video):
    crowd = {"image_id": 5, "category_id": 4, "bbox": [0, 0, 9, 9], "iscrowd": 1}
    path = write_label_file(tmp_path, "a.json", json.dumps(COCO | {"annotations": [*COCO["annotations"], crowd]}))
    found = [(image.path.name, len(image.boxes), len(image.ignored)) for image in read_image_set(path)]
    assert found == [("f10.png", 0, 0), ("f8.png", 0, 1), ("f9.png", 1, 0)]
    (tmp_path / "images" / "f8.png").unlink()
    with pytest.raises(InputError, match=r"lists the image f8\.png"):
        read_image_set(path)


@pytest.mark.parametrize(
    ("name", "people", "frames"),
    [
        ("formats/bahnhof-annot.idl", 7698, 999),
        ("formats/MOT17-02", 18581, 600),
        ("formats/cvat-video.xml", 350, 210),
        ("scenes/PETS09-S2L1", 4650 - 174, 795),
        ("scenes/ETH-Sunnyday", 1901 - 43, 354),
        ("scenes/TUD-Stadtmitte", 1156, 179),
    ],
)
def test_real_files_have_expected_box_counts(data, name, people, frames):
    labels = read_labels(data / name)
    assert (int((~labels.ignored).sum()), len(labels.numbers)) == (people, frames)


@pytest.mark.parametrize(("scene", "count"), [("PETS09-S2L2", 10292), ("CAVIAR-corridor", 1401), ("CAVIAR-front", 438)])
def test_real_xml_agrees_with_its_mot_copy(data, scene, count):
    directory = data / "scenes" / scene
    xml, mot = (
        labels[(labels.frames * 1000 + labels.tracks).argsort()]
        for labels in map(read_labels, (*directory.glob("gt/*.xml"), directory))
    )
    assert len(xml) == count
    assert get_columns(xml)[1:] == get_columns(mot)[1:]
    torch.testing.assert_close(xml.boxes, mot.boxes, atol=0.011, rtol=0)


def test_three_real_formats_agree(data):
    directory = data / "formats" / "voc100"
    sizes = {
        image["file_name"]: (image["width"], image["height"])
        for image in json.loads((directory / "coco.json").read_text())["images"]
    }
    tables = [read_labels(directory / name, sizes=sizes) for name in ("coco.json", "cvat-images.xml", "yolo")]
    coco, *others = (labels[labels.frames.argsort(stable=True)] for labels in tables)
    assert len(coco) == 91
    for labels in others:
        torch.testing.assert_close((labels.boxes, labels.frames), (coco.boxes, coco.frames), atol=0.001, rtol=0)


@pytest.mark.parametrize(("frame_count", "expected_frames"), [(3, [0, 1, 2]), (4, [1, 2, 3])])
def test_idl_without_image_zero_is_aligned_with_video_file(tmp_path, frame_count, expected_frames):
    lines = [f'"left/image_{number:08d}_0.png": (1, 2, 5, 9)' for number in (1, 2, 3)]
    (tmp_path / "labels.idl").write_text(";\n".join(lines) + ".\n")
    video = open_video(torch.zeros(frame_count, 12, 16, 3, dtype=torch.uint8), fps=14)
    assert read_labels(tmp_path / "labels.idl", video).frames.tolist() == expected_frames
