import copy

import pytest
import torch
from torch import nn

from zoo.plugin import Adam, Target


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1}, {"betas": (0.5, 0.9), "eps": 1e-3}, {"betas": (0.0, 0.9)}]
)
def test_adam_equals_torch(options, max_grad_norm):
    actual = make_network()
    expected = copy.deepcopy(actual)
    adam = Adam(actual, torch.tensor(0.01), max_grad_norm=max_grad_norm, **options)
    reference = torch.optim.Adam(expected.parameters(), 0.01, **options)
    for inputs in torch.randn(30, 8, 3):
        adam.minimize(actual(inputs).square().mean())
        reference.zero_grad()
        expected(inputs).square().mean().backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(expected.parameters(), max_grad_norm)
        reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-6)


def test_optimizers_with_shared_parameters_equal_torch():
    actual = make_network()
    expected = copy.deepcopy(actual)
    optimizers = Adam(actual[2], 0.01), Adam(actual, 0.02)
    references = torch.optim.Adam(expected[2].parameters(), 0.01), torch.optim.Adam(expected.parameters(), 0.02)
    for inputs in torch.randn(5, 8, 3):
        for adam, reference in zip(optimizers, references, strict=True):
            adam.minimize(actual(inputs).square().mean())
            expected.zero_grad()
            expected(inputs).square().mean().backward()
            reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_target_update_interpolates_parameters_and_copies_buffers():
    online = nn.BatchNorm1d(2)
    target, adam = Target(online), Adam(online, 1.0)
    adam.step(-torch.ones(4))  # Adam's first step equals its learning rate: weights 1 -> 2, biases 0 -> 1.
    online.running_mean.fill_(7)
    target.update(0.25)
    assert target.network.weight.tolist() == pytest.approx([1.25, 1.25])
    assert target.network.bias.tolist() == pytest.approx([0.25, 0.25])
    assert target.network.running_mean.tolist() == [7, 7]
    assert not target.network(torch.ones(3, 2)).requires_grad
