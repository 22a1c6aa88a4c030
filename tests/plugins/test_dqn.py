"""DQN against closed-form values."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import zoo
from known_learners import (
    TWO_CHOICES,
    flatten_parameters,
    get_first_gradient,
    make_column,
    make_learner,
    make_transitions,
    run_update,
    set_linear_weights,
)
from support import run_to_completion, start_loop, train_tiny
from toy_envs import Constant

# The second step is terminal.
BATCH = make_transitions(obs=[1, 2], action=[0, 1], reward=[1, 2], next_obs=[4, 9], discount=[0.5, 0])


def make_known_learner(**settings):
    """Q = (s, 5) and its target is (10, 6): in the state 4, the two prefer different actions."""
    learner = make_learner("dqn", TWO_CHOICES, **{"huber_delta": 100.0, "max_grad_norm": 1e6, "tau": 0.0} | settings)
    set_linear_weights(learner.actor, [1, 0], [0, 5])
    set_linear_weights(learner.target.network, bias=[10, 6])
    return learner


@pytest.mark.parametrize(("double", "error"), [(True, 1 - 4), (False, 1 - 6)])
def test_loss(double, error):
    learner = make_known_learner(double=double)
    assert run_update(learner, BATCH) == approx({"critic_loss": 0.5 * (error**2 + 3**2) / 2, "value": 3})
    assert get_first_gradient(learner.optimizer) == approx([error / 2, 3, error / 2, 1.5])


def test_huber_delta():
    learner = make_known_learner(double=False, huber_delta=4.0)
    assert run_update(learner, BATCH)["critic_loss"] == approx((4 * (5 - 2) + 0.5 * 9) / 2)
    assert get_first_gradient(learner.optimizer)[2:] == approx([-2, 1.5])


def test_max_grad_norm():
    learner = make_known_learner(max_grad_norm=0.5)
    run_update(learner, BATCH)
    assert np.linalg.norm(get_first_gradient(learner.optimizer)) == approx(0.5, rel=1e-4)


@pytest.mark.parametrize(("double", "mask", "error"), [(True, [1, 0], -5), (False, [0, 1], -3), (True, [0, 0], -5)])
def test_target_uses_only_allowed_actions(double, mask, error):
    next_obs = BATCH.next_obs | {"action_mask": torch.tensor([mask, [0, 0]])}
    metrics = run_update(make_known_learner(double=double, action_mask=True), BATCH._replace(next_obs=next_obs))
    assert metrics["critic_loss"] == approx(0.5 * (error**2 + 3**2) / 2)


def test_multi_discrete_value_is_sum_over_dimensions():
    learner = make_learner("dqn", spaces.MultiDiscrete([2, 3]), huber_delta=100.0)
    for network in (learner.actor, learner.target.network):
        set_linear_weights(network, bias=[1, 2, 10, 30, 20])
    metrics = run_update(learner, make_transitions([0], [[0, 2]], [1], [0], [0.5]))
    assert metrics == approx({"value": 21, "critic_loss": 0.5 * (21 - 17) ** 2})


def test_soft_targets():
    learner = make_known_learner(tau=0.25)
    run_update(learner, BATCH)
    assert flatten_parameters(learner.target).tolist() == [0.25, 0, 7.5, 5.75]


def test_hard_targets():
    learner, biases = make_known_learner(hard_targets=True, target_every=3, tau=0.25), []
    for _ in range(3):
        run_update(learner, BATCH)
        biases.append(flatten_parameters(learner.target)[-1])
    assert biases == [6, 6, 5]


def test_epsilon_follows_schedule_and_actor_uses_final_value():
    learner, obs = make_known_learner(epsilon="1..0.2@0.5"), {"obs": make_column([0] * 4000)}
    for progress, frequency in [(0, 0.5), (0.25, 0.3), (0.9, 0.1)]:
        learner.scalars.advance(progress)
        assert (learner.explore(obs, None).action == 0).float().mean().item() == approx(frequency, abs=0.025)
    assert learner.actor(obs).describe()["probabilities"][0, 0].tolist() == approx([0.1, 0.9])


def test_epsilon_above_one_is_rejected():
    with pytest.raises(zoo.ZooError, match=r"epsilon is .* at most 1"):
        train_tiny("dqn", "CartPole-v1", epsilon="5..0.1")


def test_n_step():
    with start_loop("dqn", partial(Constant, TWO_CHOICES), steps=5, gamma=0.5, n_step=3, batch_size=64) as loop:
        batch = run_to_completion(loop).sampler.sample()
    assert set(zip(batch["reward"], batch["discount"], strict=True)) == {(1.75, 0.125), (1.5, 0.25), (1, 0.5)}


@pytest.mark.parametrize("hard_targets", [False, True])
def test_target_is_saved_only_where_it_is_an_average(hard_targets):
    learner = make_learner("dqn", TWO_CHOICES, hard_targets=hard_targets)
    assert learner.saved_actor is (learner.actor if hard_targets else learner.target.network)
