"""Starting a run from a saved agent: its policy and, where they were saved, its critics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.agents.evaluation import check_spaces
from zoo.data.statistics import Statistics
from zoo.envs.spaces import Array
from zoo.learner.base import Learner
from zoo.learner.optimizers import synchronize_targets
from zoo.nn.policy import Policy
from zoo.storage.agent_config import CONFIG, CRITIC, WEIGHTS, AgentConfig
from zoo.storage.agent_directory import load_policy
from zoo.storage.checkpoints import ARRAYS
from zoo.storage.weights import find_non_finite, get_module_arrays, load_module, read_arrays
from zoo.utils.arrays import assign, to_numpy
from zoo.utils.errors import ZooError
from zoo.utils.state import nested, section

# The agent's observation statistics weigh as much as this many runs, so that its inputs barely shift.
INHERITED_STATISTICS_WEIGHT = 10


def get_critic_arrays(learner: Learner[Any], statistics: Statistics) -> dict[str, Array]:
    """Return the contents of an agent's critic file: the critics, and the reward statistics that fix their units."""
    arrays = {name: tensor.numpy(force=True) for name, tensor in learner.critic_state_dict().items()}
    reward_arrays = {name: to_numpy(array) for name, array in statistics.get_reward_arrays().items()}
    return nested("learner", arrays) | nested("statistics", reward_arrays)


def load_networks(agent: Path, learner: Learner[Any], policy: Policy) -> None:
    saved = load_policy(agent, AgentConfig.from_directory(agent))
    check_spaces(saved, policy.task.observations.space, policy.task.actions.space)
    critics, stored = learner.critic_state_dict(), section("learner", _read_critic_arrays(agent))
    # Settings may have changed the critics alone. They are then fitted anew, like those that were never saved.
    if _has_same_shapes(critics, stored):
        for name, tensor in critics.items():
            tensor.copy_(tensor.new_tensor(stored[name]))
    try:
        load_module(policy, get_module_arrays(saved))
    except ZooError as error:
        raise ZooError(f"These settings change the network of {agent}: {error}.") from None
    learner.actor.load_state_dict(learner.saved_actor.state_dict())
    synchronize_targets(learner)


def load_statistics(agent: Path, statistics: Statistics, steps: int) -> None:
    """`steps` is the length of the new run."""
    if AgentConfig.from_directory(agent).total_steps:
        statistics.seed_from_policy(INHERITED_STATISTICS_WEIGHT * steps)
    arrays, stored = statistics.get_reward_arrays(), section("statistics", _read_critic_arrays(agent))
    if _has_same_shapes(arrays, stored):
        for name, array in arrays.items():
            assign(array, stored[name])


def _has_same_shapes(expected: Mapping[str, Any], stored: Mapping[str, Array]) -> bool:
    return all(name in stored and stored[name].shape == tuple(values.shape) for name, values in expected.items())


def _read_critic_arrays(agent: Path) -> dict[str, Array]:
    """Read the critic file, or else a checkpoint of the default loop that holds the same policy."""
    checkpoint = agent.parent / "checkpoints" / str(AgentConfig.from_directory(agent).steps_trained)
    if (agent / CRITIC).exists():
        path, arrays = agent / CRITIC, read_arrays(agent / CRITIC)
    else:
        path = (checkpoint if _holds_same_policy(checkpoint, agent) else agent) / ARRAYS
        prefixes = "runner.learner.", "runner.statistics."
        arrays = section("runner", read_arrays(path, None, prefixes)) if path.is_file() else {}
    if name := find_non_finite(arrays):
        raise ZooError(f"The tensor {name[:200]!r} in {path} is not finite. Delete the file to fit new critics.")
    return arrays


def _holds_same_policy(checkpoint: Path, agent: Path) -> bool:
    return (checkpoint / CONFIG).is_file() and (checkpoint / WEIGHTS).read_bytes() == (agent / WEIGHTS).read_bytes()
