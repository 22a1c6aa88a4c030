"""Both variants of SAC against closed-form values."""

import math

import pytest
import torch
from gymnasium import spaces
from pytest import approx

from known_learners import (
    NO_DELAY,
    flatten_parameters,
    get_first_gradient,
    make_column,
    make_learner,
    make_transitions,
    run_update,
    set_linear_weights,
)
from support import start_loop
from toy_envs import Constant

parametrize_algorithms = pytest.mark.parametrize("algorithm", ["sac", "sac-v"])
# The second step is terminal.
BATCH = make_transitions(obs=[1, 2], action=[0.5, -0.5], reward=[1, 2], next_obs=[4, 9], discount=[0.5, 0])
# With no noise the action is 0.5. This std makes its log-probability 2.
LOG_STD = -2 - 0.5 * math.log(2 * math.pi) - math.log(0.75)


@pytest.fixture(autouse=True)
def disable_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)


def make_known_learner(algorithm, **settings):
    """Q1 = s + 2a and Q2 = 2.5, so for the actor's action the lower is 2 in the first state, and 2.5 in the second."""
    learner = make_learner(algorithm, **{"temperature": 0.5, "tau": 0.0} | NO_DELAY[algorithm] | settings)
    set_linear_weights(learner.actor, bias=[math.atanh(0.5), LOG_STD])
    set_linear_weights(learner.critics, [[1, 2], [0, 0]], [0, 2.5])
    if algorithm == "sac":
        set_linear_weights(learner.target_critics.network, [[1, 4], [1, 4]], [0, -1])
    else:
        set_linear_weights(learner.value, bias=3)
        set_linear_weights(learner.target_value.network, weight=1)
    return learner


@pytest.mark.parametrize(("temperature", "target"), [(0.5, 3), (1.5, 2)])
def test_sac_losses(temperature, target):
    # The first target is 1 + 0.5 * (5 - 2 * temperature), and the second is 2. Q1 gives 2 and 1.
    errors = [2 - target, 1 - 2, 2.5 - target, 2.5 - 2]
    expected = {"critic_loss": sum(error**2 for error in errors) / 4, "actor_loss": 2 * temperature - 2.25}
    metrics = run_update(make_known_learner("sac", temperature=temperature), BATCH)
    assert metrics == approx(expected | {"entropy": -2, "temperature": temperature})


def test_sac_v_losses():
    # V gives 3 against soft values of 1 and 1.5. The critics' targets are 1 + 0.5 * 4 and 2.
    learner = make_known_learner("sac-v")
    expected = {"value_loss": 0.5 * (4 + 2.25) / 2, "critic_loss": (1 + 1 + 0.25 + 0.25) / 4, "actor_loss": -1.25}
    assert run_update(learner, BATCH) == approx(expected | {"entropy": -2, "temperature": 0.5})
    assert get_first_gradient(learner.critic_optimizer)[:2] == approx([2.5, 1.75])


@parametrize_algorithms
def test_gradients_are_isolated_per_network(algorithm):
    learner = make_known_learner(algorithm, learn_temperature=False)
    run_update(learner, BATCH)
    assert get_first_gradient(learner.critic_optimizer)[-6:] == approx([-1.5, 0, 0.25, -0.25, -1, 0], abs=1e-5)
    # The log-probability has the slope 2 tanh(u) = 1 in the mean and -1 in log_std. Q1 has 2 * 0.75, in one row.
    assert get_first_gradient(learner.actor_optimizer)[-2:] == approx([0.5 - 0.75, -0.5])


@parametrize_algorithms
@pytest.mark.parametrize(
    ("settings", "change"),
    [({}, 0.1), ({"target_entropy": -3.0}, -0.1), ({"target_entropy": 0.0}, 0.1), ({"learn_temperature": False}, 0)],
)
def test_temperature_increases_while_entropy_is_below_target(algorithm, settings, change):
    learner = make_known_learner(algorithm, learning_rate=0.1, **settings)
    run_update(learner, BATCH)
    assert run_update(learner, BATCH)["temperature"] == approx(0.5 * math.exp(change))


@pytest.mark.parametrize(("algorithm", "target"), [("sac", -2.25), ("sac-v", -3)])
def test_auto_target_entropy_follows_action_size(algorithm, target):
    learner = make_learner(algorithm, spaces.Box(-1, 1, (3,)), **NO_DELAY[algorithm])
    entropy = run_update(learner, BATCH._replace(action=torch.zeros(2, 3)))["entropy"]
    assert get_first_gradient(learner.actor_optimizer)[-1] == approx(entropy - target)


def test_policy_delay_skips_the_actor_and_the_temperature():
    learner = make_known_learner("sac", policy_delay=3, learning_rate=0.1)
    assert ["actor_loss" in run_update(learner, BATCH) for _ in range(6)] == [False, False, True] * 2
    assert (learner.critic_optimizer.count, learner.actor_optimizer.count) == (6, 2)


def test_saved_actor_is_the_polyak_average():
    learner = make_known_learner("sac", tau=0.25)
    set_linear_weights(learner.saved_actor)
    run_update(learner, BATCH)
    assert flatten_parameters(learner.saved_actor) == approx(0.25 * flatten_parameters(learner.actor))


def test_tau():
    sac, sac_v = make_known_learner("sac", tau=0.25), make_known_learner("sac-v", tau=0.25)
    run_update(sac, BATCH), run_update(sac_v, BATCH)
    assert flatten_parameters(sac.target_critics).tolist() == [1, 3.5, 0.75, 3, 0, -0.125]
    assert flatten_parameters(sac_v.target_value).tolist() == [0.75, 0.75]


@parametrize_algorithms
def test_actor_and_critic_learning_rates_are_independent(algorithm):
    learner = make_known_learner(algorithm, learning_rate=0.01, critic_learning_rate=0.125)
    run_update(learner, BATCH)
    assert flatten_parameters(learner.critics)[0] == approx(1.125)
    assert flatten_parameters(learner.actor)[-1] == approx(LOG_STD + 0.01)


@parametrize_algorithms
def test_reward_scale(algorithm):
    with start_loop(algorithm, Constant, reward_scale=10) as loop:
        loop.advance()
        assert loop.sampler.make_batch(loop.sampler.to_tensors(loop.sampler.sample())).reward.unique().tolist() == [10]


def test_mode_is_tanh_of_mean_for_any_std():
    actor = make_known_learner("sac").actor
    set_linear_weights(actor, bias=[math.atanh(0.5), 1000])
    policy = actor({"obs": make_column([0])})
    assert policy.mode().item() == approx(0.5)
    assert policy.sample_with_log_prob()[1].isfinite()
