import torch

from adaptdet.detectors.dpm.model import Component
from adaptdet.features.hog import mirror_features
from adaptdet.training.dpm.layout import align_orientations, initialise_parts


def test_align_orientations_undoes_partial_mirroring():
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(3, 2, 32, generator=generator) + 0.1 * torch.randn(40, 3, 2, 32, generator=generator)
    aligned = align_orientations(torch.cat([features[:25], mirror_features(features[25:])]))
    assert torch.equal(aligned, features) or torch.equal(aligned, mirror_features(features))


def test_initialise_parts_anchors_at_root_energy_peaks():
    root = torch.zeros(10, 5, 32)
    root[:3, :3] = 1
    root[7:, 2:] = 0.8
    assert initialise_parts(Component(root), 2).anchors.tolist() == [[0, 0], [14, 4]]
