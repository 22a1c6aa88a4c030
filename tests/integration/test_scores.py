"""Presets reach their scores, and each special network learns a task that needs it."""

from functools import partial

import pytest

import zoo
from small_tasks import Stripe, Traffic
from support import load_weights

pytestmark = pytest.mark.slow


def train_and_evaluate(algorithm, env, **settings):
    return zoo.train(algorithm, env, eval_every=10**9, final_episodes=100, progress=False, **settings)


@pytest.mark.parametrize("algorithm", ["reinforce", "a2c", "dqn"])
def test_cartpole_score(algorithm):
    assert train_and_evaluate(algorithm, "CartPole-v1").score.mean_return >= 475


def test_a3c_reaches_cartpole_goal():
    """The run is not reproducible, so the test uses a goal and not the final score."""
    assert zoo.train("a3c", "CartPole-v1", goal=475, progress=False).reached_goal


@pytest.mark.parametrize("algorithm", ["ddpg", "sac", "sac-v"])
def test_pendulum_score(algorithm):
    assert train_and_evaluate(algorithm, "Pendulum-v1").score.mean_return >= -145


@pytest.mark.parametrize("algorithm", ["reinforce", "a2c"])
def test_frozen_lake_score_with_embedding(algorithm):
    run = train_and_evaluate(algorithm, "FrozenLake-v1", env_kwargs={"is_slippery": False})
    assert run.score.mean_return == 1
    assert any("embedding" in name for name in load_weights(run))


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "dqn", "sac", "td3", "ddpg"])
def test_image_task_score(algorithm):
    """ddpg uses its joint convolutional model."""
    if algorithm in ("ppo", "a2c"):
        settings = {"steps": 4000, "n_envs": 8, "rollout_steps": 16 if algorithm == "ppo" else 4}
    else:
        settings = {"steps": 900, "warmup_steps": 200, "batch_size": 32}
    env = partial(Stripe, discrete=algorithm in ("ppo", "a2c", "dqn"))
    assert train_and_evaluate(algorithm, env, threads=1, **settings).score.mean_return > -0.2


def test_ego_and_others_network_score():
    run = train_and_evaluate("ddpg", Traffic, ego_features=1, others_hidden=[32, 16], hidden=[32, 32], steps=2000)
    assert run.score.mean_return > -0.15
