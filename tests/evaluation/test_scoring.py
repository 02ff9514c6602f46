import importlib.util
import json
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet.boxes import Detections, set_aspect_ratio
from adaptdet.evaluation import Protocol, best_overlaps, caltech, evaluate, evaluate_caltech, evaluate_image_set
from adaptdet.io.labels import (
    Labels,
    read_detections,
    read_labels,
    write_coco,
    write_detections,
    write_image_set,
    write_labels,
)
from adaptdet.io.labels.table import to_xywh
from adaptdet.io.video import open_video
from adaptdet_runtime.errors import InputError
from adaptdet_runtime.geometry import compute_iou

FRAME_COUNT = 12


def make_box(x, height=100, y=10):
    return [x, y, x + 0.41 * height, y + height]


def make_labels(*boxes, ignored=(), frame=0, **fields):
    frames = torch.full((len(boxes),), frame)
    is_ignored = torch.tensor([row in ignored for row in range(len(boxes))])
    return Labels(torch.tensor(boxes), frames, torch.zeros_like(frames), is_ignored, **fields)


def make_detections(*boxes, frame=0):
    """Give the boxes descending scores."""
    return Detections.of(torch.tensor(boxes), -torch.arange(len(boxes)), frame)


def make_crowded_scene(seed, grid=None):
    """Generate overlapping labels and noisy detections. On a `grid`, scores and overlaps tie and equal the limits."""
    generator = np.random.default_rng(seed)
    count = 60
    label_xywh = generator.uniform([0, 0, 15, 35], [150, 40, 60, 110], (count, 4))
    frames = generator.integers(0, FRAME_COUNT, count)
    rows = generator.integers(0, count, 3 * count)
    detection_xywh = label_xywh[rows] + generator.normal(0, 5, (len(rows), 4))
    scores = generator.normal(size=len(rows))

    def to_corners(xywh):
        xywh = (xywh / grid).round() * grid if grid else xywh
        return torch.tensor(np.hstack([xywh[:, :2], xywh[:, :2] + abs(xywh[:, 2:])])).float()

    is_ignored = torch.tensor(generator.random(count) < 0.2)
    labels = Labels(to_corners(label_xywh), torch.tensor(frames), torch.arange(count), is_ignored)
    scores = torch.tensor(scores.round(1) if grid else scores)
    return Detections.of(to_corners(detection_xywh), scores, torch.tensor(frames[rows])), labels


@pytest.fixture(scope="module")
def reference_scorer(data):
    if not (data.parent / "referee.py").exists():
        pytest.skip("needs the independent scorer")
    spec = importlib.util.spec_from_file_location("referee", data.parent / "referee.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_curve_matches_manual_calculation():
    labels = make_labels(make_box(0), make_box(100), make_box(200), make_box(300), annotated=range(10))
    evaluation = evaluate(
        make_detections(make_box(0), make_box(1), make_box(100), make_box(500), make_box(200)), labels
    )
    np.testing.assert_allclose(evaluation.fppi, [0, 0.1, 0.1, 0.2, 0.2])
    np.testing.assert_allclose(evaluation.miss, [0.75, 0.75, 0.5, 0.5, 0.25])
    assert evaluation.miss_rate == pytest.approx(100 * (0.75**4 * 0.5**2 * 0.25**3) ** (1 / 9))
    assert evaluation.average_precision == pytest.approx(100 * (1 + 2 / 3 + 3 / 5) / 4)
    assert (evaluation.miss_at_1_fppi, evaluation.recall_at_precision_90, evaluation.people, evaluation.frames) == (
        25,
        25,
        4,
        10,
    )
    assert "at least 50 px" in evaluation.subset


def test_ignore_region_absorbs_detections_but_not_matches():
    labels = make_labels(make_box(0, 400), make_box(20), ignored=[0])
    evaluation = evaluate(make_detections(make_box(90), make_box(91), make_box(20), make_box(500, 39)), labels)
    assert (evaluation.recall.tolist(), evaluation.fppi.tolist()) == ([1], [0])


def test_empty_detections_miss_all_and_empty_labels_raise():
    assert evaluate(Detections.empty(), make_labels(make_box(0))).figures()["miss_rate"] == 100
    for labels in (make_labels(make_box(0, 49)), make_labels(make_box(0))[:0]):
        with pytest.raises(InputError, match="no miss rate"):
            evaluate(make_detections(make_box(0)), labels)


@given(
    seed=st.integers(0, 9999),
    grid=st.sampled_from([None, 1, 10]),
    has_classes=st.booleans(),
    min_height=st.sampled_from([30, 50]),
)
def test_memory_and_file_metrics_match_reference_scorer(
    reference_scorer, tmp_path_factory, seed, grid, has_classes, min_height
):
    directory = tmp_path_factory.getbasetemp()
    detections, labels = make_crowded_scene(seed, grid)
    write_detections(directory / "det.txt", detections)
    write_labels(directory / "gt.txt", labels)
    rows = np.loadtxt(directory / "gt.txt", delimiter=",")
    boxes = np.loadtxt(directory / "det.txt", delimiter=",")
    if has_classes:
        generator = np.random.default_rng(seed)
        rows = np.column_stack(
            [rows[:, :7], generator.choice([1] * 8 + [2, 3, 7, 13], 60), generator.choice([0.6, 0.65, 1], 60)]
        )
        np.savetxt(directory / "gt.txt", rows, delimiter=",")
    step = 1 + seed % 2
    expected = reference_scorer.score(rows, boxes, range(1, FRAME_COUNT + 1, step), min_height) | {
        "frames": FRAME_COUNT // step
    }
    labels = read_labels(directory / "gt.txt")
    for scored_detections in (detections, read_detections(directory / "det.txt")):
        assert evaluate(scored_detections, labels, range(0, FRAME_COUNT, step), min_height).figures() == expected


@pytest.mark.parametrize("scene", ["PETS09-S2L1", "ETH-Sunnyday", "TUD-Stadtmitte"])
def test_real_detections_match_reference_scorer(data, reference_scorer, scene):
    paths = data / "scenes" / scene / "gt/gt.txt", data / "scenes" / scene / "det/det.txt"
    evaluation = evaluate(read_detections(paths[1]), read_labels(paths[0]))
    expected = reference_scorer.score(
        *(np.loadtxt(path, delimiter=",") for path in paths), range(1, evaluation.frames + 1)
    )
    assert evaluation.figures() == expected | {"frames": evaluation.frames}


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_agrees_with_pycocotools(tmp_path, seed):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    detections, labels = make_crowded_scene(seed)
    for boxes in (detections.boxes, labels.boxes):
        boxes.copy_(set_aspect_ratio(boxes))
    video = open_video(np.zeros((FRAME_COUNT, 8, 8, 3), np.uint8), fps=1)
    write_coco(tmp_path / "gt.json", labels, video)
    write_coco(tmp_path / "detections.json", detections, video)
    coco_labels = COCO(tmp_path / "gt.json")
    scorer = COCOeval(
        coco_labels, coco_labels.loadRes(json.loads((tmp_path / "detections.json").read_text())["annotations"]), "bbox"
    )
    person_count = int((~labels.ignored).sum())
    # One recall point within each step of the curve makes COCO's sampled mean the exact area.
    scorer.params.iouThrs = np.array([0.5])
    scorer.params.recThrs = (np.arange(person_count) + 0.5) / person_count
    scorer.evaluate()
    scorer.accumulate()
    expected = 100 * scorer.eval["precision"][0, :, 0, 0, -1].mean()
    assert evaluate(detections, labels, range(FRAME_COUNT), min_height=0).average_precision == pytest.approx(expected)


@given(st.integers(0, 999))
def test_best_overlaps_match_brute_force(seed):
    detections, labels = make_crowded_scene(seed)
    labels = labels[labels.frames != 3]
    overlaps = compute_iou(set_aspect_ratio(detections.boxes)[:, None], set_aspect_ratio(labels.boxes))
    expected = (overlaps * (detections.frames[:, None] == labels.frames)).amax(1)
    torch.testing.assert_close(best_overlaps(detections, labels), expected, atol=1e-3, rtol=0)


def test_image_set_counts_empty_images(tmp_path):
    images = [torch.full((120, 120, 3), level, dtype=torch.uint8) for level in (0, 100, 200)]
    write_image_set(
        tmp_path / "set", zip(images, torch.tensor([make_box(0), make_box(60)]).split([1, 1, 0]), strict=True)
    )
    evaluation = evaluate_image_set(
        lambda image: make_detections(make_box(0.6 * image[0, 0, 0].item())), tmp_path / "set/coco.json"
    )
    assert (evaluation.people, evaluation.frames, evaluation.recall[-1], evaluation.fppi[-1]) == (2, 3, 1, 1 / 3)


def test_caltech_protocol_applies_border_and_frame_step():
    labels = make_labels(make_box(100), make_box(0), [300, 10, 600, 110], ignored=[2], frame=29, annotated=range(65))
    detections = make_detections(make_box(310), make_box(0), make_box(100), frame=29)
    out_of_range = make_detections(make_box(400), frame=89)  # Would be frame 29 of the next video.
    evaluation = evaluate_caltech(
        {"a": Detections.cat([detections, out_of_range]), "b": Detections.empty()}, {"a": labels, "b": labels}
    )
    assert (evaluation.people, evaluation.frames, evaluation.recall.tolist()) == (2, 4, [0.5])
    assert evaluate(detections, labels).recall.tolist() == [0, 0.5, 1]


def test_caltech_tie_matches_later_label():
    labels = make_labels(make_box(0), make_box(20))
    detections = make_detections(make_box(10), make_box(0))
    assert [Protocol(later_wins_ties=later).evaluate(detections, labels).recall[-1] for later in (False, True)] == [
        0.5,
        1,
    ]


def test_caltech_reproduces_published_miss_rates(data, tmp_path):
    for archive in (data / "caltech").glob("*.zip"):
        with zipfile.ZipFile(archive) as zip_file:
            zip_file.extractall(tmp_path)
    annotations = caltech.read_annotations(tmp_path / "annotations")
    for name, height_scale, miss_rate in (("ACF-Caltech", 1, 44.22), ("HOG", 100 / 128, 68.46)):
        evaluation = evaluate_caltech(
            caltech.read_results(tmp_path / "res" / name, annotations, height_scale), annotations
        )
        assert (evaluation.frames, evaluation.people, evaluation.figures()["miss_rate"]) == (4024, 1014, miss_rate)
    assert caltech.most_crowded(annotations, 1) == ["set07/V000"]

    scored_labels = Labels.cat([labels[labels.frames % 30 == 29] for labels in annotations.values()])
    reference = np.concatenate(
        [rows for rows in scipy.io.loadmat(data / "caltech/gt-Reasonable.mat")["gt"][0] if rows.size]
    )
    np.testing.assert_array_equal(caltech.SUBSETS["reasonable"].find_ignored(scored_labels), reference[:, 4])
    np.testing.assert_allclose(to_xywh(scored_labels.boxes, 1)[:, 1::2], reference[:, 1:4:2], atol=0.002)
