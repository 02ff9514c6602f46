"""The twin of the runtime's `View.estimate_shift` for a batch of images on a GPU.

Resizing, blurring and template matching are linear, so each is a product with matrices that are built once.
"""

from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor

from adaptdet.transfer import upload
from adaptdet_runtime.detection import view as runtime
from adaptdet_runtime.detection.view import NO_SHIFT, Shift, View


def correlate_view(view: View, greys: Tensor) -> Tensor:
    """Return (B, rows, columns) the normalised correlation of `view.template` with (B, H, W) grey images."""
    height, width = view.edges.shape
    step = runtime.compute_subsampling_step(greys.shape[2], greys.shape[1], (width, height))
    greys = greys[:, ::step, ::step].float()
    resize_rows, blur_rows = _build_filters(greys.shape[1], height, greys.device)
    resize_columns, blur_columns = _build_filters(greys.shape[2], width, greys.device)
    greys = resize_rows @ greys @ resize_columns.T
    black_level = runtime.BLACK_LEVEL_FRACTION * greys.mean((1, 2), keepdim=True) + runtime.BLACK_LEVEL
    fine, coarse = (blur_rows[:2] @ (greys + black_level).log()[:, None] @ blur_columns[:2].mT).unbind(1)
    edges = fine - coarse
    edges = edges * (blur_rows[2] @ edges.square() @ blur_columns[2].T + runtime.MIN_CONTRAST**2).rsqrt()
    template, ones = _build_shifted_templates(view, greys.device)
    strips = edges.unfold(1, len(view.template), 1).flatten(2)
    return strips @ template * (strips.square() @ ones).clamp(min=1e-12).rsqrt()


def estimate_view_shifts(view: View, greys: Tensor) -> list[Shift | None]:
    """Return `view.estimate_shift` of each of (B, H, W) grey images. It waits for the device once."""
    if not view.has_texture:
        return [NO_SHIFT] * len(greys)
    return [view.locate_peak(scores) for scores in correlate_view(view, greys).cpu().numpy()]


@lru_cache(maxsize=16)
def _build_filters(input_count: int, output_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return, for one axis, the matrix of the resize, and those of the fine, the coarse and the contrast blur."""
    resize = cv2.resize(np.eye(input_count), (input_count, output_count), interpolation=cv2.INTER_AREA)
    identity = np.eye(output_count)
    blurs = [
        cv2.GaussianBlur(identity, (1, size[1]), sigma) for size, sigma in (runtime.FINE_BLUR, runtime.COARSE_BLUR)
    ]
    blurs.append(cv2.blur(identity, (1, runtime.CONTRAST_WINDOW[1])))
    return upload(resize, device, torch.float32), upload(np.stack(blurs), device, torch.float32)


@lru_cache(maxsize=4)
def _build_shifted_templates(view: View, device: torch.device) -> Tensor:
    """Return (2, strip size, horizontal shifts): the template with unit norm, and its support, at each shift."""
    template = view.template
    pair = np.stack([template.T / max(np.linalg.norm(template), 1e-9), np.ones_like(template.T)])
    max_shift = view.edges.shape[1] - template.shape[1]
    shifted = [np.pad(pair, ((0, 0), (shift, max_shift - shift), (0, 0))) for shift in range(max_shift + 1)]
    return upload(np.stack(shifted, -1), device, torch.float32).flatten(1, 2)
