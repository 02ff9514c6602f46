import numpy as np
import pytest
import torch
from scipy.io import savemat

from adaptdet import InputError, load
from adaptdet.detectors.cascade.acf_import import import_acf
from adaptdet.evaluation import evaluate
from adaptdet.features.channels import to_byte_scale
from adaptdet.io.labels import read_labels
from adaptdet.io.video import open_video


def write_acf(path, colour_space="luv", child=(2, 0, 4, 0, 0)):
    """Two copies of an unbalanced tree, over a window of 4 by 2 cells, whose features count rows first."""
    channels = {
        "shrink": 4,
        "pColor": {"enabled": 1, "smooth": 1, "colorSpace": colour_space},
        "pGradMag": {"enabled": 1, "colorChn": 0, "normRad": 5, "normConst": 0.005, "full": 0},
        "pGradHist": {"enabled": 1, "nOrients": 6, "softBin": 0, "useHog": 0},
        "pCustom": [],
    }
    options = {"pPyramid": {"pChns": channels, "smooth": 1}, "modelDs": [12, 5], "modelDsPad": [16, 8], "cascThr": -1}
    tree = {
        "fids": [1, 0, 3 * 8 + 4 + 2, 0, 0],
        "thrs": [0.2, 0, 0.5, 0, 0],
        "child": child,
        "hs": [0, -1, 0, 2, 3],
        "depth": [0, 1, 1, 2, 2],
    }
    savemat(path, {"detector": {"opts": options, "clf": {k: np.array([v, v]).T for k, v in tree.items()}}})
    return path


@pytest.mark.parametrize(("lightness", "magnitude", "output"), [(0.19, 0.9, -1), (0.21, 0.48, 2), (0.21, 0.52, 3)])
def test_imported_trees_apply_acf_thresholds(tmp_path, lightness, magnitude, output):
    cascade = import_acf(write_acf(tmp_path / "acf.mat"))
    channels = torch.zeros(10, 4, 2)
    channels[0, 1, 0] = lightness
    channels[3, 2, 1] = magnitude
    planes = to_byte_scale(channels, torch.arange(10)[:, None, None]).round().clamp(0, 255)
    window = torch.cat([planes, torch.full((1, 4, 2), 128)]).byte().view(-1, 1)
    assert cascade.layers.compute_outputs(window).sum() == 2 * output


def test_unsupported_files_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="pColor"):
        import_acf(write_acf(tmp_path / "hsv.mat", colour_space="hsv"))
    with pytest.raises(InputError, match="damaged"):
        import_acf(write_acf(tmp_path / "broken.mat", child=(9, 0, 4, 0, 0)))
    (tmp_path / "text.mat").write_text("not MATLAB")
    with pytest.raises(InputError, match="not an ACF detector"):
        import_acf(tmp_path / "text.mat")
    with pytest.raises(InputError, match="does not exist"):
        import_acf(tmp_path / "missing.mat")


def test_import_matches_toolbox_accuracy_and_bundled_cascade_exceeds_it(data):
    scene = data / "scenes" / "PETS09-S2L2"
    frames = range(0, 436, 20)
    video = open_video(scene).select(frames)
    labels = read_labels(scene / "gt" / "gt.txt")
    acf, bundled = (
        evaluate(load(model, vote_overlap=1).scan(video), labels, frames).average_precision
        for model in (data / "models" / "AcfInriaDetector.mat", "cascade")
    )
    assert bundled > acf > 67.2 - 1  # What Dollár's own code scores on these frames.
