from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import zoo
from support import StopAt, have_same_weights, run_to_completion, start_loop, train_tiny
from toy_envs import InfoMask, Masked


class MethodMask(Masked):
    def action_masks(self):
        assert self.time < 7
        return [action == self.allowed for action in range(3)]


class MaskWrapper(gym.Wrapper):
    def action_masks(self):
        return np.arange(3) == self.unwrapped.allowed


WRAPPED = {"wrappers": [gym.wrappers.RecordEpisodeStatistics]}


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (InfoMask, {}),
        (MethodMask, WRAPPED),
        (Masked, {"wrappers": [MaskWrapper, gym.wrappers.RecordEpisodeStatistics]}),
        pytest.param(MethodMask, {"n_envs": 2, "env_workers": 1}, marks=pytest.mark.slow),
    ],
)
def test_mask_sources_apply_in_training_and_evaluation(env, options):
    run = train_tiny("ppo", env, action_mask=True, steps=42, eval_every=42, eval_episodes=2, **options)
    assert (run.recent_return, run.score.mean_return) == (7, 7)


def test_resume_replays_episode_with_mask_method(caplog):
    train = partial(train_tiny, "dqn", MethodMask, action_mask=True, steps=70, log_every=10, **WRAPPED)
    stopped = train(callbacks=[StopAt(60)])
    assert have_same_weights(zoo.resume(stopped.path, env=MethodMask, progress=False, **WRAPPED), train())
    assert "new episode" not in caplog.text


def test_truncated_step_keeps_mask_for_bootstrapping():
    with start_loop("dqn", MethodMask, action_mask=True, max_episode_steps=1) as loop:
        step = loop.collector.step()
    assert step.ended.tolist() == [True] and step.final_observation[-1].sum() == 1


@pytest.mark.parametrize(("env", "source"), [(InfoMask, "info['action_mask']"), (MethodMask, "action_masks()")])
def test_ignored_mask_warns_once(env, source, caplog):
    with start_loop("ppo", env, n_envs=2, steps=30) as loop:
        run_to_completion(loop)
    (message,) = caplog.messages
    assert source in message and "action_mask=true" in message


def test_missing_mask_error_names_both_sources(caplog):
    with start_loop("ppo", Masked):
        assert not caplog.messages
    with pytest.raises(zoo.ZooError, match=r"reset\(\).*no mask.*info\['action_mask'\] or an action_masks\(\)"):
        train_tiny("ppo", Masked, action_mask=True)
