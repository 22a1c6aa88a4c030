"""REINFORCE, A2C and PPO against closed-form values. Gamma is 0.5."""

import math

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
    make_rollout,
    run_update,
    set_linear_weights,
)
from support import train_tiny
from toy_envs import UNIT
from zoo.plugin import Minibatch

# The policy below takes action 0 a quarter of the time.
LOG_PROB_0, LOG_PROB_1 = math.log(0.25), math.log(0.75)
ENTROPY = -0.25 * LOG_PROB_0 - 0.75 * LOG_PROB_1
# The entropy's slope for the first logit is -p (log p + H); for the second, its negative.
ENTROPY_SLOPE = -0.25 * (LOG_PROB_0 + ENTROPY)
IMAGE = spaces.Box(0, 255, (16, 16), np.uint8)


def make_known_learner(algorithm, **settings):
    learner = make_learner(algorithm, TWO_CHOICES, **settings)
    set_linear_weights(learner.actor, bias=[0, math.log(3)])
    return learner


class TestReinforce:
    def test_loss_sums_over_an_episode(self):
        learner = make_known_learner("reinforce", standardize_returns=False, entropy_bonus=0)
        metrics = run_update(learner, make_rollout([0] * 4, [0, 1, 1, 0], [1, 2, 4, 99], [0] * 4, "..x_"))
        # The returns are 3, 4 and 4.
        assert metrics == approx({"policy_loss": -3 * LOG_PROB_0 - 8 * LOG_PROB_1, "entropy": ENTROPY})
        assert get_first_gradient(learner.optimizer) == approx([0, 0, -0.25, 0.25], abs=1e-6)

    def test_loss_averages_over_episodes(self):
        learner = make_known_learner("reinforce", standardize_returns=False)
        metrics = run_update(learner, make_rollout([0] * 3, [0, 1, 1], [1, 2, 4], [0] * 3, "|.x"))
        assert metrics["policy_loss"] == approx((-1 * LOG_PROB_0 - 8 * LOG_PROB_1) / 2)

    def test_returns_are_standardized_without_the_padding(self):
        metrics = run_update(
            make_known_learner("reinforce"), make_rollout([0] * 4, [0, 1, 1, 0], [0, 0, 0, 9], [0] * 4, "..x_")
        )
        assert metrics["policy_loss"] == 0
        # Returns of 2, 4 and 6 become -1, 0 and 1.
        metrics = run_update(
            make_known_learner("reinforce"), make_rollout([0] * 4, [0, 1, 1, 0], [0, 1, 6, 9], [0] * 4, "..x_")
        )
        assert metrics["policy_loss"] == approx(LOG_PROB_0 - LOG_PROB_1)

    def test_one_step_episode_keeps_its_return(self):
        metrics = run_update(make_known_learner("reinforce"), make_rollout([0], [0], [2], [0], "x"))
        assert metrics["policy_loss"] == approx(-2 * LOG_PROB_0)

    def test_entropy_bonus_is_summed_like_the_loss(self):
        learner = make_known_learner("reinforce", entropy_bonus=0.1)
        run_update(learner, make_rollout([0] * 3, [0] * 3, [0] * 3, [0] * 3, ".x_"))
        assert get_first_gradient(learner.optimizer)[2:] == approx([-0.2 * ENTROPY_SLOPE, 0.2 * ENTROPY_SLOPE])

    def test_continuous_actions(self):
        learner = make_learner("reinforce", initial_std=2.0)
        set_linear_weights(learner.actor)
        metrics = run_update(learner, make_rollout([0], [2.0], [3], [0], "x"))
        assert metrics["policy_loss"] == approx(3 * (0.5 + math.log(2) + 0.5 * math.log(2 * math.pi)))

    def test_unfinished_episodes_are_rejected(self):
        with pytest.raises(zoo.ZooError, match=r"whole_episodes.*no critic"):
            train_tiny("reinforce", "CartPole-v1", whole_episodes=False)


class TestA2c:
    """V(s) = s, over the states 1, 2, 4 and then 8, with rewards of 2."""

    @staticmethod
    def make_batch(ends="..."):
        return make_rollout([1, 2, 4], [0, 1, 1], [2, 2, 2], [2, 4, 8], ends)

    @staticmethod
    def build_learner(**settings):
        learner = make_known_learner("a2c", **{"max_grad_norm": 1e6} | settings)
        set_linear_weights(learner.critics, weight=1)
        return learner

    @pytest.mark.parametrize(
        ("ends", "n_step", "advantages"),
        [
            ("...", 1, [2, 2, 2]),
            ("...", 2, [3, 3, 2]),
            ("...", None, [3.5, 3, 2]),
            ("..|", None, [3.5, 3, 2]),  # Monte Carlo, ending in the value of the final observation.
            ("..x", None, [2.5, 1, -2]),  # Monte Carlo.
            ("x..", 2, [1, 3, 2]),
            (".x_", None, [2, 0]),
        ],
    )
    def test_losses(self, ends, n_step, advantages):
        batch = self.make_batch(ends)
        metrics = run_update(self.build_learner(n_step=n_step), batch)
        log_probs = [LOG_PROB_0, LOG_PROB_1, LOG_PROB_1][: len(advantages)]
        policy_loss = -np.mean(np.multiply(advantages, log_probs))
        assert metrics == approx(
            {"policy_loss": policy_loss, "value_loss": np.mean(np.square(advantages)), "entropy": ENTROPY}
        )
        assert batch.ended.equal(self.make_batch(ends).ended)

    def test_returns_and_advantages_are_detached(self):
        learner = self.build_learner(n_step=1, value_weight=0.25)
        run_update(learner, self.make_batch())
        # Each error is -2, so the slope of the mean square is -4 times the mean input.
        assert get_first_gradient(learner.critic_optimizer) == approx([0.25 * -4 * 7 / 3, 0.25 * -4])

    def test_twin_critics_both_train_and_minimum_is_used(self):
        learner = self.build_learner(n_step=1, twin_critics=True, value_weight=1.0)
        set_linear_weights(learner.critics, weight=1, bias=[5, 0])
        metrics = run_update(learner, self.make_batch())
        assert metrics["value_loss"] == approx((3**2 + 2**2) / 2)
        assert metrics["policy_loss"] == approx(-2 * (LOG_PROB_0 + 2 * LOG_PROB_1) / 3)
        assert get_first_gradient(learner.critic_optimizer)[2:] == approx([3, -2])

    def test_returns_use_target_critic_and_advantages_use_online_critic(self):
        learner = self.build_learner(n_step=1, tau=0.25)
        set_linear_weights(learner.target_critics.network)
        metrics = run_update(learner, self.make_batch())
        assert metrics["value_loss"] == approx((1 + 0 + 4) / 3)
        assert metrics["policy_loss"] == approx(-2 * (LOG_PROB_0 + 2 * LOG_PROB_1) / 3)
        assert flatten_parameters(learner.target_critics).tolist() == [0.25, 0]

    def test_critic_first_takes_advantages_from_updated_critic(self):
        learner = self.build_learner(n_step=1, critic_first=True, critic_learning_rate=1)
        metrics = run_update(learner, self.make_batch())
        # Adam's first step equals its learning rate, so V(s) = 2s + 1, and each advantage is 2 + 0.5 - 1.
        assert flatten_parameters(learner.critics).tolist() == approx([2, 1], abs=1e-4)
        assert metrics["policy_loss"] == approx(-1.5 * (LOG_PROB_0 + 2 * LOG_PROB_1) / 3, abs=1e-4)

    def test_entropy_bonus(self):
        learner = self.build_learner(entropy_bonus=0.1)
        run_update(learner, make_rollout([0, 0], [0, 0], [0, 0], [0, 0], ".x"))
        assert get_first_gradient(learner.actor_optimizer)[2:] == approx([-0.1 * ENTROPY_SLOPE, 0.1 * ENTROPY_SLOPE])

    def test_max_grad_norm(self):
        learner = self.build_learner(max_grad_norm=0.01)
        run_update(learner, self.make_batch())
        norms = [
            np.linalg.norm(get_first_gradient(each)) for each in (learner.actor_optimizer, learner.critic_optimizer)
        ]
        assert norms == approx([0.01, 0.01], rel=1e-3)

    @pytest.mark.parametrize("critic_first", [False, True])
    def test_value_loss_trains_shared_encoder(self, critic_first):
        settings = {"embedding": 2, "share_encoder": True, "critic_first": critic_first, "learning_rate": 0.1}
        learner = make_learner("a2c", TWO_CHOICES, TWO_CHOICES, **settings)
        set_linear_weights(learner.actor)  # So that the policy's loss has no gradient for the encoder.
        before, states = flatten_parameters(learner.actor.encoder), {"obs": torch.zeros(3, 1, dtype=torch.int64)}
        run_update(learner, self.make_batch()._replace(obs=states, next_obs=states))
        assert np.abs(flatten_parameters(learner.actor.encoder) - before).tolist() == approx([0.1, 0.1, 0, 0], abs=1e-3)


class TestPpo:
    @staticmethod
    def build_learner(**settings):
        learner = make_known_learner("ppo", **{"max_grad_norm": 1e6} | settings)
        with torch.no_grad():
            learner.critic.weight0.fill_(1)
        return learner

    @staticmethod
    def make_minibatch(ratios, advantages, kl_weight=0.0):
        """Return a minibatch of action 1 in state 1, whose value is 1 and whose return is 3."""
        count = len(ratios)
        extras = {
            "log_prob": LOG_PROB_1 - torch.tensor(ratios).log(),
            "advantage": torch.tensor(advantages),
            "return": torch.full((count,), 3.0),
            "kl_weight": torch.full((count,), kl_weight),
        }
        return Minibatch({"obs": make_column([1] * count)}, torch.ones(count, 1, dtype=torch.int64), extras)

    @pytest.mark.parametrize(("gae_lambda", "returns"), [(0.0, [3, 4, 6]), (0.5, [3.625, 4.5, 6])])
    def test_prepare(self, gae_lambda, returns):
        prepared = self.build_learner(gae_lambda=gae_lambda).prepare(TestA2c.make_batch("..|"))
        assert prepared["return"].flatten().tolist() == returns
        assert prepared["log_prob"].flatten().tolist() == approx([LOG_PROB_0, LOG_PROB_1, LOG_PROB_1])

    def test_advantages_are_standardized(self):
        prepared = self.build_learner().prepare(make_rollout([0] * 3, [0] * 3, [1, 3, 5], [0] * 3, "xxx"))
        assert prepared["advantage"].flatten().tolist() == approx([-1, 0, 1])

    @pytest.mark.parametrize(
        ("ratio", "advantage", "clip", "loss", "is_clipped"),
        [
            (1.5, 2.0, 0.2, -2.4, True),
            (1.5, 2.0, 0.6, -3.0, False),
            (1.5, -2.0, 0.2, 3.0, False),
            (0.5, 2.0, 0.2, -1.0, False),
            (0.5, -2.0, 0.2, 1.6, True),
        ],
    )
    def test_clipped_objective(self, ratio, advantage, clip, loss, is_clipped):
        learner = self.build_learner(clip=clip)
        metrics = run_update(learner, self.make_minibatch([ratio] * 2, [advantage] * 2))
        assert metrics == approx({"policy_loss": loss, "value_loss": 4, "entropy": ENTROPY})
        assert get_first_gradient(learner.actor_optimizer)[-1] == approx(0 if is_clipped else 0.25 * loss)

    def test_kl_weight_is_relative_to_the_size_of_the_advantages(self):
        prepared = self.build_learner(kl_penalty=0.5).prepare(make_rollout([0] * 2, [0] * 2, [1, 7], [0] * 2, "xx"))
        assert prepared["kl_weight"].flatten().tolist() == approx([0.5 / 5] * 2)

    def test_kl_penalty_pulls_the_ratio_towards_one(self):
        learner = self.build_learner()
        run_update(learner, self.make_minibatch([math.exp(0.5)], [0.0], kl_weight=3.0))
        assert get_first_gradient(learner.actor_optimizer)[-1] == approx(3 * 0.5 * 0.25)

    def test_entropy_bonus_and_value_weight(self):
        learner = self.build_learner(entropy_bonus=0.1, value_weight=0.25)
        run_update(learner, self.make_minibatch([1.0], [0.0]))
        assert get_first_gradient(learner.actor_optimizer)[2:] == approx([-0.1 * ENTROPY_SLOPE, 0.1 * ENTROPY_SLOPE])
        assert get_first_gradient(learner.critic_optimizer) == approx([-1, -1])

    def test_max_grad_norm(self):
        learner = self.build_learner(max_grad_norm=0.01)
        run_update(learner, self.make_minibatch([1.0], [1.0]))
        norms = [
            np.linalg.norm(get_first_gradient(each)) for each in (learner.actor_optimizer, learner.critic_optimizer)
        ]
        assert norms == approx([0.01, 0.01], rel=1e-3)

    def test_actor_and_critic_learning_rates_are_independent(self):
        learner = self.build_learner(learning_rate=0.1, critic_learning_rate=0.5)
        run_update(learner, self.make_minibatch([1.0], [1.0]))
        assert flatten_parameters(learner.critic).tolist() == approx([1.5, 0.5], abs=1e-4)
        assert flatten_parameters(learner.actor)[:2].tolist() == approx([-0.1, 0.1], abs=1e-4)


@pytest.mark.parametrize("algorithm", ["a2c", "ppo"])
@pytest.mark.parametrize(
    ("space", "share_encoder", "is_shared"),
    [(IMAGE, None, True), (IMAGE, False, False), (UNIT, None, False), (UNIT, True, True)],
)
def test_share_encoder(algorithm, space, share_encoder, is_shared):
    learner = make_learner(algorithm, TWO_CHOICES, space, share_encoder=share_encoder)
    critic_encoder = learner.critic_encoder if algorithm == "ppo" else learner.critics.encoder
    assert (critic_encoder is learner.actor.encoder) == is_shared


@pytest.mark.parametrize("algorithm", ["reinforce", "a2c", "ppo"])
def test_initial_std(algorithm):
    policy = make_learner(algorithm, initial_std=0.25).actor({"obs": make_column([0])})
    assert policy.describe()["std"].item() == approx(0.25)


@pytest.mark.parametrize("algorithm", ["reinforce", "a2c", "dqn"])
@pytest.mark.parametrize(("embedding", "width"), [(0, 16), (3, 3)])
def test_embedding(algorithm, embedding, width):
    learner = make_learner(algorithm, TWO_CHOICES, spaces.Discrete(16), embedding=embedding)
    assert {module.size for module in learner.modules() if isinstance(module, zoo.nn.Encoder)} == {width}
