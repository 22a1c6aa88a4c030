"""Comparing an exported file with the policy that it came from."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces

from zoo.data.batches import Arrays
from zoo.envs.spaces import Array, Leaf
from zoo.nn.policy import Policy
from zoo.utils.errors import ZooError

STATE, NEXT_STATE = "state.", "next_state."
BATCH_SIZES, STEP_COUNT = (1, 7), 6
TOLERANCE = 1e-3

Runtime = Callable[[Arrays], Arrays]


def check_export(runtime: Runtime, policy: Policy) -> None:
    """Run `runtime` and `policy` for several steps from an episode's start, and compare their actions and state."""
    rng = np.random.default_rng(1)
    # Rounding can flip a near tie between two discrete actions. A real error affects more than one row.
    allowed_mismatches = int(any(np.dtype(leaf.space.dtype).kind != "f" for leaf in policy.task.actions.leaves))
    scales = {leaf.name: _get_half_range(leaf) for leaf in policy.task.actions.leaves}
    for batch_size in BATCH_SIZES:
        state: Arrays = {}
        for _ in range(STEP_COUNT):
            inputs = make_example_inputs(policy, batch_size, rng) | state
            expected, actual = _compute_policy_outputs(policy, inputs), runtime(inputs)
            mismatches = {
                name: _find_mismatched_rows(actual[name], expected[name], scales.get(name, 1.0)) for name in expected
            }
            allowed_mismatches -= int(np.any(list(mismatches.values()), axis=0).sum())
            if allowed_mismatches < 0:
                name = next(name for name in mismatches if mismatches[name].any())
                cause = "A network that draws random numbers or keeps state in Python can't be exported."
                raise ZooError(f"The export gave another {name} than the agent does, so it was not kept. {cause}")
            state = {STATE + name: expected[NEXT_STATE + name] for name in policy.make_initial_state(0)}


def make_example_inputs(policy: Policy, batch_size: int, rng: np.random.Generator) -> Arrays:
    """Return random observations `[batch_size, ...]` in their space's dtype, with the initial recurrent state."""
    observed = {leaf.name: _sample_observations(policy, leaf, batch_size, rng) for leaf in policy.task.leaves}
    return observed | {STATE + name: zeros.numpy() for name, zeros in policy.make_initial_state(batch_size).items()}


def _sample_observations(policy: Policy, leaf: Leaf, batch_size: int, rng: np.random.Generator) -> Array:
    shape, space = (batch_size, *leaf.shape), leaf.space
    if not isinstance(space, spaces.Box):
        values: Array = leaf.start + rng.integers(np.reshape(leaf.choices, leaf.shape), size=shape)
    elif normalizer := policy.preprocessor.normalizers.get(leaf.name):
        # Follow the training distribution: far from it, every observation is clipped to the same values.
        values = normalizer.mean.numpy() + rng.normal(size=shape) / normalizer.scale.numpy()
    else:
        low, high = np.where(leaf.bounded, space.low, -1.0), np.where(leaf.bounded, space.high, 1.0)
        values = rng.uniform(low, high, shape)
    return values.astype(space.dtype)


def _compute_policy_outputs(policy: Policy, inputs: Arrays) -> Arrays:
    raw = {leaf.name: torch.from_numpy(inputs[leaf.name].astype(leaf.dtype)) for leaf in policy.task.leaves}
    state = {name: torch.tensor(inputs[STATE + name]) for name in policy.make_initial_state(0)}
    with torch.no_grad():
        actions, state = policy.forward(raw, state)
    outputs = {leaf.name: action for leaf, action in zip(policy.task.actions.leaves, actions, strict=True)}
    outputs |= {NEXT_STATE + name: tensor for name, tensor in state.items()}
    return {name: tensor.contiguous().numpy() for name, tensor in outputs.items()}


def _get_half_range(leaf: Leaf) -> Array | float:
    if not isinstance(leaf.space, spaces.Box):
        return 1.0
    return np.asarray(np.where(leaf.bounded, leaf.space.high / 2 - leaf.space.low / 2, 1.0))


def _find_mismatched_rows(actual: Array, expected: Array, scale: Array | float) -> Array:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.ones(len(expected), bool)
    if expected.dtype.kind == "f":
        is_close = np.isclose(actual, expected, rtol=max(1e-5, np.finfo(expected.dtype).eps), atol=TOLERANCE * scale)
    else:
        is_close = actual == expected
    return np.asarray(~is_close.reshape(len(expected), -1).all(1))
