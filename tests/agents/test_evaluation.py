import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import zoo
from support import start_loop, train_tiny
from toy_envs import UNIT, Constant, Noise
from zoo.agents import evaluation
from zoo.agents.evaluation import EvaluationAbortedError, Evaluator
from zoo.envs.episodes import Episode, compute_mean_info
from zoo.storage.environment.restoring import make_env_config

OBSERVATION = np.zeros(1, np.float32)


class LongEpisode(gym.Env):
    """The reward is -0.001 per step. After `length` steps, the episode is truncated with a bonus of 100."""

    observation_space = action_space = UNIT

    def __init__(self, length=None):
        self.length, self.step_count = length, 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return OBSERVATION, {}

    def step(self, action):
        self.time, self.step_count = self.time + 1, self.step_count + 1
        return OBSERVATION, 100 * (self.time == self.length) - 0.001, False, self.time == self.length, {}


@pytest.fixture
def policy():
    with start_loop("ppo", Constant) as loop:
        return loop.policy


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(evaluation, "MIN_TRUNCATION_STEPS", 10)
    monkeypatch.setattr(evaluation, "MIN_PROBE_STEPS", 200)


@pytest.mark.slow
def test_evaluate_completes_self_truncating_episode():
    env = partial(LongEpisode, 17_520)
    score = zoo.evaluate(train_tiny("ppo", env, steps=10).path, env, episodes=1)
    assert (score.mean_return, score.mean_length, score.cut_episodes) == (pytest.approx(82.48), 17_520, 0)


def test_default_step_limits(policy):
    evaluator = Evaluator(make_env_config(LongEpisode))
    evaluator.open()
    assert evaluator._get_step_limits(stochastic=False) == (10_000, 200_000)


def test_long_finite_episodes_are_not_truncated(policy, small_limits):
    score = Evaluator(make_env_config(partial(LongEpisode, 175))).score(policy, 3, 0)
    assert (score.mean_length, score.cut_episodes) == (175, 0)


def test_endless_env_is_probed_once_and_scored_at_fixed_length(policy, small_limits):
    env = LongEpisode()
    evaluator = Evaluator(make_env_config(lambda: env))
    first, second = (evaluator.score(policy, 3, 0) for _ in range(2))
    assert first == second and (first.mean_length, first.cut_episodes) == (10, 3)
    assert env.step_count == 200 + 5 * 10


def test_longest_episode_raises_step_limit(policy, small_limits):
    evaluator = Evaluator(make_env_config(partial(LongEpisode, 350)))
    assert evaluator.score(policy, 1, 0).cut_episodes == 1
    evaluator.longest_episode = 300
    assert evaluator.score(policy, 1, 0).mean_length == 350


def test_batched_episodes_equal_single_episodes():
    with start_loop("ppo", "CartPole-v1") as loop:
        evaluator = Evaluator(make_env_config("CartPole-v1"))
        expected = [episode for seed in range(53) for episode in evaluator.play(loop.policy, [seed])]
        assert len({episode.length for episode in expected}) > 1
        assert list(evaluator.play(loop.policy, range(53))) == expected


def test_should_stop_aborts_within_one_step(policy):
    env = LongEpisode(8)
    evaluator = Evaluator(make_env_config(lambda: env), should_stop=lambda: env.step_count == 5)
    with pytest.raises(EvaluationAbortedError):
        evaluator.score(policy, 1, 0)
    assert env.step_count == 5
    evaluator.should_stop = None
    assert evaluator.score(policy, 1, 0).mean_length == 8


class UnseededReset(Constant):
    def reset(self, *, seed=None, options=None):
        super().reset()
        return np.random.default_rng().random(1, np.float32), {}


class UnseededGenerator(Constant):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.np_random.random(), *rest


class UnseededStep(Constant):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.default_rng().random(), *rest


class GlobalGenerator(Constant):
    def __init__(self):
        super().__init__()
        np.random.rand()

    def reset(self, *, seed=None, options=None):
        super().reset()
        return np.float32([np.random.rand()]), {}


@pytest.mark.parametrize(
    ("env", "expected"),
    [(UnseededReset, False), (UnseededGenerator, False), (Noise, True), (Constant, True), (GlobalGenerator, True)],
)
def test_verify_seed_detects_ignored_seed_without_extra_steps(env, expected, policy):
    step_counter, instances = itertools.count(), []

    def make_env():
        instances.append(env())
        return gym.wrappers.TransformReward(instances[-1], lambda reward: next(step_counter) * 0.0)

    evaluator = Evaluator(make_env_config(make_env))
    score = evaluator.score(policy, 2, 0, verify_seed=True)
    assert evaluator.is_repeatable is expected
    assert (len(instances), next(step_counter)) == (1, 2 * score.mean_length)


@pytest.mark.parametrize(("env", "expected"), [(UnseededReset, False), (Noise, True)])
def test_run_stores_is_repeatable(env, expected):
    run = train_tiny("ppo", env, steps=10, eval_every=10, eval_episodes=1)
    assert zoo.load(run.path).config.score.is_repeatable is expected


@pytest.mark.parametrize(("env", "expected"), [(UnseededStep, False), (Noise, True)])
def test_repeated_evaluation_compares_transitions(env, expected, policy):
    evaluator = Evaluator(make_env_config(env))
    for _ in range(2):
        evaluator.score(policy, 2, 0)
    assert evaluator.is_repeatable is expected


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("steps_to_success", 40, 40),
        ("steps_to_success", 1, 1),
        ("success_margin", 0.5, 0.5),
        ("is_success", 1, 0.5),
        ("success", 1, 0.5),
        ("taskSuccess", 1, 0.5),
    ],
)
def test_mean_info_counts_absence_as_zero_only_for_success_flags(key, value, expected):
    assert compute_mean_info([Episode(0, 1, {key: value}), Episode(0, 1)]) == {key: expected}


def test_enjoy_prints_significant_digits(cli, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Tiny-v0", lambda: gym.wrappers.TransformReward(Constant(), lambda _: 4e-6))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    train_tiny("ppo", spec.id, steps=10, out="run")
    assert cli("enjoy run --episodes 1").stdout == "Episode 1: return 2.00e-05 in 5 steps\n"
