import json
from enum import Enum, IntEnum, StrEnum
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import zoo
from support import train_tiny
from toy_envs import UNIT, Noise
from zoo.agents.evaluation import check_spaces
from zoo.envs.space_json import DTYPES, space_from_json, space_to_json
from zoo.envs.spaces import Layout

INTEGER_DTYPES = [name for name in DTYPES if "int" in name]
KEYS = ["z", "a", "", "7", "é\n", 3, -2, np.int64(5), np.str_("np"), 0.5, None, True, b"\xff", (1, "x"), ((), (2,))]
KEYS += [IntEnum("Index", {"NINE": 9}).NINE, StrEnum("Name", {"ARM": "arm"}).ARM]


def sample_box(rng, shape):
    dtype = np.dtype(rng.choice(DTYPES))
    if dtype.kind == "b":
        candidates = [False, True]
    elif dtype.kind == "f":
        limits = np.finfo(dtype)
        candidates = [-np.inf, limits.min, -0.1, 0, limits.tiny, 1 / 3, limits.max, np.inf]
    else:
        limits = np.iinfo(dtype)
        candidates = [limits.min, limits.min + 1, 7, limits.max - 1, limits.max]
    values = np.array(candidates, dtype)
    size = shape if rng.random() < 0.5 else ()
    low_index = rng.integers(len(values) - 1, size=size)
    low, high = (
        np.full(shape, values[index], dtype) for index in (low_index, rng.integers(low_index + 1, len(values)))
    )
    return spaces.Box(low, high, shape, dtype)


def sample_space(rng, depth=0):
    shape = tuple(rng.integers(1, 4, rng.integers(4)).tolist())
    dtype = np.dtype(rng.choice(INTEGER_DTYPES))
    min_start = 0 if dtype.kind == "u" else -50
    match rng.integers(6 if depth < 3 else 4):
        case 0:
            return sample_box(rng, shape)
        case 1:
            return spaces.Discrete(int(rng.integers(1, 50)), start=int(rng.integers(min_start, 50)), dtype=dtype)
        case 2:
            shape = shape or (1,)
            return spaces.MultiDiscrete(rng.integers(1, 50, shape), dtype, start=rng.integers(min_start, 50, shape))
        case 3:
            return spaces.MultiBinary([3, [3], (1,), np.array([2]), shape or 1][rng.integers(5)])
        case 4:
            return spaces.Tuple([sample_space(rng, depth + 1) for _ in range(rng.integers(1, 4))])
    indices = rng.permutation(len(KEYS))[: rng.integers(1, 4)]
    return spaces.Dict([(KEYS[index], sample_space(rng, depth + 1)) for index in indices])


def describe_leaves(space):
    """Gymnasium's equality ignores the order of keys, and small differences in bounds."""
    return [
        (
            leaf.name,
            leaf.path,
            leaf.space.dtype,
            [np.asarray(getattr(leaf.space, name, 0)).tolist() for name in ("low", "high")],
        )
        for leaf in Layout(space, "obs").leaves
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_spaces_round_trip():
    rng = np.random.default_rng(0)
    for _ in range(400):
        space = sample_space(rng)
        loaded = space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False)))
        assert loaded == space
        assert describe_leaves(loaded) == describe_leaves(space)


@pytest.mark.parametrize("key", [Enum("Color", "RED").RED, frozenset(), float("nan")])
def test_unserializable_dict_key_is_rejected(key):
    with pytest.raises(zoo.ZooError, match="Dict key"):
        space_to_json(spaces.Dict({key: UNIT}))


def test_multibinary_list_form_evaluates_in_both_formats():
    space = spaces.MultiBinary([3])
    env = partial(Noise, spaces.Dict({(0, 1): space}), space)
    agent = zoo.load(train_tiny("ppo", env, steps=10).path)
    assert agent.action_space == space
    assert zoo.evaluate(agent, env, episodes=1).mean_length == 7

    format_1_space = space_from_json({"type": "MultiBinary", "shape": [3], "dtype": "int8"})
    agent = zoo.load(train_tiny("ppo", partial(Noise, format_1_space, format_1_space), steps=10).path)
    assert zoo.evaluate(agent, partial(Noise, space, space), episodes=1).mean_length == 7
    with pytest.raises(zoo.ZooError, match="acts in"):
        check_spaces(agent.policy, space, spaces.MultiBinary([1, 3]))
