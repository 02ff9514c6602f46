"""Whether two images show the same view, whatever the light and whoever stands in it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.features.crops import downscale_image
from adaptdet.scene.subtraction import compute_gradients

EDGE_PIXELS = 128 * 96  # Coarse enough that noise vanishes, and that a step of one pixel covers a camera's shake.
TILE = 8
MIN_CONTRAST = 0.012  # The root-mean-square gradient of log brightness below which a tile has nothing to compare.
MIN_TEXTURED_FRACTION = 0.15  # With less, the texture may be only the people's.
MIN_CORRELATION = 0.6
MIN_AGREEING_FRACTION = 0.2  # One view in sun and in shade agrees on about 0.3, and different views on under 0.1.


def compute_edges(image: Tensor) -> Tensor:
    """Return (2, h, w) gradients of log brightness in a small copy of an (H, W, 3) uint8 image, or a batch of both."""
    grey = downscale_image(image, EDGE_PIXELS).mean(-3)
    return compute_gradients((grey / grey.mean((-2, -1), keepdim=True).clamp(min=20) + 0.15).log()).movedim(0, -3)


def is_same_view(first: Tensor, second: Tensor) -> bool | None:
    """Return whether enough textured tiles of two edge maps coincide, or None if either has too little texture."""
    has_texture, is_agreeing = compare_views(first, second)
    return bool(is_agreeing) if has_texture else None


def compare_views(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return (...,) whether two broadcast (..., 2, h, w) edge maps both have texture, and whether they coincide."""
    contrasts = _compute_tile_means(torch.stack(torch.broadcast_tensors(first, second)) ** 2).sqrt()
    is_textured = contrasts.amin(-3) > MIN_CONTRAST
    textured_count = is_textured.sum((-2, -1)).amin(0)
    shifted = torch.stack([second.roll((rows, columns), (-2, -1)) for rows in (-1, 0, 1) for columns in (-1, 0, 1)])
    # Both directions must agree: a horizontal edge looks the same however far the camera pans.
    correlation = (_compute_tile_means(first * shifted) / contrasts.prod(0).clamp(min=1e-9)).amin(-3)
    agreeing_count = ((correlation > MIN_CORRELATION) & is_textured.all(0)).sum((-2, -1)).amax(0)
    has_texture = textured_count / is_textured.shape[-2:].numel() >= MIN_TEXTURED_FRACTION
    return has_texture, agreeing_count >= MIN_AGREEING_FRACTION * textured_count


def _compute_tile_means(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps.flatten(0, -3), TILE, ceil_mode=True).unflatten(0, maps.shape[:-2])
