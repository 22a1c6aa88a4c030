"""Environments that violate Gymnasium's contract, and unusual ones that satisfy it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import zoo
from support import run_to_completion, start_loop, train_tiny
from toy_envs import UNIT, Noise
from zoo.agents.evaluation import Evaluator
from zoo.storage.environment.restoring import make_env_config

PIXELS = spaces.Box(0, 255, (2,), np.uint8)
RESULT_FIELDS = ("observation", "reward", "terminated", "truncated", "info")


class ScriptedEnv(gym.Env):
    """Episodes of 7 steps. `overrides` replace fields of the result of step 50."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=UNIT, **overrides):
        self.observation_space, self.overrides, self.step_count = space, overrides, 0
        self.observation = spaces.unflatten(space, np.eye(spaces.flatdim(space))[0])

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        self.step_count += 1
        result = dict(zip(RESULT_FIELDS, (self.observation, 1.0, self.step_count % 7 == 0, False, {}), strict=True))
        return tuple((result | self.overrides if self.step_count == 50 else result).values())


class NoSeed(ScriptedEnv):
    def reset(self):
        return self.observation, {}


class NoOptions(ScriptedEnv):
    def reset(self, seed=None):
        return self.observation, {}


class ResetWithoutInfo(ScriptedEnv):
    def reset(self, *, seed=None, options=None):
        return self.observation


class FourValues(ScriptedEnv):
    def step(self, action):
        return self.observation, 1.0, True, {}


def run_training(env, **options):
    with start_loop("dqn", env, steps=60, warmup_steps=60, **options) as loop:
        run_to_completion(loop)


def run_evaluation(env, space=UNIT, **options):
    with start_loop("dqn", partial(ScriptedEnv, space)) as loop:
        return Evaluator(make_env_config(env, **options)).score(loop.policy, episodes=9, first_seed=0)


def get_error_line(function, *args, **kwargs):
    with pytest.raises(zoo.ZooError) as caught:
        function(*args, **kwargs)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def register(monkeypatch):
    def register_env(entry_point, **options):
        monkeypatch.setitem(gym.registry, "Case-v0", gym.envs.registration.EnvSpec("Case-v0", entry_point, **options))
        return "Case-v0"

    return register_env


@pytest.mark.parametrize(
    ("space", "overrides", "actual", "expected"),
    [
        (UNIT, {"terminated": (False,)}, "terminated=(False,)", "one bool"),
        (UNIT, {"terminated": np.array([True, True])}, "terminated=array([ True, True])", "one bool"),
        (UNIT, {"truncated": {}}, "truncated={}", "one bool"),
        (UNIT, {"truncated": "False"}, "truncated='False'", "one bool"),
        (UNIT, {"reward": None}, "reward=None", "one real number"),
        (UNIT, {"reward": np.ones(2)}, "reward=array([1., 1.])", "one real number"),
        (UNIT, {"reward": (1.0,)}, "reward=(1.0,)", "one real number"),
        (UNIT, {"info": None}, "info=None", "a dict"),
        (UNIT, {"observation": None}, "no valid obs in None", "Box("),
        (UNIT, {"observation": np.zeros(3)}, "shape (3,)", "shape (1,)"),
        (PIXELS, {"observation": np.float32([0.5, 1])}, "0.5 in an obs of dtype float32", "uint8"),
        (PIXELS, {"observation": np.array([300, 1])}, "300 in an obs of dtype int64", "uint8"),
        (spaces.Dict(image=PIXELS), {"observation": {"image": [0.5, 1]}}, "0.5 in an obs.image", "uint8"),
        (spaces.Discrete(3), {"observation": 1.5}, "1.5 in an obs", "integers"),
        (spaces.Discrete(3), {"observation": 3, "terminated": True}, "obs=3", "Discrete(3)"),
        (spaces.Discrete(3), {"observation": -1, "truncated": True}, "obs=-1", "Discrete(3)"),
    ],
)
def test_invalid_step_result_error_in_training_and_evaluation(space, overrides, actual, expected):
    env = partial(ScriptedEnv, space, **overrides)
    for message in (get_error_line(run_training, env), get_error_line(run_evaluation, env, space)):
        assert all(text in message for text in ("step() of", actual, "at step 50.", expected)), message


@pytest.mark.parametrize(
    ("space", "overrides", "actual"),
    [
        (UNIT, {"observation": np.float32([np.nan])}, "non-finite observation"),
        (UNIT, {"reward": np.inf}, "non-finite reward"),
        (spaces.Discrete(3), {"observation": 3}, "obs=3"),
    ],
)
def test_evaluation_rejects_non_finite_and_out_of_range_values(space, overrides, actual):
    message = get_error_line(run_evaluation, partial(ScriptedEnv, space, **overrides), space)
    assert actual in message and "at step 50." in message


@pytest.mark.parametrize(
    "overrides",
    [
        {"reward": np.float32([1]), "terminated": np.False_, "truncated": 0},
        {"reward": torch.ones(1), "terminated": np.array([False]), "truncated": torch.tensor(False)},
        {"reward": True, "observation": [255.0, 0.0]},
    ],
)
def test_equivalent_step_results_are_accepted(overrides):
    score = run_evaluation(partial(ScriptedEnv, PIXELS, **overrides), PIXELS)
    assert (score.mean_return, score.mean_length) == (7, 7)


@pytest.mark.parametrize("max_episode_steps", [None, 5])
@pytest.mark.parametrize(
    ("env_class", "expected"),
    [
        (NoSeed, "reset(self, *, seed=None, options=None)"),
        (NoOptions, "reset(self, *, seed=None, options=None)"),
        (ResetWithoutInfo, "must return (observation, info)"),
        (FourValues, "must return (observation, reward, terminated, truncated, info)"),
    ],
)
def test_old_gym_api_error_through_wrappers(env_class, expected, max_episode_steps, register):
    env_id = register(env_class, max_episode_steps=max_episode_steps)
    wrappers = [gym.wrappers.FlattenObservation] if max_episode_steps else []
    assert expected in get_error_line(run_training, env_id, wrappers=wrappers)
    assert expected in get_error_line(run_evaluation, env_id, wrappers=wrappers)


def test_user_code_error_keeps_type():
    class BuggyEnv(ScriptedEnv):
        def step(self, action):
            first, second = [action]
            return first, second

    with pytest.raises(ValueError, match="not enough values"):
        run_training(BuggyEnv, max_episode_steps=5)
    with pytest.raises(TypeError, match="has no len"):
        run_training(lambda: len(5))
    with pytest.raises(TypeError, match="has no len"):
        run_training(ScriptedEnv, wrappers=[lambda env: len(5)])


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        ("Hopper-v3", {}, "newest version is Hopper-v5"),
        ("GymV21Environment-v0", {}, "shimmy"),
        ("CartPole-v1", {"env_kwargs": {"max_episode_steps": 5}}, "use max_episode_steps="),
        (Noise, {"env_kwargs": {"max_episode_steps": 5}}, "use max_episode_steps="),
        ("CartPole-v1", {"wrappers": ["gymnasium.wrappers:FrameStackObservation"]}, "'stack_size'"),
        ("CartPole-v1", {"wrappers": ["gymnasium.wrappers.vector:ClipReward"]}, "for vector environments"),
        ("CartPole-v1", {"wrappers": [partial(gym.wrappers.FrameStackObservation, size=2)]}, "'size'"),
        ("CartPole-v1", {"wrappers": [lambda env: None]}, "must return a gymnasium.Env"),
        (lambda size: Noise(), {}, "'size'. Give it with env_kwargs="),
        (gym.Env, {}, "no valid observation_space"),
    ],
)
def test_build_error_is_one_line(env, options, expected):
    assert expected in get_error_line(run_training, env, **options)


@pytest.mark.parametrize(
    ("entry_point", "expected"),
    [("uninstalled_simulator:Env", "No module named 'uninstalled_simulator'"), (dict, "gymnasium.Env class")],
)
def test_invalid_entry_point_is_one_line(entry_point, expected, register):
    assert expected in get_error_line(run_training, register(entry_point))


def test_constructor_receives_max_episode_steps_kwarg(register):
    env_id = register(lambda max_episode_steps: Noise(length=max_episode_steps))
    assert make_env_config(env_id, env_kwargs={"max_episode_steps": 5}).make().unwrapped.length == 5


class LateMetadata(ScriptedEnv):
    def __init__(self, render_mode=None):
        super().__init__()
        self.metadata, self.render_mode = {"render_modes": ["rgb_array"], "render_fps": 10}, render_mode

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class WrapperEntryPoint(gym.Wrapper):
    def __init__(self, **kwargs):
        super().__init__(LateMetadata(**kwargs))


@pytest.mark.filterwarnings("error:.*render_mode")
@pytest.mark.parametrize("entry_point", [LateMetadata, WrapperEntryPoint])
def test_enjoy_records_with_instance_metadata(entry_point, register, tmp_path):
    run = train_tiny("dqn", register(entry_point), steps=10)
    assert [episode.length for episode in zoo.enjoy(run.path, video="play.gif")] == [7]
    assert (tmp_path / "play.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize("settings", [{"n_envs": 2}, {"eval_every": 10}])
def test_shared_instance_is_rejected(wrap, settings):
    env = ScriptedEnv()
    with pytest.raises(zoo.ZooError, match="same ScriptedEnv instance twice"):
        train_tiny("dqn", lambda: wrap(env), steps=20, **settings)
    run_training(lambda: env)  # The failed run has released it.


def test_instance_is_reusable_after_training():
    env = ScriptedEnv()
    run = train_tiny("dqn", lambda: env, steps=14)
    assert zoo.evaluate(run.path, lambda: env, episodes=3).mean_return == 7
