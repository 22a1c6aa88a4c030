from dataclasses import replace

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

import zoo
from support import train_tiny
from toy_envs import Noise
from zoo.envs.config import EnvConfig
from zoo.storage.environment.restoring import make_env_config


class Options(Noise):
    def __init__(self, annotated: bool | None = None, by_default=True, text="yes", either: bool | str = False):
        super().__init__()


class ForwardedOptions(Options):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class RunningScale(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.statistics = RunningMeanStd()


def test_bool_kwarg_text_is_saved_as_bool(cli):
    cli("train dqn FrozenLake-v1 --env-kwarg is_slippery=no --steps 10 --set eval_every=0 --engine eager --out run")
    assert zoo.load("run").config.environment.kwargs == {"is_slippery": False}


@pytest.mark.parametrize("env", [Options, ForwardedOptions])
def test_boolean_words_are_converted_only_for_bool_parameters(env):
    kwargs = {"annotated": "Yes", "by_default": "off", "text": "no", "either": "no"}
    assert make_env_config(env, env_kwargs=kwargs).kwargs == kwargs | {"annotated": True, "by_default": False}
    assert EnvConfig(env, kwargs).resolve(verbatim=kwargs).kwargs == kwargs


def test_invalid_bool_kwarg_is_rejected():
    with pytest.raises(zoo.ZooError, match="is_slippery must be true or false, got 'nope'"):
        make_env_config("FrozenLake-v1", env_kwargs={"is_slippery": "nope"})


@pytest.mark.parametrize(
    ("env", "wrappers", "setting"),
    [
        ("CartPole-v1", ["gymnasium.wrappers:NormalizeObservation"], "normalize_observations"),
        ("CartPole-v1", [NormalizeReward, gym.wrappers.RecordEpisodeStatistics], "normalize_rewards"),
        (lambda: NormalizeObservation(Noise()), [], "normalize_observations"),
        ("Normalized-v0", [], "normalize_rewards"),
        (Noise, [RunningScale], "normalize_rewards"),
    ],
)
def test_running_statistics_are_rejected_only_for_new_run(env, wrappers, setting, monkeypatch):
    wrapper_spec = WrapperSpec("NormalizeReward", "gymnasium.wrappers:NormalizeReward", {})
    spec = EnvSpec("Normalized-v0", Noise, additional_wrappers=(wrapper_spec,))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env_config = make_env_config(env, wrappers=wrappers)
    assert isinstance(env_config.make(), gym.Wrapper)
    with pytest.raises(zoo.ZooError, match=f"running statistics.*{setting}=true"):
        replace(env_config, refuses_running_statistics=True).make()


def test_stored_run_with_running_statistics_resumes_and_evaluates(monkeypatch):
    options = {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]}
    with pytest.raises(zoo.ZooError, match="running statistics"):
        train_tiny("ppo", "CartPole-v1", out="run", **options)
    with monkeypatch.context() as patch:
        patch.setattr("zoo.envs.config.refuse_running_statistics", lambda env: None)
        train_tiny("ppo", "CartPole-v1", steps=10, out="run", **options)
    assert zoo.resume("run", steps=20, progress=False, **options).step == 20
    assert zoo.evaluate("run", episodes=1, **options).episodes == 1


def test_frozen_statistics_are_accepted():
    env = NormalizeObservation(Noise())
    env.update_running_mean = False
    assert EnvConfig(lambda: env, refuses_running_statistics=True).make() is env
