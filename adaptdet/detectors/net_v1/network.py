"""The layers, from an image and optionally its difference from the background to heatmaps of people's centres.

The layers' attribute names are the tensor names in saved models, so they cannot change.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STRIDE = 4  # Pixels per output cell
OCTAVE_MIN_HEIGHT = 40.0  # One pyramid level detects heights from this to twice this.
REFERENCE_HEIGHT = 56.0
OFFSET_UNIT = 8.0  # In pixels
MAX_DIFFERENCE = 48  # The difference from the background, in grey levels, at which the input saturates
OCCLUSION_LAYER_COUNT = 2  # Sets of maps: one for visible people, and one for those directly behind another
FINE_CHANNELS = 32
COARSE_CHANNELS = 64


def _make_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class _Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter = _make_block(FINE_CHANNELS, FINE_CHANNELS, stride=2)
        self.fine = _make_block(FINE_CHANNELS, FINE_CHANNELS)
        self.down = _make_block(FINE_CHANNELS, COARSE_CHANNELS, stride=2)
        self.coarse = _make_block(COARSE_CHANNELS, COARSE_CHANNELS)
        self.coarser = _make_block(COARSE_CHANNELS, COARSE_CHANNELS)
        self.up = _make_block(COARSE_CHANNELS, FINE_CHANNELS, kernel_size=1)
        self.merge = _make_block(FINE_CHANNELS, FINE_CHANNELS)
        self.head = nn.Linear(FINE_CHANNELS, OCCLUSION_LAYER_COUNT * 4 * 4)

    def forward(self, features: Tensor) -> Tensor:
        fine = self.fine(self.enter(features))
        coarse = self.down(fine)
        coarse = F.interpolate(self.up(coarse + self.coarser(self.coarse(coarse))), scale_factor=2.0)
        merged = self.merge(fine + coarse[..., : fine.shape[2], : fine.shape[3]])
        maps = F.pixel_shuffle(self.head(merged.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), 2)
        return maps[0, :, : features.shape[2], : features.shape[3]].unflatten(0, (OCCLUSION_LAYER_COUNT, 4))


class CentreNetwork(nn.Module):
    """The first layers take a cell's 4 pixels of one row as 12 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.look, self.compare = (nn.Conv2d(3 * STRIDE, FINE_CHANNELS, (STRIDE, 1), (STRIDE, 1)) for _ in range(2))
        self.body = _Backbone()

    def forward(self, pixels: Tensor, background: Tensor | None, resize_matrix: Tensor) -> Tensor:
        """Predict each cell's logit, its offset to the centre, and log(height / REFERENCE_HEIGHT).

        Args:
            pixels: (4 h, cell_size * w, 3) from 0 to 255, already resized vertically.
            background: the same of the background, under the frame's illumination.
            resize_matrix: (4, cell_size) resizes a cell's columns.

        Returns:
            (OCCLUSION_LAYER_COUNT, 4, h, w) maps.
        """

        def apply_stem(layer: nn.Conv2d, values: Tensor) -> Tensor:
            cells = resize_matrix @ values.unflatten(1, (-1, resize_matrix.shape[1]))
            return layer(cells.flatten(2)[None].permute(0, 3, 1, 2))

        features = apply_stem(self.look, (pixels - 112) / 64)
        if background is not None:
            difference = (pixels - background).abs().clamp(max=MAX_DIFFERENCE)
            features = features + apply_stem(self.compare, 2 * difference / MAX_DIFFERENCE - 1)
        return self.body(torch.relu(features))
