"""Render planned crops on a GPU, by fixed operations on padded tensors, which a CUDA graph can replay."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from adaptdet.training.net.atlas import LEADING_BORDER, TRAILING_BORDER, AtlasUpdate, TextureAtlas
from adaptdet.training.net.collage import Collage
from adaptdet.training.net.photometric import BLUR_KERNEL_SIDE, GAIN_MAP_SIDE, PhotometricTransform, get_noise_texture
from adaptdet.training.net.render import Batch, stack_labels
from adaptdet_runtime.detection.model import PADDING

# Counts are padded to multiples that a batch rarely exceeds, since each new shape needs another graph.
LAYERS_PER_CROP = 12
LABELS_PER_CROP = 64
LAYER_COLUMNS = (1, 1, 2, 6, 12)  # Crop index, atlas offset, width and height, inverse affine, colour transform
CROP_COLUMNS = (4, 1, 1, 2, 12, GAIN_MAP_SIDE**2)  # Extent, blur and noise sigmas, noise origin, colours, gain map
IDENTITY_COLOUR_TRANSFORM = np.eye(3, 4)
UNIT_GAIN_MAP = np.ones((GAIN_MAP_SIDE, GAIN_MAP_SIDE))


class PackedBatch(NamedTuple):
    """B planned crops as tensors on the host."""

    atlas_update: AtlasUpdate
    coordinates: Tensor  # (side,) float32: 0, 1, 2, ...
    layers: Tensor  # (L, LAYER_COLUMNS) float64: the B base layers, the pasted ones from back to front, and padding
    crops: Tensor  # (B, CROP_COLUMNS) float32
    labels: Tensor  # (B, N, 5) float32


class DeviceRenderer:
    """Renders crops from a `TextureAtlas` with this `capacity` on `device`."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.atlas = TextureAtlas(capacity, device)
        self._noise_texture = torch.from_numpy(get_noise_texture()).to(device)

    def pack_batch(self, collages: Sequence[Collage], transforms: Sequence[PhotometricTransform]) -> PackedBatch:
        """Convert collages of one size and their transforms to tensors. It only uses the host."""
        layers = [collage.layers[0] for collage in collages]
        layers += [layer for collage in collages for layer in collage.layers[1:]]
        crop_indices = np.repeat(range(len(collages)), [len(collage.layers) - 1 for collage in collages])
        offsets, atlas_update = self.atlas.allocate_images([layer.image for layer in layers])
        colour_transforms = [
            IDENTITY_COLOUR_TRANSFORM if layer.colour_transform is None else layer.colour_transform for layer in layers
        ]
        # A padding row samples only texel 0, which is always in a transparent border.
        layer_rows = np.zeros((len(layers) + -len(layers) % (LAYERS_PER_CROP * len(collages)), sum(LAYER_COLUMNS)))
        layer_rows[: len(layers)] = _to_columns(
            [*range(len(collages)), *crop_indices.tolist()],
            offsets,
            [layer.image.pixels.shape[1::-1] for layer in layers],
            _invert_affines(np.array([layer.affine for layer in layers])),
            colour_transforms,
        )
        crop_rows = _to_columns(
            np.rint([collage.extent for collage in collages]),
            [(transform.blur_sigma, transform.noise_sigma, *transform.noise_origin) for transform in transforms],
            [transform.colour_transform for transform in transforms],
            [UNIT_GAIN_MAP if transform.gain_map is None else transform.gain_map for transform in transforms],
        )
        coordinates = np.arange(collages[0].side, dtype=np.float32)
        arrays = (coordinates, layer_rows, crop_rows.astype(np.float32), stack_labels(collages, LABELS_PER_CROP))
        return PackedBatch(atlas_update, *map(torch.from_numpy, arrays))

    def render_batch(self, coordinates: Tensor, layers: Tensor, crops: Tensor, labels: Tensor) -> Batch:
        """Render a `PackedBatch` whose tensors are on the device, and whose atlas update has been uploaded."""
        side = len(coordinates)
        crop_indices, offsets, sizes, inverses, layer_colours = layers.split(LAYER_COLUMNS, 1)
        extents, blur_sigmas, noise_sigmas, noise_origins, crop_colours, gain_maps = crops.split(CROP_COLUMNS, 1)
        rgba = _sample_atlas(self.atlas.texels, offsets.long(), sizes.float(), inverses.float(), coordinates)
        is_inside = (coordinates >= extents[:, :2, None]) & (coordinates < extents[:, 2:, None])
        extent_masks = (is_inside[:, 0, None] & is_inside[:, 1, :, None]).flatten(1)
        images = _composite_layers(rgba, crop_indices[:, 0].long(), layer_colours.float(), extent_masks)
        images = _blur_images(images.unflatten(2, (side, side)), blur_sigmas)
        images = _transform_colours(images.flatten(2), crop_colours).unflatten(2, (side, side))
        gains = F.interpolate(gain_maps.view(-1, 1, GAIN_MAP_SIDE, GAIN_MAP_SIDE), side, mode="bilinear")
        rows, columns = (noise_origins[..., None] + coordinates).long().unbind(1)
        noise = self._noise_texture[rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
        images = (images * gains).clamp(max=255) + noise * noise_sigmas[..., None, None]
        return Batch((images.clamp(0, 255) / 255).contiguous(memory_format=torch.channels_last), labels)


def _to_columns(*fields: Sequence | np.ndarray) -> np.ndarray:
    """Flatten each of N records of every field, and concatenate them to N rows."""
    return np.concatenate([np.array(field, np.float64).reshape(len(field), -1) for field in fields], 1)


def _invert_affines(affines: np.ndarray) -> np.ndarray:
    """Return (L, 2, 3) transforms from a crop's pixel indices to those of each image with its border."""
    linear = np.linalg.inv(affines[..., :2])
    return np.concatenate([linear, linear @ (0.5 - affines[..., 2:]) - 0.5 + LEADING_BORDER], 2)


def _sample_atlas(texels: Tensor, offsets: Tensor, sizes: Tensor, inverses: Tensor, coordinates: Tensor) -> Tensor:
    """Warp L images by bilinear interpolation, and return (L, 4, side²) RGBA values from 0 to 255."""
    per_column, per_row, origin = inverses.view(-1, 2, 3, 1, 1).unbind(2)
    positions = ((origin + per_row * coordinates[:, None]) + per_column * coordinates).flatten(2)
    positions = positions.clamp(min=0).minimum(sizes[..., None] + LEADING_BORDER)
    columns, rows = positions.long().unbind(1)
    x_fraction, y_fraction = positions.frac()[..., None].unbind(1)
    row_stride = sizes[:, :1].long() + (LEADING_BORDER + TRAILING_BORDER)
    top_left = offsets + rows * row_stride + columns

    def interpolate_row(indices: Tensor) -> Tensor:
        left, right = (row[indices][..., None].view(torch.uint8).float() for row in (texels, texels[1:]))
        return left.lerp(right, x_fraction)

    return interpolate_row(top_left).lerp(interpolate_row(top_left + row_stride), y_fraction).mT


def _composite_layers(rgba: Tensor, crop_indices: Tensor, colour_transforms: Tensor, extent_masks: Tensor) -> Tensor:
    """Alpha-blend (L, 4, P) layers into (B, 3, P) crops. Pasted layers are limited to the (B, P) `extent_masks`.

    A layer contributes its colour, times its alpha, times the transmittance of the layers in front of it. In
    logarithms that transmittance is a sum, so two matrix products blend any number of layers.
    """
    crop_count = len(extent_masks)
    bases = rgba[:crop_count, :3] + PADDING * (1 - rgba[:crop_count, 3:] / 255)
    colours = torch.cat([bases, _transform_colours(rgba[crop_count:, :3], colour_transforms[crop_count:])])
    alpha = F.pad(rgba[crop_count:, 3] / 255 * extent_masks[crop_indices[crop_count:]], (0, 0, crop_count, 0), value=1)
    is_same_crop = (crop_indices[:, None] == crop_indices).float()
    transmittance = (is_same_crop.triu(1) @ (1 - alpha).clamp(min=1e-6).log()).exp()
    contributions = colours * (alpha * transmittance)[:, None]
    return (is_same_crop[:crop_count] @ contributions.flatten(1)).view(crop_count, 3, -1)


def _transform_colours(images: Tensor, transforms: Tensor) -> Tensor:
    """Apply (B, 12) flattened affine transforms to (B, 3, P) RGB values."""
    matrices = transforms.view(-1, 3, 4)
    return torch.baddbmm(matrices[..., 3:], matrices[..., :3], images).clamp(0, 255)


def _blur_images(images: Tensor, sigmas: Tensor) -> Tensor:
    """Apply a Gaussian blur with its own (B, 1) sigma to each of (B, 3, H, W) images."""
    radius = BLUR_KERNEL_SIDE // 2
    distances = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-distances.square() / (2 * sigmas.square() + 1e-6)).softmax(1)[:, None, None, None]
    images = F.pad(images, (radius,) * 4, mode="reflect")
    for dimension in (2, 3):
        images = (images.unfold(dimension, BLUR_KERNEL_SIDE, 1) * kernels).sum(4)
    return images
