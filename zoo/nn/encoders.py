"""Encoding of an observation's leaves as one feature vector."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from zoo.envs.spaces import Layout, Leaf, Space
from zoo.nn.images import ImageEncoder, ImageScaler
from zoo.utils.errors import ZooError

Observation = dict[str, Tensor]
"""A normalised tensor for each leaf of the observation space, shaped `[..., *leaf_shape]`.

With `frame_stack` above 1, an axis of that size precedes `leaf_shape`.
"""

EncoderFactory = Callable[[Space], nn.Module]

# Without gradients, the CPU encodes this many pixel values at a time: 16 MiB as floats, which its cache can hold.
CHUNK_PIXELS = 2**22


class Encoder(nn.Module):
    """Maps an `Observation` to features shaped `[..., size]`. Build one with `task.encoder()`.

    Args:
        layout: The leaves of the observation space.
        frame_stack: The number of stacked observations.
        factory: Builds a custom network from the space of its input. The network receives one batch in that space's
            structure: floats for boxes, channels-first floats in [0, 1] for images, and indices from 0 for integers. By
            default, each leaf is encoded according to its kind and the results are concatenated.
        embedding: The embedding size for integer leaves; 0 is one-hot.
        image_scalers: The shared `ImageScaler` of each image leaf, by name. Other images are scaled by their bounds.
    """

    def __init__(
        self,
        layout: Layout,
        frame_stack: int,
        factory: EncoderFactory | None = None,
        embedding: int = 0,
        image_scalers: Mapping[str, ImageScaler] | None = None,
    ) -> None:
        super().__init__()
        self._layout = layout
        self._stack_shape = (frame_stack,) if frame_stack > 1 else ()
        self._image_scalers = dict(image_scalers or {})  # Not submodules: the policy saves them.
        first = layout.leaves[0]
        self._first_name, self._first_ndim = first.name, len(self._stack_shape + first.shape)
        is_vector = len(layout.leaves) == 1 and first.kind == "real" and self._first_ndim == 1
        self._is_identity = is_vector and factory is None
        self._is_custom = factory is not None
        pixel_count = frame_stack * sum(leaf.size for leaf in layout.leaves if leaf.kind == "image")
        # A custom network's rows may depend on each other, as with batch normalisation.
        self._chunk_size = max(CHUNK_PIXELS // pixel_count, 2) if pixel_count and factory is None else None

        zeros = {leaf.name: self._make_zeros(leaf) for leaf in layout.leaves}
        input_spaces = [self._get_input_space(leaf, zeros[leaf.name]) for leaf in layout.leaves]
        defaults = (_make_default_network(*pair, embedding) for pair in zip(layout.leaves, input_spaces, strict=True))
        self.network = factory(layout.nest_spaces(input_spaces)) if factory else nn.ModuleList(defaults)
        with torch.no_grad():
            features = self.eval()(zeros)
        self.train()
        if features.ndim != 2:
            raise ZooError(f"An encoder must return [batch, features], but it returned {list(features.shape)}.")
        self.size: int = features.shape[1]

    def forward(self, obs: Observation) -> Tensor:
        """Return the features, `[..., size]`, where `...` are the leading axes of `obs`."""
        first = obs[self._first_name]
        if self._is_identity:
            return first
        batch_shape = first.shape[: first.ndim - self._first_ndim]
        batches = [obs[leaf.name].reshape(-1, *self._stack_shape, *leaf.shape) for leaf in self._layout.leaves]
        if (size := self._chunk_size) and _can_split(first) and len(batches[0]) > size:
            chunks = zip(*(batch.split(size) for batch in batches), strict=True)
            features = torch.cat([self._encode_batches(chunk) for chunk in chunks])
        else:
            features = self._encode_batches(batches)
        return features if len(batch_shape) == 1 else features.reshape(*batch_shape, features.shape[-1])

    def _encode_batches(self, batches: Sequence[Tensor]) -> Tensor:
        """Return `[batch, size]` for a tensor of each leaf, with one leading axis."""
        inputs = [self._convert_leaf(leaf, x) for leaf, x in zip(self._layout.leaves, batches, strict=True)]
        if self._is_custom:
            features: Tensor = self.network(self._layout.nest(inputs))
            return features
        encoded: list[Tensor] = [network(x) for network, x in zip(self.network.children(), inputs, strict=True)]
        return torch.cat(encoded, 1) if len(encoded) > 1 else encoded[0]

    def _make_zeros(self, leaf: Leaf) -> Tensor:
        dtype = torch.int64 if leaf.kind == "integer" else torch.float32
        return torch.zeros((2, *self._stack_shape, *leaf.shape), dtype=dtype)

    def _convert_leaf(self, leaf: Leaf, x: Tensor) -> Tensor:
        """Convert a batch of images to scaled, contiguous, channels-first floats. Other leaves are unchanged."""
        if leaf.kind != "image":
            return x
        # Pixels become floats only here, so that batches of them stay uint8 until they are used.
        if leaf.channel_axis == 2:
            x = x.movedim(-1, -3)
        pixels = x.reshape(x.shape[0], -1, *x.shape[-2:]).contiguous()
        if scaler := self._image_scalers.get(leaf.name):
            return scaler.scale_pixels(pixels)
        low, span = leaf.pixel_range
        return (pixels.float() - low if low else pixels.float()) * (1 / span)

    def _get_input_space(self, leaf: Leaf, batch: Tensor) -> Space:
        shape = tuple(self._convert_leaf(leaf, batch).shape[1:])
        if leaf.kind != "integer":
            low, high = (-np.inf, np.inf) if leaf.kind == "real" else (0, 1)
            return spaces.Box(low, high, shape)
        if not shape:
            return spaces.Discrete(leaf.choices[0])
        return spaces.MultiDiscrete(np.broadcast_to(np.reshape(leaf.choices, leaf.shape), shape))


def _can_split(batch: Tensor) -> bool:
    """A backward pass needs all activations anyway, and an exported graph must suit every batch size."""
    return batch.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_exporting()


class _Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1)


class _IntegerEncoder(nn.Module):
    """Encodes each integer as a one-hot vector, or as a learned vector of size `embedding`."""

    offsets: Tensor

    def __init__(self, choices: list[int], embedding: int) -> None:
        super().__init__()
        self.width = sum(choices)
        self.register_buffer("offsets", torch.tensor([0, *itertools.accumulate(choices[:-1])]), persistent=False)
        self.embedding = nn.Embedding(self.width, embedding) if embedding else None

    def forward(self, x: Tensor) -> Tensor:
        indices = x.reshape(x.shape[0], -1) + self.offsets
        if self.embedding is not None:
            return self.embedding.forward(indices).flatten(1)
        return torch.zeros(x.shape[0], self.width, device=x.device).scatter(1, indices, 1.0)


def _make_default_network(leaf: Leaf, input_space: Space, embedding: int) -> nn.Module:
    shape = input_space.shape or ()
    if leaf.kind == "integer":
        return _IntegerEncoder(leaf.choices * (math.prod(shape) // leaf.size), embedding)
    return ImageEncoder(shape) if leaf.kind == "image" else _Flatten()
