"""Triton's kernels against their torch definitions: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from adaptdet import nms
from adaptdet.detectors.cascade import layers
from adaptdet.detectors.dpm import deformation, scoring
from adaptdet.features import granule_mosaic, hog_mosaic
from adaptdet.features.channels import ChannelSettings
from adaptdet.features.pyramid import Pyramid
from adaptdet.kernels import dispatch

triton = pytest.importorskip("triton")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def sample_integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def compute_hog():
    rectangles = {0: np.array([[11, 0, 13, 99]]), 2: np.array([[0, 0, 99, 99]])}  # A band, and a second resize
    mosaic = hog_mosaic.HogMosaic(Pyramid(94, 88, 0.98, 1, padding=(2, 1)), rectangles, 4, DEVICE)
    return mosaic.compute_features(sample_integers(256, 2, 3, 94, 88).float(), False, torch.float16)


def compute_granules():
    levels = [
        granule_mosaic.LevelResize(range(2, 20), (21, 27), (0, 3, 2)),
        granule_mosaic.LevelResize(range(23), (9, 10), (2, 2, 2)),
    ]
    mosaic = granule_mosaic.GranuleMosaic((23, 25), levels, ChannelSettings(blur=True), DEVICE)
    # The CPU would round bytes after each axis of the resize, which a GPU does not.
    planes = mosaic.compute_granules(sample_integers(256, 2, 23, 25, 3).float())
    return torch.cat([planes[..., rows, columns].flatten() for rows, columns in mosaic.layout.iterate_slices()])


def compute_responses():
    is_needed = torch.zeros(13, 144, dtype=torch.bool, device=DEVICE)
    is_needed[1:6, 100:140] = True
    filters = (sample_integers(9, 20, 2, 3, 32) - 4) / 8
    return scoring.compute_responses(sample_integers(4, 2, 13, 144, 32).half(), filters, is_needed)


def sum_part_scores():
    responses = sample_integers(99, 2, 2, 2, 12, 16).half() / 8
    responses[..., 3] = -torch.inf
    positions = (4 + sample_integers(4, 2, 2, 9)) * 16 + 4 + sample_integers(8, 2, 2, 9)
    return deformation.sum_part_scores(responses, positions, sample_integers(40, 2, 2, 2, 9) / 8)


def scan_windows():
    first, second = sample_integers(50, 2, 50, 3)
    model = layers.Layers.from_trees(
        first, second, sample_integers(120, 50, 3) - 60, sample_integers(17, 50, 4) / 8 - 1
    )
    model = replace(model, ends=torch.tensor([3, 30, 50], device=DEVICE), floors=torch.full((3,), -1.0, device=DEVICE))
    offsets = torch.arange(50, device=DEVICE)
    return torch.cat(model.scan_windows(sample_integers(256, 350).byte(), offsets, sample_integers(9, 300) > 0, 2, 17))


def suppress_boxes():
    corners, sides = sample_integers(40, 2, 3, 30, 2).float()
    scores = sample_integers(999, 3, 30).float()
    scores[1, 10:] = scores[2] = -torch.inf
    boxes = torch.cat([corners, corners + sides + 1], 2)
    results = (nms.suppress_batch(boxes, scores, 0.3, denominator) for denominator in ("weaker", "smaller", "union"))
    return torch.cat([indices[is_survivor] for indices, is_survivor in results])


# The module that dispatches, the work, a tolerance, and the fraction of values that may exceed it. Rounding in a resize
# can flip a pixel's orientation.
CASES = [
    (hog_mosaic, compute_hog, 1e-3, 0.002),
    (granule_mosaic, compute_granules, 1, 0.002),
    (scoring, compute_responses, 0, 0),
    (deformation, sum_part_scores, 1e-5, 0),
    (layers, scan_windows, 0, 0),
    (nms, suppress_boxes, 0, 0),
]


def run_with_triton(monkeypatch, module, function):
    calls = []
    with monkeypatch.context() as patch, dispatch.without_kernels():
        patch.setattr(module, "can_use_triton", lambda *tensors: calls.append(tensors) or True)
        result = function()
    assert calls
    return result


@pytest.mark.skipif(DEVICE.type == "cpu" and not IS_INTERPRETED, reason="runs in the interpreter's process")
@pytest.mark.parametrize(("module", "function", "tolerance", "max_outliers"), CASES)
def test_kernel_matches_definition(monkeypatch, module, function, tolerance, max_outliers):
    with dispatch.without_kernels():
        expected = function().float()
    actual = run_with_triton(monkeypatch, module, function).float()
    assert actual.shape == expected.shape and len(expected.unique()) > 10
    assert (~actual.isclose(expected, rtol=0, atol=tolerance)).float().mean() <= max_outliers


@pytest.mark.skipif(DEVICE.type == "cuda" or IS_INTERPRETED, reason="the kernels run directly")
def test_interpreter_matches_definitions():
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "test_kernel_matches", "-p", "no:cacheprovider"]
    process = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert process.returncode == 0 and f"{len(CASES)} passed" in process.stdout, process.stdout


@pytest.mark.skipif(DEVICE.type == "cuda" or IS_INTERPRETED, reason="the kernels run directly")
@pytest.mark.parametrize(("module", "function"), [case[:2] for case in CASES])
def test_kernels_compile_for_h100(monkeypatch, tmp_path, module, function):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    run = triton.JITFunction.run
    binaries = []

    def compile_only(kernel, *arguments, **options):
        binaries.append(run(kernel, *arguments, **options | {"warmup": True}).asm["cubin"])

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    run_with_triton(monkeypatch, module, function)
    assert binaries and all(binaries)


def test_environment_variable_switches_triton(gpu, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(dispatch, "is_triton_working", lambda: True)
    values = torch.zeros(3, device=gpu)
    monkeypatch.setenv("ADAPTDET_TRITON", "0")
    assert not dispatch.can_use_triton(values)
    monkeypatch.setenv("ADAPTDET_TRITON", "1")
    assert dispatch.can_use_triton(values)
    assert not dispatch.can_use_triton(values.cpu()) and not dispatch.can_use_triton(values.requires_grad_())
