"""The student network: a small fully convolutional detector that predicts a box and a probability in every cell."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from adaptdet_runtime.detection.model import STRIDE

SIZES = {"small": (32, 48, 64, 96), "large": (48, 80, 112, 128)}  # Channels at strides 4, 8, 16 and 32
STAGE_INPUT_LAYERS = ("stem", "down8", "down16", "down32")  # The layers whose outputs have those channels
BASE_DISTANCE = 16.0  # Pixels from a cell to a side of its box, when the head's output is 0
MAX_LOG_DISTANCE = 5.0


class Block(nn.Module):
    """Convolution, batch normalisation and ReLU. In evaluation mode the normalisation is folded into the weights."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        super().__init__()
        padding = (kernel_size - stride + 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.norm = nn.BatchNorm2d(out_channels, momentum=0.03)

    def fold_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the equivalent plain convolution."""
        gain = self.norm.weight * (self.norm.get_buffer("running_var") + self.norm.eps).rsqrt()
        weight = self.conv.weight * gain[:, None, None, None]
        return weight, self.norm.bias - gain * self.norm.get_buffer("running_mean")

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            return self.norm(self.conv(features)).relu_()
        return F.conv2d(features, *self.fold_parameters(), self.conv.stride, self.conv.padding).relu_()


class Head(nn.Conv2d):
    """The output layer. `platt` holds the slope and the offset of the Platt scaling of its logit."""

    platt: Tensor

    def __init__(self, in_channels: int) -> None:
        super().__init__(in_channels, 5, 1)
        self.register_buffer("platt", torch.tensor([1.0, 0.0]))
        with torch.no_grad():
            self.weight.mul_(0.1)
            cast(Tensor, self.bias).copy_(torch.tensor([0, 0, 0, 0, -4.0]))

    def fold_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias with the Platt scaling folded in."""
        gain = F.pad(self.platt[:1], (4, 0), value=1.0)
        return self.weight * gain[:, None, None, None], cast(Tensor, self.bias) * gain + F.pad(self.platt[1:], (4, 0))

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, *self.fold_parameters())


class StudentNetwork(nn.Module):
    """Three residual stages, merged from the top down as in a feature pyramid, with one head at stride 8.

    Args:
        channels: the widths at strides 4, 8, 16 and 32, such as `SIZES["small"]`.
    """

    def __init__(self, channels: tuple[int, ...] = SIZES["small"]) -> None:
        super().__init__()
        self.channels = width4, width8, width16, width32 = tuple(channels)
        self.stem = Block(3, width4, kernel_size=6, stride=4)
        self.down8 = Block(width4, width8, stride=2)
        self.stage8 = Block(width8, width8)
        self.down16 = Block(width8, width16, stride=2)
        self.stage16 = nn.Sequential(Block(width16, width16), Block(width16, width16))
        self.down32 = Block(width16, width32, stride=2)
        self.stage32 = nn.Sequential(Block(width32, width32), Block(width32, width32))
        self.lateral32 = Block(width32, width16, kernel_size=1)
        self.merge16 = Block(width16, width16)
        self.lateral16 = Block(width16, width8, kernel_size=1)
        self.merge8 = Block(width8, width8)
        self.upsample = nn.Upsample(scale_factor=2.0)
        self.head = Head(width8)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_seed(cls, seed: int, channels: tuple[int, ...] = SIZES["small"]) -> Self:
        """Return a network with random weights, without changing the state of torch's global generator."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return cls(channels)

    @torch.no_grad()
    def with_channels(self, channels: tuple[int, ...], seed: int) -> Self:
        """Return a wider network with the same outputs. Its new channels are random, and feed only each other."""
        widened = self.from_seed(seed, channels)
        state = self.state_dict()
        for name, tensor in widened.state_dict().items():
            if tensor.ndim == 4:
                tensor[: len(state[name])] = 0
            tensor[tuple(slice(length) for length in state[name].shape)] = state[name]
        return widened

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) RGB from 0 to 1, with sides divisible by 32, to (B, 5, H / 8, W / 8) for `decode_maps`."""
        return self.apply_layers(images, lambda layer, features: layer(features))

    def apply_layers(self, images: Any, apply: Callable[[nn.Module, Any], Any]) -> Any:
        """Connect the layers. `apply` runs a layer on a tensor, or adds it to an ONNX graph."""
        fine = apply(self.down8, apply(self.stem, images))
        fine = fine + apply(self.stage8, fine)
        middle = apply(self.down16, fine)
        middle = middle + apply(self.stage16, middle)
        coarse = apply(self.down32, middle)
        coarse = coarse + apply(self.stage32, coarse)
        middle = apply(self.merge16, middle + apply(self.upsample, apply(self.lateral32, coarse)))
        return apply(self.head, apply(self.merge8, fine + apply(self.upsample, apply(self.lateral16, middle))))


def compute_cell_centres(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return the (row_count * column_count, 2) x and y of each output cell's centre, in the input's pixels."""
    axes = [(torch.arange(count, device=device) + 0.5) * STRIDE for count in (column_count, row_count)]
    return torch.stack(torch.meshgrid(axes, indexing="xy"), 2).flatten(0, 1)


def decode_maps(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return (B, N, 4) boxes and (B, N) logits from (B, 5, h, w) maps.

    The first four maps are the logarithms of the distances from a cell to its box's left, top, right and bottom.
    """
    values = maps.float().flatten(2).mT
    centres = compute_cell_centres(maps.shape[2], maps.shape[3], maps.device)
    distances = BASE_DISTANCE * values[..., :4].clamp(max=MAX_LOG_DISTANCE).exp()
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 2), values[..., 4]
