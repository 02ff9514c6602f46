import numpy as np
import pytest
import torch

from adaptdet.boxes import Detections
from adaptdet.copy_paste.contour_segmentation import extract_cutouts

BACKGROUND = np.random.default_rng(0).integers(80, 100, (120, 400, 3), np.uint8)


def draw_people(lefts):
    """Draw a red ellipse in the 20x60 box at each x of `lefts`. Returns the image and the boxes."""
    image = BACKGROUND.copy()
    y, x = np.mgrid[:120, :400] + 0.5
    for left in lefts:
        image[((x - left - 10) / 10) ** 2 + ((y - 60) / 30) ** 2 < 1] = (250, 20, 20)
    return image, torch.tensor([[left, 30.0, left + 20, 90] for left in lefts])


@pytest.mark.parametrize("background", [BACKGROUND, None], ids=["subtraction", "grabcut"])
def test_extract_cutouts_segments_only_isolated_confident_people_inside_frame(background):
    image, boxes = draw_people([0, 60, 140, 150, 300])
    people = Detections.of(boxes, torch.tensor([1, 1, 1, 1, 0.5]))
    (cutout,) = extract_cutouts({0: image}, people, background)
    is_opaque = cutout.image.pixels[..., 3] > 127
    is_red = cutout.image.pixels[..., 0] == 250
    assert (is_opaque & is_red).sum() > 0.9 * (is_opaque | is_red).sum()
    assert np.ptp(cutout.outline, axis=0).tolist() == [20, 60]


def test_extract_cutouts_returns_empty_list_without_people():
    assert extract_cutouts({0: BACKGROUND}, Detections.empty(), BACKGROUND) == []
