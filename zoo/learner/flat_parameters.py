"""Parameters as views of one buffer, so that an optimiser's step takes only a few operators."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zoo.utils.errors import ZooError

_locations = WeakIdKeyDictionary()  # The buffer, offset and shape of each parameter that has been moved.


class FlatParameters:
    """Reads and modifies parameters as one vector, `[parameter_count]`, by making them views of a flat buffer.

    A parameter moves into a buffer only once. If optimisers share a network, the vector therefore consists of several
    contiguous slices, which are listed in `runs`.

    Args:
        parameters: The parameters, in the vector's order.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        _move_to_buffer([parameter for parameter in parameters if parameter not in _locations])
        spans: list[tuple[Tensor, int, int]] = []
        for parameter in parameters:
            buffer, start, shape = _locations[parameter]
            stop = start + shape.numel()
            if spans and spans[-1][0] is buffer and spans[-1][2] == start:
                start = spans.pop()[1]
            spans.append((buffer, start, stop))
        self.runs = [buffer[start:stop] for buffer, start, stop in spans]
        self._addresses = [_get_view(parameter).data_ptr() for parameter in parameters]

    def reattach(self) -> None:
        """Move each parameter whose `data` has been rebound back into the buffer, so that steps still apply to it."""
        for parameter, address in zip(self._parameters, self._addresses, strict=True):
            if parameter.data_ptr() == address:
                continue
            view = _get_view(parameter)
            if (parameter.shape, parameter.dtype, parameter.device) != (view.shape, view.dtype, view.device):
                raise ZooError(
                    f"A parameter's data was rebound from {_format_type(view)} to {_format_type(parameter)} after "
                    "its Adam or Target was built. Convert the network before building those."
                )
            parameter.data = view.copy_(parameter.detach())

    def read(self) -> Tensor:
        """Return the parameters as `[parameter_count]`: a view if they are contiguous, and otherwise a copy."""
        self.reattach()
        return self.runs[0] if len(self.runs) == 1 else torch.cat(self.runs)

    def subtract(self, change: Tensor) -> None:
        """Subtract `change`, `[parameter_count]`, from the parameters in place."""
        self.reattach()
        changes = [change] if len(self.runs) == 1 else change.split([len(run) for run in self.runs])
        for run, run_change in zip(self.runs, changes, strict=True):
            run.sub_(run_change)


def _move_to_buffer(parameters: Sequence[nn.Parameter]) -> None:
    if not parameters:
        return
    buffer = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    start = 0
    for parameter in parameters:
        _locations[parameter] = buffer, start, parameter.shape
        parameter.data = _get_view(parameter)
        start += parameter.numel()


def _get_view(parameter: nn.Parameter) -> Tensor:
    buffer, start, shape = _locations[parameter]
    view: Tensor = buffer[start : start + shape.numel()].view(shape)
    return view


def _format_type(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
