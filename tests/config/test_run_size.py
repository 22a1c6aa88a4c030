import pytest

from support import make_plan
from toy_envs import Noise
from zoo import ZooError
from zoo.config.run_size import RunSize
from zoo.plugin import OffPolicySettings
from zoo_ppo import PpoSettings
from zoo_sac import SacSettings


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (5000, (1, 1000, 1)),
        ("60k", (1, 6000, 0.5)),
        ("5e5", (8, 15_000, 0.25)),
        (10**7, (8, 15_000, 0.05)),
    ],
)
def test_replay_defaults_follow_steps(steps, expected):
    settings = SacSettings(steps=steps)
    assert (settings.n_envs, settings.warmup_steps, settings.updates_per_step) == expected


def test_longer_run_never_gets_fewer_updates():
    """The ratio has three significant digits, so a total may fall by its rounding error."""
    totals = [steps * RunSize(steps, 1).choose_updates_per_step() for steps in range(1000, 5_000_000, 7000)]
    assert all(total > 0.99 * max(totals[: index + 1]) for index, total in enumerate(totals))


def test_given_value_replaces_a_derived_default():
    assert SacSettings(steps=10**6, updates_per_step=2).updates_per_step == 2


@pytest.mark.parametrize(
    ("values", "expected"),
    [({}, (8, 256)), ({"steps": 20_000}, (1, 1024)), ({"n_envs": "2"}, (2, 1024)), ({"n_envs": 256}, (256, 32))],
)
def test_rollout_keeps_its_size_with_any_env_count(values, expected):
    settings = PpoSettings(**values)
    assert (settings.n_envs, settings.rollout_steps) == expected


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ppo"])
def test_long_run_without_evaluation_makes_one_env(algorithm):
    settings = make_plan(algorithm, Noise, steps=10**6, eval_every=0).settings
    assert (settings.n_envs, getattr(settings, "rollout_steps", 2048)) == (1, 2048)


@pytest.mark.parametrize("steps", ["many", 0, -5, [1]])
def test_invalid_steps_are_reported_by_name(steps):
    with pytest.raises(ZooError, match="steps is"):
        make_plan("sac", Noise, steps=steps)


def test_function_receives_the_default_steps_of_a_subclass():
    class LongSettings(OffPolicySettings):
        defaults = {"steps": "2m", "buffer_size": lambda size: size.steps // 2}  # noqa: RUF012

    assert LongSettings().buffer_size == 1_000_000
