import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import orthogonal_mp

from adaptdet.copy_paste.dictionary_segmentation import segment_people
from adaptdet.copy_paste.mask_dictionary import MaskDictionary, compute_sparse_codes
from adaptdet.demo.pedestrian import Pedestrian
from adaptdet.features.crops import Window
from adaptdet.io.models import ModelFile
from adaptdet.training.masks import train_masks
from adaptdet_runtime.errors import InputError


def draw_mask(seed):
    """Draw the (128, 64) binary mask of a pedestrian about 100 px tall."""
    rng = np.random.default_rng(seed)
    sprite = Pedestrian.sample(rng).draw((32, 114), 58, heading=rng.uniform(0, 6), phase=rng.uniform(0, 6), swing=0.6)
    canvas = Image.new("L", (64, 128))
    canvas.paste(sprite.image.getchannel("A"), (sprite.left, sprite.top))
    return (torch.tensor(np.array(canvas)) > 127).float()


def compute_mask_iou(first, second):
    return first.minimum(second).sum() / first.maximum(second).sum()


@given(st.integers(1, 8), st.integers(0, 1000))
def test_sparse_codes_match_scikit_learn(sparsity, seed):
    generator = torch.Generator().manual_seed(seed)
    atoms = torch.nn.functional.normalize(torch.randn(12, 40, generator=generator).double())
    signals = torch.randn(5, 40, generator=generator).double()
    expected = torch.tensor(orthogonal_mp(atoms.T.numpy(), signals.T.numpy(), n_nonzero_coefs=sparsity).T)
    torch.testing.assert_close(compute_sparse_codes(signals, atoms, sparsity), expected, atol=1e-4, rtol=0)


def test_segment_people_fills_holes_and_removes_clutter(device):
    expected = torch.stack([draw_mask(seed) for seed in range(8)]).to(device)
    subtracted = expected.clone()
    subtracted[:, 42:54, 26:38] = 0
    subtracted[:, :40, :10] = 1
    subtracted[:, 118:] = 1
    patches = (200 - 150 * expected)[..., None].expand(-1, -1, -1, 3).byte()
    masks = segment_people(patches, subtracted, Window(), MaskDictionary.load(), sparsity=4)
    assert compute_mask_iou(subtracted, expected) < 0.65
    assert compute_mask_iou(masks.merged, expected) > 0.85
    assert masks.merged[:, 44:52, 29:35].min() > 0.9
    assert masks.merged[:, :40, :10].max() < 0.1
    assert torch.equal(masks.merged, masks.filtered.minimum(masks.reconstructed))


def test_train_masks_is_deterministic_and_reconstructs_held_out_masks(tmp_path):
    for seed in range(32):
        Image.fromarray((255 * draw_mask(seed)).byte().numpy()).save(tmp_path / f"{seed}.png")
    first_path = tmp_path / "first.safetensors"
    second_path = tmp_path / "second.safetensors"
    train_masks(tmp_path, first_path)
    train_masks(tmp_path, second_path)
    assert first_path.read_bytes() == second_path.read_bytes()
    dictionary = MaskDictionary.load(first_path)
    held_out = torch.stack([draw_mask(seed) for seed in range(100, 108)])
    assert len(dictionary.atoms) == 30
    assert compute_mask_iou((dictionary.reconstruct_masks(held_out, Window(), 4) > 0.5).float(), held_out) > 0.75


def test_train_masks_rejects_missing_directory_and_blank_image(tmp_path):
    with pytest.raises(InputError, match="has 0"):
        train_masks(tmp_path / "absent", tmp_path / "out.safetensors")
    for index in range(30):
        Image.new("L", (8, 8)).save(tmp_path / f"{index}.png")
    with pytest.raises(InputError, match=r"0\.png has no white pixels"):
        train_masks(tmp_path, tmp_path / "out.safetensors")


def test_dictionary_load_rejects_other_model_kind(tmp_path):
    ModelFile("dpm", {}, {}).write(tmp_path / "dpm.safetensors")
    with pytest.raises(InputError, match="not a mask dictionary"):
        MaskDictionary.load(tmp_path / "dpm.safetensors")
