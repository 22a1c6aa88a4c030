"""TD3 and DDPG against closed-form values."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import zoo
from known_learners import (
    flatten_parameters,
    get_first_gradient,
    make_column,
    make_learner,
    make_transitions,
    run_update,
    set_linear_weights,
)
from support import start_loop, train_tiny
from toy_envs import UNIT, Counter, Noise
from zoo.plugin import Transitions

PAIR = spaces.Box(-1, 1, (2,))
parametrize_algorithms = pytest.mark.parametrize("algorithm", ["td3", "ddpg"])
# The second step is terminal.
BATCH = make_transitions(obs=[1, 2], action=[0.5, -0.5], reward=[1, 2], next_obs=[4, 9], discount=[0.5, 0])


@pytest.fixture
def unit_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)


def make_known_learner(algorithm, **settings):
    """The actor gives 0.25 and its target 0.5. Q1 = s + 2a, Q2 = 3; their targets are s + 4a and s + 4a - 2."""
    learner = make_learner(algorithm, **{"target_noise": 0.0, "tau": 0.0, "saturation_penalty": 0.0} | settings)
    set_linear_weights(learner.actor, bias=math.atanh(0.25))
    set_linear_weights(learner.target_actor.network, bias=math.atanh(0.5))
    if algorithm == "td3":
        set_linear_weights(learner.critics, [[1, 2], [0, 0]], [0, 3])
        set_linear_weights(learner.target_critics.network, [[1, 4], [1, 4]], [0, -2])
    else:
        set_linear_weights(learner.critics, [1, 2])
        set_linear_weights(learner.target_critics.network, [1, 4])
    return learner


def test_saturation_penalty_reaches_a_saturated_actor():
    learner = make_known_learner("td3", policy_delay=1, saturation_penalty=0.01)
    set_linear_weights(learner.actor, bias=20)
    assert run_update(learner, BATCH)["actor_loss"] == approx(0.01 * 400 - 3.5)
    assert get_first_gradient(learner.actor_optimizer)[-1] == approx(0.01 * 2 * 20)


def test_td3_losses():
    # The targets are 1 + 0.5 * 4 and 2. Q1 gives 2 and 1. The actor's loss reads Q1 alone, though Q2 is flat.
    learner = make_known_learner("td3", policy_delay=1)
    assert run_update(learner, BATCH) == approx({"critic_loss": (1 + 1) / 2 + (0 + 1) / 2, "actor_loss": -2})
    assert get_first_gradient(learner.actor_optimizer) == approx([-2 * 0.9375 * 1.5, -2 * 0.9375])
    assert get_first_gradient(learner.critic_optimizer) == approx([-3, 0, 2, -0.5, -2, 1], abs=1e-5)


def test_ddpg_losses():
    # The targets are 1 + 0.5 * 6 and 2.
    assert run_update(make_known_learner("ddpg"), BATCH) == approx({"critic_loss": (4 + 1) / 2, "actor_loss": -2})


@pytest.mark.parametrize(
    ("noise", "clip", "next_action"), [(0.0, 0.5, 0.5), (0.2, 0.5, 0.7), (0.4, 0.1, 0.6), (2.0, 2.0, 1.0)]
)
def test_target_noise_and_target_action_are_clipped(noise, clip, next_action, unit_noise):
    metrics = run_update(make_known_learner("ddpg", target_noise=noise, target_noise_clip=clip), BATCH)
    assert metrics["critic_loss"] == approx(((1 + 0.5 * (4 + 4 * next_action) - 2) ** 2 + 1) / 2)


def test_target_noise_is_independent_per_row():
    assert make_learner("ddpg", target_noise=0.1).add_target_noise(torch.zeros(4000, 1)).std().item() == approx(
        0.1, rel=0.05
    )


@parametrize_algorithms
def test_policy_delay_defers_actor_and_target_updates(algorithm):
    learner = make_known_learner(algorithm, policy_delay=3, learning_rate=0.01, tau=0.1)
    networks, changed = (learner.critics, learner.actor, learner.target_actor, learner.target_critics), []
    for _ in range(6):
        before = [flatten_parameters(network) for network in networks]
        run_update(learner, BATCH)
        changed.append(
            [(flatten_parameters(network) != old).any() for network, old in zip(networks, before, strict=True)]
        )
    assert changed == 2 * [[True, False, False, False], [True, False, False, False], [True] * 4]


def test_soft_targets():
    learner = make_known_learner("ddpg", tau=0.25)
    run_update(learner, BATCH)
    assert flatten_parameters(learner.target_critics).tolist() == [1, 3.5, 0]
    assert flatten_parameters(learner.target_actor)[1] == approx(0.75 * math.atanh(0.5) + 0.25 * math.atanh(0.25))


def test_hard_targets():
    learner, slopes = make_known_learner("ddpg", hard_targets=True, target_every=3, tau=0.25), []
    for _ in range(3):
        run_update(learner, BATCH)
        slopes.append(flatten_parameters(learner.target_critics)[1])
    assert slopes == [4, 4, 2]
    assert (flatten_parameters(learner.target_actor) == flatten_parameters(learner.actor)).all()


def test_critic_learning_rate_and_weight_decay():
    learner = make_known_learner("ddpg", learning_rate=0.1, critic_learning_rate=0.5, critic_weight_decay=0.25)
    run_update(learner, BATCH)
    # The errors are -2 and -1, for the gradient (-4, -0.5, -3). Decay adds a quarter of (1, 2, 0).
    assert get_first_gradient(learner.critic_optimizer) == approx([-3.75, 0, -3], abs=1e-5)
    assert flatten_parameters(learner.critics)[[0, 2]].tolist() == approx([1.5, 0.5])
    assert flatten_parameters(learner.actor)[0] == approx(0.1)


@parametrize_algorithms
def test_exploration_noise_is_scaled_per_dimension_and_clipped(algorithm, unit_noise):
    learner = make_learner(algorithm, spaces.Box(-1, 1, (3,)), noise=0.5, noise_scales=[1, 0.1, 9])
    set_linear_weights(learner.actor)
    assert learner.explore({"obs": make_column([0])}, torch.zeros(1, 0)).action[0].tolist() == approx([0.5, 0.05, 1])
    assert learner.actor({"obs": make_column([0])}).describe()["std"][0].tolist() == approx([0.5, 0.05, 4.5])


def test_noise_scales_length_mismatch_is_rejected():
    with pytest.raises(zoo.ZooError, match="noise_scales"):
        train_tiny("td3", "Pendulum-v1", noise_scales=[1, 1])


@parametrize_algorithms
def test_ou_noise_accumulates_and_resets_each_episode(algorithm, unit_noise):
    settings = {"noise_type": "ou", "noise": 0.2, "ou_theta": 0.8, "ou_dt": 0.25, "learning_rate": 0, "hidden": []}
    with start_loop(algorithm, partial(Counter, length=3), warmup_steps=0, **settings) as loop:
        set_linear_weights(loop.learner.actor)
        for _ in range(5):
            loop.advance()
    # x <- 0.8 x + 0.1
    assert loop.sampler.buffer.records["action"][:5, 0].tolist() == approx([0.1, 0.18, 0.244, 0.1, 0.18])


@pytest.mark.parametrize(("share_encoder", "is_shared"), [(None, True), (False, False)])
def test_td3_shares_image_encoder_by_default(share_encoder, is_shared):
    learner = make_learner("td3", UNIT, spaces.Box(0, 255, (16, 16), np.uint8), share_encoder=share_encoder)
    assert (learner.critics.encoder is learner.actor.encoder) == is_shared


class TestEgoAndOthers:
    SCENE = spaces.Box(-1, 1, (7,))

    def test_ego_features_bypass_encoder(self):
        learner = make_learner("ddpg", UNIT, self.SCENE, ego_features=2, others_hidden=[6, 4])
        scenes = torch.randn(7).repeat(3, 1)
        scenes[1, :2], scenes[2, 2:] = 9, 9
        features = learner.actor.encoder({"obs": scenes})
        assert features.shape == (3, 2 + 4)
        assert features[:, :2].equal(scenes[:, :2])
        assert features[0, 2:].equal(features[1, 2:]) and not features[0, 2:].equal(features[2, 2:])
        assert len(flatten_parameters(learner.critics.encoder)) == (5 + 1) * 6 + (6 + 1) * 4
        assert (flatten_parameters(learner.critics.encoder) != flatten_parameters(learner.actor.encoder)).all()

    def test_each_stacked_frame_has_ego_features(self):
        learner = make_learner("ddpg", UNIT, self.SCENE, ego_features=2, others_hidden=[4], frame_stack=2)
        assert learner.actor.encoder({"obs": torch.arange(14.0).view(1, 2, 7)})[0, :4].tolist() == [0, 1, 7, 8]

    @pytest.mark.parametrize("space", [PAIR, spaces.Discrete(9), spaces.Dict(scene=SCENE)])
    def test_unsupported_space_is_rejected(self, space):
        with pytest.raises(zoo.ZooError, match="ego_features=2 needs a flat Box"):
            train_tiny("ddpg", partial(Noise, space), ego_features=2)

    def test_ego_features_with_custom_encoder_is_rejected(self):
        with pytest.raises(zoo.ZooError, match="Set only one"):
            train_tiny("ddpg", "Pendulum-v1", ego_features=2, encoder="mine")


class TestJointModel:
    GRID = spaces.Box(-1, 1, (2, 19, 3))

    @staticmethod
    def make_batch(space):
        torch.manual_seed(1)
        obs, next_obs = ({"obs": torch.rand(4, *space.shape)} for _ in range(2))
        return Transitions(obs, torch.rand(4, 1), torch.rand(4), next_obs, torch.full((4,), 0.5))

    @pytest.mark.parametrize("shape", [(2, 19, 3), (1, 2, 2), (3, 9, 11)])
    def test_three_axis_box_uses_grid_encoder(self, shape):
        learner = make_learner("ddpg", UNIT, spaces.Box(-1, 1, shape))
        layers = [layer for layer in learner.actor.modules() if isinstance(layer, torch.nn.Conv2d)]
        actual = [(layer.out_channels, layer.kernel_size, layer.stride) for layer in layers]
        assert actual == [(32, (4, 3), (2, 1)), (64, (3, 1), (2, 1))]
        assert learner.critics.encoder is learner.actor.encoder and learner.actor.encoder.size == 64

    def test_share_encoder_false_separates_encoders(self):
        learner = make_learner("ddpg", UNIT, self.GRID, share_encoder=False)
        assert learner.critics.encoder is not learner.actor.encoder

    def test_actor_loss_trains_only_action_head(self):
        learner = make_learner("ddpg", UNIT, self.GRID, learning_rate=0.1, critic_learning_rate=0)
        critic, head = flatten_parameters(learner.critics), flatten_parameters(learner.actor.mlp)
        run_update(learner, self.make_batch(self.GRID))
        assert (flatten_parameters(learner.critics) == critic).all() and (
            flatten_parameters(learner.actor.mlp) != head
        ).any()

    @parametrize_algorithms
    def test_joint_update_equals_separate_update(self, algorithm):
        settings = {"share_encoder": True, "policy_delay": 1, "hidden": [8]}
        joint, plain = (make_learner(algorithm, UNIT, self.GRID, **settings) for _ in range(2))
        assert joint.is_joint
        for learner in (joint, plain):
            learner.target_actor.network.mlp.bias0 += 0.3
            learner.target_critics.network.mlp.bias1 += 1
        actual = run_update(joint, self.make_batch(self.GRID))
        plain.is_joint = False
        expected = plain.update(self.make_batch(self.GRID))
        assert actual == approx({name: value.item() for name, value in expected.items()})
        assert joint.critic_optimizer.mean.allclose(plain.critic_optimizer.mean)
        assert joint.actor_optimizer.mean.allclose(plain.actor_optimizer.mean)

    def test_policy_delay(self):
        learner = make_learner("ddpg", UNIT, self.GRID, policy_delay=2)
        assert ["actor_loss" in run_update(learner, self.make_batch(self.GRID)) for _ in range(2)] == [False, True]

    def test_action_gradient_depends_on_state(self):
        learner, action = make_learner("ddpg", UNIT, self.GRID), torch.zeros(4, 1, requires_grad=True)
        (slopes,) = torch.autograd.grad(learner.critics({"obs": 9 * torch.randn(4, 2, 19, 3)}, action).sum(), action)
        assert np.ptp(slopes.numpy()) > 1e-4
