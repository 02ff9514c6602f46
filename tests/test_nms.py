import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms as torchvision_nms

from adaptdet import nms
from adaptdet.boxes import Detections
from adaptdet.detectors.postprocess import ScanSettings, finalise_batch, postprocess_candidates
from adaptdet.scene.perspective import Perspective
from adaptdet.scene.priors import ScenePriors

IMAGES = torch.zeros(4, 90, 120, 3, dtype=torch.uint8)


def sample_detections(count, seed):
    generator = torch.Generator().manual_seed(seed)
    corners, sides = torch.rand(2, count, 2, generator=generator) * 60
    frames = torch.randint(len(IMAGES), (count,), generator=generator)
    return Detections.of(torch.cat([corners - 10, corners + sides], 1), torch.randn(count, generator=generator), frames)


@given(st.integers(0, 120), st.integers(0, 99), st.floats(0.1, 0.9), st.booleans(), st.sampled_from([9, 2**26]))
def test_batch_postprocessing_matches_single_images(count, seed, overlap, of_smaller, max_pairs):
    candidates = sample_detections(count, seed)
    settings = ScanSettings(overlap=overlap, overlap_of_smaller=of_smaller, vote_overlap=0.5)
    priors = ScenePriors(120, 90, Perspective(0, 0, 50, 0.2), warnings=["already warned"]) if seed % 2 else None
    expected = Detections.cat(
        postprocess_candidates(candidates[candidates.frames == index], image, priors, settings)[0]
        for index, image in enumerate(IMAGES)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nms, "MAX_PAIRS", max_pairs)
        actual = finalise_batch(candidates, IMAGES, priors, settings)
    torch.testing.assert_close(actual.get_columns(), expected.get_columns(), atol=1e-4, rtol=0)


def test_long_suppression_chain_matches_torchvision():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(99)[:, None] * torch.tensor([3, 0, 3, 0])
    scores = -torch.arange(99.0)
    indices, is_survivor = nms.suppress_batch(boxes[None], scores[None], 0.5, "union")
    assert indices[is_survivor].tolist() == torchvision_nms(boxes, scores, 0.5).tolist() == list(range(0, 99, 2))
