"""A gated recurrent unit in plain operators, which can be traced and exported."""

import torch
from torch import Tensor, nn


class Gru(nn.Module):
    """A gated recurrent unit (Cho et al. 2014), equivalent to `nn.GRUCell`.

    Args:
        inputs: The input size.
        size: The size of the recurrent state.
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(inputs, 3 * size), nn.Linear(size, 3 * size)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the next state, `[batch, size]`, for `x`, `[batch, inputs]`, and `state`, `[batch, size]`."""
        return self._advance(self.from_input.forward(x), state)

    def unroll(self, xs: Tensor, state: Tensor, valid: Tensor) -> Tensor:
        """Return the state after each step of a sequence, `[time, batch, size]`.

        Args:
            xs: The inputs, `[time, batch, inputs]`.
            state: The initial state, `[batch, size]`.
            valid: Booleans, `[time, batch]`. A step that is False leaves the state unchanged.
        """
        states = []
        for projected, is_valid in zip(self.from_input.forward(xs).unbind(), valid.unsqueeze(-1), strict=True):
            state = torch.where(is_valid, self._advance(projected, state), state)
            states.append(state)
        return torch.stack(states)

    def _advance(self, projected: Tensor, state: Tensor) -> Tensor:
        sizes = [2 * state.shape[-1], state.shape[-1]]
        input_gates, input_new = projected.split(sizes, -1)
        state_gates, state_new = self.from_state.forward(state).split(sizes, -1)
        reset, update = (input_gates + state_gates).sigmoid().chunk(2, -1)
        return torch.lerp(torch.addcmul(input_new, reset, state_new).tanh(), state, update)
