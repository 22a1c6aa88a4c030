"""Scaling and encoding images."""

import itertools
from contextvars import ContextVar, Token
from typing import Any, Self

import torch
from torch import Tensor, nn

from zoo.envs.spaces import Leaf

IMAGE_FEATURES = 256
# Declared bounds that are within this factor of the data's range are kept, so an ordinary image is never rescaled.
MAX_RANGE_RATIO = 2
# On the CPU, a smaller batch does not amortise transposing the weights.
MIN_CHANNELS_LAST_BATCH_SIZE = 8

# A context variable, because encoders that users and plugins build from `ImageEncoder` never see the settings.
_pads_images = ContextVar("pads_images", default=True)


def set_image_padding(is_enabled: bool) -> Token[bool]:
    """Return a context manager that applies the setting `pad_images` to the networks built inside it."""
    return _pads_images.set(is_enabled)


def compute_padding(size: int, kernel: int, stride: int) -> int:
    """Return the smallest padding with which a strided convolution reads the last row of its input.

    The result is 0 under the setting `pad_images=false`.

    Args:
        size: The input's height or width.
        kernel: The kernel size along that axis.
        stride: The stride along that axis.
    """
    if not _pads_images.get():
        return 0
    return next(padding for padding in itertools.count() if (size + 2 * padding - kernel) % stride <= padding)


class ImageEncoder(nn.Sequential):
    """The convolutional network of Mnih et al. 2015, or two smaller convolutions if a side is under 64 pixels.

    Maps `[batch, *shape]` to `[batch, features]`.

    Args:
        shape: `(channels, height, width)`.
        features: The output size.
    """

    def __init__(self, shape: tuple[int, ...], features: int = IMAGE_FEATURES) -> None:
        channels, height, width = shape
        is_large = min(height, width) >= 64
        layers: list[nn.Module] = []
        for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if is_large else [(16, 4, 2), (32, 3, 2)]:
            rows, columns = (compute_padding(size, kernel, stride) for size in (height, width))
            layers += [nn.Conv2d(channels, filters, kernel, stride, (rows, columns)), nn.ReLU()]
            height, width = (height + 2 * rows - kernel) // stride + 1, (width + 2 * columns - kernel) // stride + 1
            channels = filters
        super().__init__(*layers, nn.Flatten(), nn.Linear(channels * height * width, features), nn.ReLU())
        for layer in self:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, input: Tensor) -> Tensor:
        """Encode `input`, `[batch, *shape]`, in any memory format."""
        # oneDNN and cuDNN would otherwise transpose every activation. An exported graph leaves that to its runtime.
        if not torch.compiler.is_exporting() and (not input.is_cpu or len(input) >= MIN_CHANNELS_LAST_BATCH_SIZE):
            input = input.to(memory_format=torch.channels_last)
        features: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return features


class ImageScaler(nn.Module):
    """Maps each channel to [0, 1] by its declared bounds, or by its observed range if the bounds are loose.

    The policy saves it, and all encoders of a learner share it. Its buffers are shaped `[channels]`.
    """

    minimum: Tensor
    maximum: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, leaf: Leaf, clip: float) -> None:
        super().__init__()
        (self.low, self.span), self.clip = leaf.pixel_range, clip
        shape = (1 if leaf.channel_axis is None else leaf.shape[leaf.channel_axis],)
        # The minimum exceeds the maximum until the first image arrives.
        self.register_buffer("minimum", torch.ones(shape))
        self.register_buffer("maximum", torch.zeros(shape))
        self.register_buffer("scale", torch.full(shape, 1 / self.span))
        self.register_buffer("shift", torch.full(shape, -self.low / self.span))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A target network scales as its online network does.

    def extend_range(self, minimum: Tensor, maximum: Tensor) -> None:
        """Extend the observed range by a batch's `minimum` and `maximum`, each `[channels]`, and update the scaling."""
        is_empty = self.minimum > self.maximum
        self.minimum.copy_(torch.where(is_empty, minimum, torch.minimum(self.minimum, minimum)))
        self.maximum.copy_(torch.where(is_empty, maximum, torch.maximum(self.maximum, maximum)))
        span = self.maximum - self.minimum
        is_loose = (span > 0) & ((span * MAX_RANGE_RATIO <= self.span) | (span >= self.span * MAX_RANGE_RATIO))
        self.scale.copy_(1 / torch.where(is_loose, span, self.span))
        self.shift.copy_(-torch.where(is_loose, self.minimum, self.low) * self.scale)

    def forward(self, image: Tensor) -> Tensor:
        """Return `image` unchanged, so that a preprocessed batch stays uint8 until an encoder reads it."""
        return image

    def scale_pixels(self, pixels: Tensor) -> Tensor:
        """Return `pixels`, `[batch, frame_stack * channels, height, width]`, as scaled and clipped floats."""
        shift, scale = self.shift, self.scale
        if len(scale) > 1:
            frame_count = pixels.shape[1] // len(scale)
            shift, scale = (values.repeat(frame_count)[:, None, None] for values in (shift, scale))
        # One allocation. On the CPU, `addcmul` would not be vectorised with these broadcasts.
        return pixels.to(torch.float32, copy=True).mul_(scale).add_(shift).clamp_(-self.clip, self.clip)
