from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward

import zoo
from cue_envs import Cue
from support import load_weights, make_plan, run_to_completion, start_loop, train_tiny
from zoo.data.rewards import RewardStatistics
from zoo.registry.plugins import get_registry

ALGORITHMS = get_registry().get_algorithm_names()
REPRODUCIBLE = [name for name in ALGORITHMS if get_registry().get_algorithm(name).reproducible]


def make_cue_factory(algorithm, **options):
    return partial(Cue, is_continuous="discrete" not in get_registry().get_algorithm(algorithm).actions, **options)


@pytest.mark.parametrize("algorithm", REPRODUCIBLE)
def test_weights_do_not_depend_on_reward_units(algorithm):
    """Powers of two near 1e-6 and 1e6, which change no rounding."""
    small, large = (
        load_weights(train_tiny(algorithm, make_cue_factory(algorithm, reward=2.0**exponent), steps=80))
        for exponent in (-20, 20)
    )
    for name, expected in small.items():
        np.testing.assert_allclose(large[name], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_defaults_learn_the_cue_with_huge_rewards(algorithm):
    is_off_policy = "warmup_steps" in get_registry().get_algorithm(algorithm).settings.model_fields
    steps = 1600 if is_off_policy else 4000
    run = zoo.train(algorithm, make_cue_factory(algorithm, reward=1e6), steps=steps, progress=False)
    assert run.score.mean_return / 1e6 >= 17


@pytest.mark.parametrize("reward", [1e-6, 1e6])
@pytest.mark.parametrize(("normalize", "expected"), [(False, 1), (True, 10)])
def test_first_reward_is_scaled_before_any_update_samples_it(reward, normalize, expected):
    peaks, env = [], partial(Cue, reward=reward, zero_reward_steps=700)
    with start_loop("dqn", env, steps=720, n_step=1, normalize_rewards=normalize) as loop:
        loop.scheduler.update = lambda raw: peaks.append(float(loop.statistics.scale_rewards(raw["reward"]).max()))
        loop.learner.update_counter.updates = 600
        run_to_completion(loop)
    assert max(peaks) == pytest.approx(expected)


def test_automatic_factor_is_one_over_the_rms_of_nonzero_rewards():
    statistics = RewardStatistics(1, 0.9, normalize=False, is_automatic=True)
    statistics.add(np.float32([[0], [1], [0], [-7], [0]]), np.zeros((5, 1), bool))
    assert statistics.compute_factor() == pytest.approx(1 / 5)


def test_normalized_rewards_with_a_large_offset_stay_below_the_clip():
    statistics = RewardStatistics(1, 0.9, normalize=True, is_automatic=True)
    statistics.add(np.float32([[1000], [1001]]), np.ones((2, 1), bool))
    assert 1001 * statistics.compute_factor() == pytest.approx(3, rel=1e-3)


def test_rare_large_reward_keeps_its_proportion():
    rewards = np.float32([[-1]] * 9999 + [[-1000]])
    statistics = RewardStatistics(1, 0.9, normalize=True, is_automatic=True)
    statistics.add(rewards, np.ones(rewards.shape, bool))
    n_step_sums = torch.tensor([-1.0, -1000, -3000])
    scaled = statistics.apply_factor(n_step_sums, torch.as_tensor(statistics.compute_factor()))
    assert scaled.tolist() == pytest.approx([-0.01, -10, -30])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"reward_scale": "auto"}, True),
        ({"reward_scale": 1}, False),
        ({"reward_scale": 1, "normalize_rewards": True}, True),
    ],
)
def test_numeric_reward_scale_multiplies_raw_rewards_by_default(settings, expected):
    assert make_plan("sac", make_cue_factory("sac"), **settings).settings.normalize_rewards is expected


def test_preset_reward_scale_applies_only_without_wrappers():
    wrappers = [partial(TransformReward, func=lambda reward: 1e6 * reward)]
    assert make_plan("td3", "Pendulum-v1").settings.reward_scale == 1
    assert make_plan("td3", "Pendulum-v1", wrappers=wrappers).settings.reward_scale is None


def test_inherited_statistics_survive_a_warm_up_that_misses_the_goal_reward():
    statistics = RewardStatistics(1, 0.9, normalize=False, is_automatic=True)
    rewards = np.float32([[-0.01]] * 11 + [[100]])
    statistics.check_units(rewards)
    statistics.add(rewards, np.zeros(rewards.shape, bool))
    statistics.check_units(np.full((1000, 1), -0.01, np.float32))
    assert statistics.compute_factor() == pytest.approx(12**0.5 / 100)
