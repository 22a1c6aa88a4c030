"""Bugs that are known from other libraries, tested on every algorithm that they could affect.

a3c's workers run the loop that is stepped here; test_a3c.py covers its processes.
"""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import zoo
from known_learners import NO_DELAY, TWO_CHOICES, make_learner, make_transitions, run_update, set_linear_weights
from small_tasks import BadlyScaled
from support import make_tiny_settings, run_to_completion, start_loop, train_tiny
from toy_envs import UNIT, Constant, Counter, Noise
from zoo.registry.plugins import get_registry

ON_POLICY = ["reinforce", "a2c", "ppo"]
OFF_POLICY = ["ddpg", "td3", "sac", "sac-v", "dqn"]
ASYMMETRIC_BOX = spaces.Box(np.float32([0, -5]), np.float32([1, 20]))


def get_action_space(algorithm):
    return TWO_CHOICES if algorithm == "dqn" else UNIT


def record_batches(loop, monkeypatch):
    batches, learn = [], loop.learner.update
    monkeypatch.setattr(loop.learner, "update", lambda batch: batches.append(batch) or learn(batch))
    return batches


def compute_value(learner, obs):
    if hasattr(learner, "compute_policy_and_value"):
        return learner.compute_policy_and_value(obs)[1]
    if not hasattr(learner, "critics"):
        return learner.actor.compute_values(obs).amax()
    return learner.critics(obs, torch.zeros(1, 1)) if hasattr(learner.settings, "buffer_size") else learner.critics(obs)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("a2c", {"rollout_steps": 3}),
        ("a2c", {"rollout_steps": 7, "n_step": 2, "twin_critics": True, "tau": 0.5, "steps": 1400}),
        ("a2c", {"rollout_steps": 1, "whole_episodes": True}),
        ("a3c", {"rollout_steps": 3}),
        ("ppo", {"rollout_steps": 7}),
        ("ddpg", {}),
        ("td3", {"policy_delay": 1, "replay_recency": 0}),
        ("sac", {"temperature": 1e-6, "learn_temperature": False}),
        ("sac-v", {"temperature": 1e-6, "learn_temperature": False, "steps": 350}),
        ("dqn", {"updates_per_step": 1}),
    ],
)
def test_truncation_bootstraps(algorithm, settings):
    """Rewards of 1 at a gamma of 0.9 are worth 10. Treating the limit of 5 steps as an end would give at most 4.1."""
    base_settings = (
        {"steps": 250, "tau": 1, "warmup_steps": 10, "n_step": 3} if algorithm in OFF_POLICY else {"steps": 600}
    )
    settings = (
        {"gamma": 0.9, "hidden": [], "learning_rate": "0.5..0", "normalize_rewards": False} | base_settings | settings
    )
    with start_loop(algorithm, partial(Constant, get_action_space(algorithm)), **settings) as loop:
        values = compute_value(run_to_completion(loop).learner, loop.policy.preprocessor({"obs": torch.ones(1, 1)}))
    assert values.flatten().tolist() == approx([10] * values.numel(), abs=0.3)


@pytest.mark.parametrize("algorithm", ON_POLICY[:2] + OFF_POLICY)
def test_batches_neither_cross_resets_nor_alias_env_arrays(algorithm, monkeypatch):
    lengths = iter([3, 5])

    def make_env():
        env = Counter(next(lengths))
        env.action_space = get_action_space(algorithm)
        return env

    settings = {"n_step": 2, "steps": 70} if algorithm in OFF_POLICY else {"rollout_steps": 4, "steps": 40}
    unscaled = {"gamma": 1, "normalize_observations": False, "normalize_rewards": False, "reward_scale": 1}
    with start_loop(algorithm, make_env, n_envs=2, **unscaled, **settings) as loop:
        batches = record_batches(loop, monkeypatch)
        run_to_completion(loop)
    assert batches
    for batch in batches:
        first, last = batch.obs["obs"][..., 0], batch.next_obs["obs"][..., 0]
        # The rewards are the numbers after `first`, up to `last`.
        assert (last > first).all() and batch.reward.equal((last * (last + 1) - first * (first + 1)) / 2)


@pytest.mark.parametrize("algorithm", ON_POLICY + OFF_POLICY[:-1])
def test_noise_is_rescaled_once_per_dimension(algorithm):
    actions = []

    def make_env():
        return gym.wrappers.TransformAction(
            Noise(UNIT, ASYMMETRIC_BOX), lambda action: actions.append(action) or action, ASYMMETRIC_BOX
        )

    std_settings = {"initial_std": 0.1} if algorithm in ON_POLICY else {} if "sac" in algorithm else {"noise": 0.1}
    with start_loop(algorithm, make_env, hidden=[], n_envs=10, **std_settings) as loop:
        set_linear_weights(loop.learner.actor, bias=[0, 0, math.log(0.1), math.log(0.1)] if "sac" in algorithm else 0)
        for _ in range(60):
            loop.collector.step()
    assert np.mean(actions, 0) == approx([0.5, 7.5], rel=0.03)
    assert np.std(actions, 0) == approx([0.05, 1.25], rel=0.12)


@pytest.mark.parametrize("algorithm", ON_POLICY + OFF_POLICY)
def test_losses_are_finite_with_one_step_episodes_and_batch_size_1(algorithm):
    minimal_settings = {
        name: 1 for name in ("rollout_steps", "batch_size", "warmup_steps") if name in make_tiny_settings(algorithm)
    }
    with start_loop(
        algorithm, partial(Noise, UNIT, get_action_space(algorithm), length=1), steps=12, **minimal_settings
    ) as loop:
        metrics = run_to_completion(loop).metrics()
    assert metrics["updates"] > 1 and all(map(math.isfinite, metrics.values()))


@pytest.mark.parametrize("whole_episodes", [False, True])
def test_rollout_one_step_longer_than_minibatch(whole_episodes):
    settings = {"rollout_steps": 17, "batch_size": 16, "whole_episodes": whole_episodes}
    with start_loop("ppo", partial(Noise, length=17), steps=17, epochs=1, **settings) as loop:
        metrics = run_to_completion(loop).metrics()
    assert metrics["updates"] == 2 and all(map(math.isfinite, metrics.values()))


@pytest.mark.parametrize("algorithm", ["sac", "sac-v"])
def test_entropy_of_saturated_actor(algorithm):
    learner = make_learner(algorithm, **NO_DELAY[algorithm])
    set_linear_weights(learner.actor, bias=[20, 0])
    zeros = [0.0] * 2000
    metrics = run_update(learner, make_transitions(zeros, zeros, zeros, zeros, zeros))
    assert metrics["entropy"] == approx(0.5 + 0.5 * math.log(2 * math.pi) + math.log(4) - 40, abs=0.2)
    assert learner.actor_optimizer.mean.isfinite().all()


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_each_update_gets_distinct_batch(algorithm, monkeypatch):
    with start_loop(algorithm, partial(Noise, UNIT, get_action_space(algorithm)), steps=51, updates_per_step=4) as loop:
        batches = record_batches(loop, monkeypatch)
        run_to_completion(loop)
    assert len(batches) == len({tuple(batch.reward.tolist()) for batch in batches}) == 4


class MixedLengthEnv(Constant):
    def reset(self, *, seed=None, options=None):
        self.length = 100 if seed % 2 else 1
        return super().reset()

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, self.time == self.length, False, {}


@pytest.mark.parametrize("algorithm", ON_POLICY + OFF_POLICY)
def test_scores_are_raw_and_unbiased_by_episode_length(algorithm):
    scaling = {"reward_scale": 10, "normalize_rewards": True, "eval_every": 1000, "eval_episodes": 2}
    run = train_tiny(algorithm, partial(MixedLengthEnv, get_action_space(algorithm)), steps=60, **scaling)
    assert run.score.mean_return == 50.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        ("reinforce", 12_000),
        ("a2c", 12_000),
        ("a3c", 12_000),
        ("ppo", 8192),
        ("ddpg", 1500),
        ("td3", 1700),
        ("sac", 1500),
        ("sac-v", 1500),
        ("dqn", 4000),
    ],
)
def test_defaults_learn_from_badly_scaled_observations(algorithm, steps):
    env = partial(BadlyScaled, discrete="discrete" in get_registry().get_algorithm(algorithm).actions)
    run = zoo.train(algorithm, env, steps=steps, eval_every=steps, final_episodes=100, progress=False)
    # Ignoring the observation scores -0.4. A few dozen policy-gradient steps get only slightly above that.
    assert run.score.mean_return > (-0.25 if algorithm in ("reinforce", "a2c", "a3c") else -0.15)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*ON_POLICY, "dqn"])
def test_evaluation_without_time_limit_truncates_and_warns(algorithm, caplog):
    run = train_tiny(algorithm, "CliffWalking-v1", steps=10, eval_every=10, eval_episodes=1, final_episodes=1)
    assert run.score.cut_episodes == 1 and "Truncated 1 of 1 episodes" in caplog.text
