"""A multilayer perceptron, or an ensemble of them, in few operators."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, layer_norm, silu

# Below this, converting the weights costs more than the faster matmul saves.
MIN_BF16_BATCH_SIZE = 64

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": torch.relu, "tanh": torch.tanh, "elu": elu, "silu": silu}


class Mlp(nn.Module):
    """A multilayer perceptron, or an ensemble of independent ones that runs as batched matmuls.

    Args:
        inputs: The input size.
        hidden: The widths of the hidden layers.
        outputs: The output size. The output layer has no activation.
        activation: `relu`, `tanh`, `elu` or `silu`.
        copies: The ensemble size, such as 2 for twin critics. With None, outputs have no ensemble axis.
        output_gain: If given, weights are initialised orthogonally, with this gain in the output layer: 0.01 gives a
            nearly uniform initial policy. By default, layers are initialised as `nn.Linear` is.
        layer_norm: Whether each hidden layer is standardised before its activation, with no learned scale or shift.
            That bounds a critic's values on unseen inputs, so it tolerates a higher learning rate and a faster target.
            A layer of one or two units is left as it is, since standardising it would keep at most a sign.
    """

    uses_bf16 = False
    """Whether large batches multiply hidden layers in bfloat16. Weights, inputs and outputs stay float32."""

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        activation: str = "relu",
        copies: int | None = None,
        output_gain: float | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.activation, self.copies, self.has_layer_norm = ACTIVATIONS[activation], copies, layer_norm
        self._parameter_names = [(f"weight{layer}", f"bias{layer}") for layer in range(len(hidden) + 1)]
        sizes = itertools.pairwise([inputs, *hidden, outputs])
        for (weight_name, bias_name), (fan_in, fan_out) in zip(self._parameter_names, sizes, strict=True):
            weight = nn.Parameter(torch.empty((copies, fan_in, fan_out) if copies else (fan_in, fan_out)))
            bias = nn.Parameter(torch.empty((copies, 1, fan_out) if copies else (fan_out,)))
            self.register_parameter(weight_name, weight)
            self.register_parameter(bias_name, bias)
            if output_gain is None:
                nn.init.uniform_(weight, -(fan_in**-0.5), fan_in**-0.5)
                nn.init.uniform_(bias, -(fan_in**-0.5), fan_in**-0.5)
            else:
                gain = output_gain if weight_name == self._parameter_names[-1][0] else 2**0.5
                for matrix in weight.detach().view(-1, fan_in, fan_out):
                    matrix.copy_(nn.init.orthogonal_(torch.empty(fan_in, fan_out, device="cpu"), gain))
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, copy: int | None = None) -> Tensor:
        """Return the outputs, `[..., outputs]`, or `[copies, ..., outputs]` for an ensemble.

        Args:
            x: The inputs, `[..., inputs]`.
            copy: The index of a single network to evaluate. The result then has no ensemble axis.
        """
        if x.ndim != 2:
            flat = self.forward(x.reshape(-1, x.shape[-1]), copy)
            return flat.reshape(*flat.shape[:-2], *x.shape[:-1], flat.shape[-1])
        matmul: Callable[..., Tensor] = torch.addmm
        if self.copies and copy is None:
            matmul, x = torch.baddbmm, x.expand(self.copies, -1, -1)
        # Attribute look-up on a module costs as much as a small matmul.
        parameters: dict[str, Any] = self._parameters
        for layer, (weight_name, bias_name) in enumerate(self._parameter_names):
            weight, bias = parameters[weight_name], parameters[bias_name]
            if copy is not None:
                weight, bias = weight[copy], bias[copy]
            if layer:
                x = self.activation(layer_norm(x, x.shape[-1:]) if self.has_layer_norm and x.shape[-1] > 2 else x)
            if self.uses_bf16 and x.shape[-2] >= MIN_BF16_BATCH_SIZE and 0 < layer < len(self._parameter_names) - 1:
                x = matmul(bias.bfloat16(), x.bfloat16(), weight.bfloat16()).float()
            else:
                x = matmul(bias, x, weight)
        return x
