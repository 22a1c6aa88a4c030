"""The interface of a vector environment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from zoo.envs.episodes import Episode
from zoo.envs.observations import ObservationRows
from zoo.envs.spaces import Space
from zoo.utils.arrays import AnyArray
from zoo.utils.state import State

if TYPE_CHECKING:
    import torch


class Step(NamedTuple):
    """One step of every environment. The arrays are shaped `[n_envs, ...]`, and the next step may overwrite them.

    Args:
        reward: The raw rewards.
        terminated: True where the episode reached a terminal state.
        ended: True where the episode terminated or was truncated.
        final_observation: One array for each leaf, which holds the episode's last observation where `ended`.
        valid: False for a filler step, in which next-step autoreset ignores the action. None in other modes.
        may_end: False only where no episode ended. For tensors it is always True, which spares a read of `ended`.
    """

    reward: AnyArray
    terminated: AnyArray
    ended: AnyArray
    final_observation: Sequence[AnyArray]
    valid: AnyArray | None = None
    may_end: bool = True


class StepFormat(NamedTuple):
    """What a buffer must know of the steps that it will store.

    Args:
        time_limit: The maximum number of steps in an episode, if it is known.
        has_fillers: Whether a filler step follows each episode.
        device: The device of the steps' tensors, or None for NumPy arrays.
    """

    time_limit: int | None = None
    has_fillers: bool = False
    device: "torch.device | None" = None  # noqa: UP037  # inspect.signature would evaluate it.


class Restart(NamedTuple):
    """Episodes that a checkpoint could not restore. `rows` is their boolean mask, shaped `[n_envs]`."""

    reason: str
    rows: AnyArray


class VectorEnv(Protocol):
    """Environments that are stepped together, and write their observations into `rows`."""

    observation_space: Space
    action_space: Space
    step_format: StepFormat
    rows: ObservationRows
    is_batched: bool
    """Whether one simulator steps all the environments. The two kinds save different state."""
    logs_mask_hint: bool
    """Whether `reset` warns of an action mask that the run ignores. Only one vector of a run does."""

    def reset(self) -> None: ...
    def step(self, actions: Sequence[AnyArray]) -> Step:
        """Apply `actions`, which holds one `[n_envs, ...]` array for each leaf of the action space."""

    def pop_episodes(self) -> list[Episode]:
        """Return the episodes that have ended since the last call. For tensors, this waits for the device."""

    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State) -> Restart | None:
        """Restore the saved episodes in place of `reset`, and start new ones where that is impossible."""

    def close(self) -> None: ...
