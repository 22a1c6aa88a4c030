"""Applying `precision=bf16` to a learner's layers. Weights, inputs and outputs stay float32."""

from functools import partial

import torch
from torch import Tensor, nn

from zoo.nn.mlp import MIN_BF16_BATCH_SIZE, Mlp
from zoo.utils.errors import ZooError

# Narrower layers read raw features or give final outputs, which need the precision and cost little.
MIN_BF16_FEATURES = 32


def enable_bf16(learner: nn.Module) -> None:
    """Make the supported layers of `learner` compute in bfloat16. Raises `ZooError` if it has none."""
    layers = [module for module in learner.modules() if isinstance(module, Mlp | nn.Linear | nn.Conv1d | nn.Conv2d)]
    if not layers:
        raise ZooError(
            f"precision=bf16 applies to Mlp, nn.Linear and convolution layers, and {type(learner).__name__} has none. "
            "Use precision=fp32."
        )
    for layer in layers:
        if isinstance(layer, Mlp):
            layer.uses_bf16 = True
        elif not isinstance(layer, nn.Linear) or min(layer.in_features, layer.out_features) >= MIN_BF16_FEATURES:
            vars(layer)["forward"] = partial(_forward_in_bf16, layer)


def _forward_in_bf16(layer: nn.Module, x: Tensor) -> Tensor:
    row_count = x.shape[:-1].numel() if isinstance(layer, nn.Linear) else len(x)
    # Autocast's cache would keep a weight from before the optimiser's step.
    with torch.autocast(x.device.type, torch.bfloat16, row_count >= MIN_BF16_BATCH_SIZE, cache_enabled=False):
        output: Tensor = type(layer).forward(layer, x)
    return output.float()
