"""Perfect detections score 100, or the file is refused with the cause."""

import json

import pytest
from PIL import Image
from support import run_command, run_rejected_command

from adaptdet import InputError
from adaptdet.io.labels import read_image_set, read_labels

PERSON = "1,-1,11,21,30,80,0.9,-1,-1,-1\n"


def compute_average_precision(capsys, directory, labels, detections=PERSON):
    (directory / "found.txt").write_text(detections)
    capsys.readouterr()
    run_command("evaluate", directory / "found.txt", "--labels", labels, "--json")
    return json.loads(capsys.readouterr().out)["average_precision"]


def write_coco_file(directory, *annotations):
    Image.new("RGB", (640, 480)).save(directory / "1.jpg")
    people = [{"image_id": 1, "category_id": 1} | item for item in ({"bbox": [10, 20, 30, 80]}, *annotations)]
    images = [{"id": 1, "file_name": "1.jpg", "width": 640, "height": 480}]
    document = {"images": images, "annotations": people, "categories": [{"id": 1, "name": "person"}]}
    (directory / "coco.json").write_text(json.dumps(document))
    return directory / "coco.json"


def test_cvat_class_list_selects_person_class(tmp_path, capsys):
    (tmp_path / "gt").mkdir()
    (tmp_path / "gt/labels.txt").write_text("car\nperson\n")
    (tmp_path / "gt/gt.txt").write_text("1,1,301,21,160,80,1,1,1.0\n1,2,11,21,30,80,1,2,1.0\n")
    assert compute_average_precision(capsys, tmp_path, tmp_path / "gt/gt.txt") == 100


def test_crowd_region_keeps_its_width(tmp_path, capsys):
    labels = write_coco_file(tmp_path, {"bbox": [300, 100, 200, 100], "iscrowd": 1})
    assert compute_average_precision(capsys, tmp_path, labels, PERSON + "1,-1,306,106,35,85,0.99,-1,-1,-1\n") == 100


def test_ignored_box_is_excluded_from_scoring_and_training(tmp_path, capsys):
    labels = write_coco_file(tmp_path, {"bbox": [300, 100, 40, 100], "ignore": 1})
    (still,) = read_image_set(labels)
    assert compute_average_precision(capsys, tmp_path, labels) == 100 and (len(still.boxes), len(still.ignored)) == (
        1,
        1,
    )


def test_ambiguous_thousands_separator_is_rejected(tmp_path):
    (tmp_path / "gt.csv").write_text("1;1;1.338;20,5;30;80;1;-1;-1;-1\n")
    with pytest.raises(InputError, match="thousands"):
        read_labels(tmp_path / "gt.csv")


def test_large_frame_number_allocates_no_memory(tmp_path, capsys):
    import tracemalloc

    (tmp_path / "gt.txt").write_text("1,1,11,21,30,80,1,-1,-1,-1\n49000000,1,11,21,30,80,1,-1,-1,-1\n")
    compute_average_precision(capsys, tmp_path, write_coco_file(tmp_path))
    tracemalloc.start()
    assert compute_average_precision(capsys, tmp_path, tmp_path / "gt.txt") == 50
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_classes_with_no_person_are_rejected(tmp_path, capsys):
    (tmp_path / "labels.txt").write_text("car\nbus\n")
    (tmp_path / "gt.txt").write_text("1,1,301,21,160,80,1,1,1.0\n")
    (tmp_path / "found.txt").write_text(PERSON)
    assert "car" in run_rejected_command(capsys, "evaluate", tmp_path / "found.txt", "--labels", tmp_path / "gt.txt")


@pytest.mark.parametrize("scene", ["cameras/lobby-overhead", "scenes/CAVIAR-corridor"])
def test_any_pose_protocol_matches_reference_scorer(data, scene, tmp_path, capsys):
    import subprocess
    import sys

    import numpy as np

    random = np.random.default_rng(0)
    rows = np.loadtxt(data / scene / "gt/gt.txt", delimiter=",")[:, :7]
    rows = np.concatenate([rows, rows[::3]])
    rows[:, 2:6] += random.normal(0, 0.12, (len(rows), 4)) * rows[:, [4, 5, 4, 5]]
    rows[:, 6] = random.random(len(rows))
    np.savetxt(file := tmp_path / "found.txt", rows, "%.5f", ",")
    options = ["--frames", "20:290", "--threshold", "0.3"]
    judge = [sys.executable, data.parent / "judge.py", data / scene, file, *options]
    expected = json.loads(subprocess.run(judge, capture_output=True, check=True).stdout)
    run_command("evaluate", file, "--labels", data / scene, "--rules", "any-pose", "--json", *options)
    figures = json.loads(capsys.readouterr().out)
    del expected["edge_boxes"]
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=0.02)


def test_coco_ap_is_100_for_perfect_boxes_and_lower_for_loose_ones(tmp_path, capsys):
    for row, expected in ((PERSON, (100, 100)), ("1,-1,11,21,30,58,0.9,-1,-1,-1\n", (50, 100))):
        (tmp_path / "found.txt").write_text(row)
        run_command(
            "evaluate", tmp_path / "found.txt", "--labels", write_coco_file(tmp_path), "--rules", "coco", "--json"
        )
        figures = json.loads(capsys.readouterr().out)
        assert (figures["coco_ap"], figures["coco_ap50"]) == expected
