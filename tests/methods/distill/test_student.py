import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptdet import Detections
from adaptdet.methods.distill.student import align_zoom, compute_zoom
from adaptdet.methods.distill.validation import Matches
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels


def test_zoom_scales_median_person_to_target_size():
    relative_sizes = torch.linspace(0.8, 1.2, 50)
    assert [compute_zoom(size * relative_sizes, 56, 640 * 480) for size in (224, 112, 10)] == [0.25, 0.5, 1.4]


@given(st.floats(0.1, 1.4), st.integers(100, 4000), st.integers(100, 4000))
def test_aligned_zoom_adds_no_input_block(zoom, width, height):
    aligned_zoom = align_zoom(zoom, width, height)
    assert 0.989 * zoom <= aligned_zoom <= 1.151 * zoom
    assert all(math.ceil(round(aligned_zoom * side) / 32) <= math.ceil(zoom * side / 32) for side in (width, height))


def test_matches_count_duplicates_as_false_positives_and_skip_ignored_boxes():
    box = torch.tensor([10.0, 10, 40, 80])
    offset = torch.tensor([100.0, 0, 100, 0])
    labelled = Detections.of(torch.stack([box, box, box + offset]), torch.ones(3), torch.tensor([0, 1, 0]))
    kinds = torch.tensor([LabelKind.POSITIVE, LabelKind.POSITIVE, LabelKind.IGNORED])
    labels = PseudoLabels.from_detections(labelled, kinds, LabelSource.TEACHER, complete=[0, 1])
    boxes = torch.stack([box, box + 1, box + offset, box + 2 * offset, box])
    scores = torch.tensor([0.9, 0.45, 1, 0.3, 0.5])
    matches = Matches.from_detections(Detections.of(boxes, scores, torch.tensor([0, 0, 0, 0, 1])), labels)
    torch.testing.assert_close(matches.true_positive_scores, scores[[0, 4]])
    torch.testing.assert_close(matches.false_positive_scores, scores[[1, 3]])
    assert 0.3 < matches.find_fppi_threshold(0.5) < 0.45 < matches.find_fppi_threshold(0)
    assert matches.find_fppi_threshold(0) <= matches.find_f1_threshold() <= 0.5
