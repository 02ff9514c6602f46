import numpy as np
import pytest
import torch

from adaptdet import Detections
from adaptdet.methods.distill.corrections import Corrections, apply_corrections
from adaptdet.pseudolabels import LabelKind, LabelSource, PseudoLabels

BACKGROUND, TEXTURE = np.random.default_rng(0).integers(0, 255, (2, 100, 100, 3), np.uint8)
BOX = torch.tensor([10.0, 10, 30, 60])


def make_labels(detections, frame_count, kind=LabelKind.POSITIVE):
    return PseudoLabels.from_detections(detections, kind, LabelSource.TEACHER, complete=range(frame_count))


def draw_person(left):
    image = BACKGROUND.copy()
    image[10:60, left : left + 20] = TEXTURE[:50, :20]
    return image


def test_correction_overrides_only_its_own_track():
    boxes = torch.tensor([[10.0 * frame, top, 10 * frame + 20, top + 50] for top in (0, 100) for frame in range(10)])
    tracks = Detections(boxes, torch.ones(20), torch.arange(20) % 10, torch.arange(20) // 10)
    labels = make_labels(tracks, 10, torch.tensor([LabelKind.POSITIVE] * 10 + [LabelKind.NEGATIVE] * 10))
    images = dict.fromkeys(range(10), np.zeros((160, 120, 3), np.uint8))
    rejected, _ = apply_corrections(labels, Corrections(negatives=tracks[3]), images, 1.0)
    assert (rejected.kinds == LabelKind.NEGATIVE).all()
    accepted, _ = apply_corrections(labels, Corrections(positives=tracks[13]), images, 1.0)
    assert len(accepted.positives) == 20
    assert (accepted.sources == LabelSource.USER).sum() == 10


def test_missed_person_is_propagated_by_template_matching():
    images = {frame: draw_person(10 + 3 * frame) for frame in range(6)}
    person = Detections.of(BOX[None] + torch.tensor([6, 0, 6, 0]), torch.ones(1), 2)
    labels, _ = apply_corrections(make_labels(Detections.empty(), 6), Corrections(person), images, 1.0)
    order = labels.frames.argsort()
    assert labels.boxes[order, 0].tolist() == [10, 13, 16, 19, 22, 25]
    assert labels.loss_weights[order].tolist() == [1, 1, 3, 1, 1, 1]
    assert labels.positives.scores.tolist() == [1] * 6
    torch.testing.assert_close(vars(PseudoLabels.from_tensors(labels.to_tensors())), vars(labels))


def test_vacated_position_of_confirmed_person_is_negative():
    images = dict(enumerate([BACKGROUND] * 4 + [draw_person(10)] * 8))
    person = Detections.of(BOX.expand(2, 4), torch.ones(2), torch.tensor([6, 9]))
    labels, _ = apply_corrections(make_labels(Detections.empty(), 12), Corrections(person), images, 1.0)
    assert sorted(labels.positives.frames.tolist()) == list(range(4, 12))
    assert labels.to_detections(LabelKind.NEGATIVE).frames.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("rejected_box", "is_rejected"), [([5.0, 5, 35, 85], True), ([10.0, 35, 30, 60], False)], ids=["loose", "part"]
)
def test_still_figure_is_rejected_by_loose_box_but_not_by_box_on_its_part(rejected_box, is_rejected):
    figure = Detections(BOX.expand(10, 4), torch.ones(10), torch.arange(10), torch.zeros(10).long())
    corrections = Corrections(negatives=Detections.of(torch.tensor([rejected_box]), torch.ones(1)))
    labels, false_positive_boxes = apply_corrections(make_labels(figure, 10), corrections, {}, 1.0)
    assert len(labels.positives) == (0 if is_rejected else 10)
    assert false_positive_boxes.tolist() == ([BOX.tolist()] if is_rejected else [])
