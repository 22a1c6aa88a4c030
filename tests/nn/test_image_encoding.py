import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from zoo.nn import ImageEncoder, Task

SHAPES = [(64, 66), (3, 20, 24), (20, 24, 3)]


def make_images(shape, frame_stack, batch_shape, encoder=None):
    task = Task(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2), frame_stack, encoder=encoder)
    stack_shape = (frame_stack,) if frame_stack > 1 else ()
    images = torch.randint(256, (*batch_shape, *stack_shape, *shape), dtype=torch.uint8)
    return task.with_image_scalers(clip=10).encoder(), {task.leaves[0].name: images}


@pytest.mark.parametrize("shape", [(4, 64, 66), (1, 20, 24)])
def test_channels_last_matches_default_format(shape):
    encoder, images = ImageEncoder(shape).double(), torch.rand(8, *shape, dtype=torch.float64)
    results = []
    for network in (encoder, nn.Sequential(*encoder)):
        features = network(images)
        results.append((features, *torch.autograd.grad(features.square().sum(), list(encoder.parameters()))))
    torch.testing.assert_close(*results)
    assert all(parameter.is_contiguous() for parameter in encoder.parameters())


@pytest.mark.parametrize("shape", SHAPES)
def test_chunked_encoding_matches_single_pass(shape, monkeypatch):
    monkeypatch.setattr("zoo.nn.encoders.CHUNK_PIXELS", 4 * 2 * int(np.prod(shape)))
    encoder, obs = make_images(shape, 2, (3, 3))
    batch_sizes = []
    encoder.network[0].register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    expected = encoder(obs)
    with torch.no_grad():
        torch.testing.assert_close(encoder(obs), expected)
    assert batch_sizes == [9, 4, 4, 1]


class ViewEncoder(nn.Module):
    def forward(self, images):
        return images.view(len(images), -1)


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_custom_encoder_receives_contiguous_channels_first_floats(shape, frame_stack):
    encoder, obs = make_images(shape, frame_stack, (8,), lambda space: ViewEncoder())
    (images,) = obs.values()
    channels_first = images.movedim(-1, -3) if shape[-1] == 3 else images
    torch.testing.assert_close(encoder(obs), channels_first.reshape(8, -1) / 255)


def test_scaling_leaves_float_observations_unchanged():
    encoder, obs = make_images((3, 20, 24), 1, (2,))
    floats = {name: images.float() for name, images in obs.items()}
    torch.testing.assert_close(encoder(floats), encoder(obs))
    torch.testing.assert_close(floats, obs, check_dtype=False)
