from functools import partial
from itertools import product

import numpy as np
import pytest
from gymnasium import spaces
from torch.nn.utils import parameters_to_vector

import zoo
from support import make_tiny_settings, run_to_completion, start_loop, train_tiny
from toy_envs import UNIT, Noise

OBSERVATIONS = {
    "offset": spaces.Discrete(3, start=-1),
    "tuple": spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]),
    "nested": spaces.Dict([("z", UNIT), ("a", spaces.Dict(bits=spaces.MultiBinary(3), at=spaces.Discrete(4)))]),
    "float64": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": spaces.Box(0, 1, ()),
    "multi": spaces.MultiDiscrete([[2], [3]], start=[[1], [-1]]),
    "channels last": spaces.Box(0, 255, (36, 36, 4), np.uint8),
    "channels first": spaces.Box(0, 255, (4, 36, 36), np.uint8),
    "image and vector": spaces.Dict(camera=spaces.Box(0, 255, (20, 24), np.uint8), joints=UNIT),
}
CONTINUOUS = {
    "uneven": spaces.Box(np.float32([0, -5]), np.float32([1, 20])),
    "float64": spaces.Box(-0.1, 0.3, (2,), np.float64),
    "matrix": spaces.Box(-1, 1, (5, 5)),
    "scalar": spaces.Box(-1, 1, ()),
    "dict": spaces.Dict(left=UNIT, right=spaces.Box(2, 3, (2,))),
}
OTHER_ACTIONS = {
    "offset": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([[2], [2]]),
    "ragged": spaces.MultiDiscrete([2, 5]),
    "binary": spaces.MultiBinary(3),
    "hybrid": spaces.Tuple([spaces.Discrete(3), UNIT]),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
}
# Each of a3c's workers runs a2c.
ANY_ACTION = ["reinforce", "a2c", "ppo"]
BOUNDED_ONLY = ["ddpg", "td3", "sac", "sac-v"]
ALGORITHMS = [*ANY_ACTION, *BOUNDED_ONLY, "dqn"]
DISCRETE = ["offset", "multi", "ragged", "binary"]
SHORT_SETTINGS = {"steps": 21, "rollout_steps": 8, "warmup_steps": 14, "batch_size": 4}


def get_short_settings(algorithm):
    return {name: value for name, value in SHORT_SETTINGS.items() if name in make_tiny_settings(algorithm)}


def get_action_space(algorithm):
    return OTHER_ACTIONS["offset"] if algorithm == "dqn" else CONTINUOUS["uneven"]


def check_weights_update(algorithm, observation_space, action_space, **settings):
    """`Noise` rejects any action outside its space."""
    env = partial(Noise, observation_space, action_space)
    with start_loop(algorithm, env, threads=1, **get_short_settings(algorithm), **settings) as loop:
        initial_weights = parameters_to_vector(loop.learner.actor.parameters())
        run_to_completion(loop)
        assert not parameters_to_vector(loop.learner.actor.parameters()).equal(initial_weights)
    return loop


def check_trains_and_acts(algorithm, observation_space, action_space, **settings):
    run = train_tiny(
        algorithm,
        partial(Noise, observation_space, action_space),
        threads=1,
        **get_short_settings(algorithm),
        **settings,
    )
    agent = zoo.load(run.path)
    assert (agent.observation_space, agent.action_space) == (observation_space, action_space)
    for deterministic in (True, False):
        action = agent.act(observation_space.sample(), deterministic)
        assert action_space.contains(action)
        for name, space in action_space.items():
            if space.shape is not None:
                assert (action[name].shape, action[name].dtype) == (space.shape, space.dtype)


@pytest.mark.parametrize("frame_stack", [1, 3])
@pytest.mark.parametrize("name", OBSERVATIONS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_supports_observation_space(algorithm, name, frame_stack):
    check_weights_update(algorithm, OBSERVATIONS[name], get_action_space(algorithm), frame_stack=frame_stack)


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize("algorithm", ANY_ACTION + BOUNDED_ONLY)
def test_training_supports_continuous_actions(algorithm, name):
    check_weights_update(algorithm, UNIT, CONTINUOUS[name])


@pytest.mark.parametrize(("algorithm", "name"), [*product(ANY_ACTION, OTHER_ACTIONS), *product(["dqn"], DISCRETE)])
def test_training_supports_other_actions(algorithm, name):
    check_weights_update(algorithm, UNIT, OTHER_ACTIONS[name])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_combined_spaces_save_and_load(algorithm):
    discrete = {f"other {name}": OTHER_ACTIONS[name] for name in (DISCRETE if algorithm == "dqn" else OTHER_ACTIONS)}
    actions = ({} if algorithm == "dqn" else CONTINUOUS) | ({} if algorithm in BOUNDED_ONLY else discrete)
    check_trains_and_acts(algorithm, spaces.Dict(OBSERVATIONS), spaces.Dict(actions), frame_stack=2)


@pytest.mark.parametrize("name", [*CONTINUOUS, *OTHER_ACTIONS])
def test_act_returns_action_space_shape_and_dtype(name):
    space = (CONTINUOUS | OTHER_ACTIONS)[name]
    action = zoo.load(train_tiny("ppo", partial(Noise, UNIT, space), steps=40).path).act(UNIT.sample())
    assert space.contains(action)
    assert space.shape is None or (action.shape, action.dtype) == (space.shape, space.dtype)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_act_accepts_observation_space(name):
    check_trains_and_acts("td3", OBSERVATIONS[name], CONTINUOUS["dict"], frame_stack=3)


def test_joint_model_saves_and_loads():
    check_trains_and_acts("ddpg", OBSERVATIONS["channels last"], CONTINUOUS["dict"], frame_stack=2)


@pytest.mark.parametrize("algorithm", [*BOUNDED_ONLY, "dqn"])
def test_replay_stores_each_frame_once_as_uint8(algorithm):
    loop = check_weights_update(algorithm, OBSERVATIONS["channels last"], get_action_space(algorithm), frame_stack=4)
    state = loop.sampler.buffer.state_dict()
    # The 21 steps, the frame that the next would be taken from, and the last frames of three episodes.
    assert state["frames.obs"].nbytes + state["final_frames.obs"].nbytes == (21 + 1 + 3) * 36 * 36 * 4


def test_dict_key_order_is_preserved():
    run = train_tiny("ppo", partial(Noise, OBSERVATIONS["nested"]), steps=40)
    assert list(zoo.load(run.path).observation_space.keys()) == ["z", "a"]


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
@pytest.mark.parametrize("algorithm", BOUNDED_ONLY)
def test_unbounded_actions_error_suggests_fix(algorithm, bound, tmp_path):
    with pytest.raises(zoo.ZooError, match=r"needs finite bounds.*real bounds, or use:.*ppo"):
        train_tiny(algorithm, partial(Noise, UNIT, spaces.Box(-bound, bound, (1,))))
    assert not list(tmp_path.iterdir())


def test_unsupported_action_space_error_suggests_algorithms():
    with pytest.raises(zoo.ZooError, match=r"td3 takes continuous actions.*Discrete\(2\).*use:.*ppo"):
        train_tiny("td3", "CartPole-v1")


def test_variable_shape_space_is_rejected():
    with pytest.raises(zoo.ZooError, match="Text spaces have no fixed array shape"):
        train_tiny("ppo", partial(Noise, spaces.Text(5)))
