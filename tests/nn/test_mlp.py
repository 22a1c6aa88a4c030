import pytest
import torch

from zoo.nn import Mlp


@pytest.mark.parametrize("copies", [None, 2])
@torch.no_grad()
def test_layer_norm_standardizes_each_hidden_layer_before_its_activation(copies):
    mlp = Mlp(1, [4], 1, copies=copies, layer_norm=True)
    mlp.weight0.copy_(torch.tensor([[1.0, 3.0, 1.0, 3.0]])), mlp.bias0.zero_()
    mlp.weight1.copy_(torch.tensor([[5.0], [7.0], [0.0], [0.0]])), mlp.bias1.zero_()
    # The hidden layer is [-1, 1, -1, 1] for any positive input, and its negative for any negative one.
    outputs = mlp(torch.tensor([[2.0], [1e6], [-3.0]]))
    assert outputs.flatten().tolist() == pytest.approx([7, 7, 5] * (copies or 1), rel=1e-4)


@torch.no_grad()
def test_layer_norm_keeps_a_single_unit_informative():
    mlp = Mlp(1, [1], 1, layer_norm=True)
    mlp.weight0.fill_(1), mlp.bias0.zero_(), mlp.weight1.fill_(2), mlp.bias1.zero_()
    assert mlp(torch.tensor([[1.0], [3.0]])).flatten().tolist() == [2, 6]
