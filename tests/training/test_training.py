import itertools
import random
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import zoo
from support import StopAt, have_same_weights, make_plan, run_to_completion, start_loop, train_tiny
from toy_envs import Counter, Noise, Reach
from zoo.agents.evaluation import Evaluator
from zoo.compiler import pipeline
from zoo.envs.episodes import Episode
from zoo.storage.agent_config import AgentConfig
from zoo.storage.metrics import read_metrics
from zoo.training.evaluator import RunEvaluator

BOTH = pytest.mark.parametrize("algorithm", ["ppo", "td3"])


class GlobalRngMutatingEnv(Noise):
    """Seeds and draws from every global generator."""

    def step(self, action):
        torch.manual_seed(0)
        torch.rand(3), np.random.rand(), random.random()
        return super().step(action)


class TorchRngEnv(Noise):
    """Its rewards come from NumPy's global generator."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.rand(), *rest


class GlobalRngMutatingCallback(zoo.Callback):
    def on_episode(self, run, episode):
        torch.rand(3), np.random.rand(), random.random()


def get_process_state():
    flushes = (torch.tensor(1e-30) * 1e-10).item() == 0
    rng_states = (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )
    return rng_states, torch.get_num_threads(), flushes, torch.is_grad_enabled(), list(sys.path)


@BOTH
@pytest.mark.parametrize("threads", [1, 2])
def test_seed_fixes_weights(algorithm, threads):
    first, again, other = (train_tiny(algorithm, "Pendulum-v1", seed=seed, threads=threads) for seed in (1, 1, 2))
    assert have_same_weights(first, again) and not have_same_weights(first, other)


def test_adjacent_seeds_share_no_episode():
    seeds = []

    class SeedRecorder(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    for seed in (1, 2):
        with start_loop("td3", SeedRecorder, seed=seed, n_envs=4, steps=48, warmup_steps=100) as loop:
            run_to_completion(loop)
    # In each run, each of 4 environments ends 4 episodes of 3 steps and starts a fifth.
    assert len(set(seeds)) == len(seeds) == 2 * 4 * 5


@BOTH
def test_evaluation_and_callbacks_do_not_change_weights(algorithm):
    plain = train_tiny(algorithm, TorchRngEnv)
    assert have_same_weights(
        plain, train_tiny(algorithm, TorchRngEnv, eval_every=30, callbacks=[GlobalRngMutatingCallback()])
    )


@BOTH
def test_env_does_not_advance_training_rng(algorithm):
    assert have_same_weights(train_tiny(algorithm, Noise), train_tiny(algorithm, GlobalRngMutatingEnv))


def test_api_calls_restore_process_state():
    before = get_process_state()
    run = train_tiny("td3", GlobalRngMutatingEnv, threads=3, eval_every=100)
    zoo.resume(run.path, steps=210, env=GlobalRngMutatingEnv, progress=False)
    zoo.evaluate(run.path, GlobalRngMutatingEnv, episodes=2, stochastic=True)
    zoo.load(run.path).act([0.0], deterministic=False)
    assert get_process_state() == before


def test_env_workers_match_sync_run_with_custom_ids():
    gym.register("OnlyHere-v0", partial(Noise, length=5))
    local, remote = (train_tiny("ppo", "OnlyHere-v0", n_envs=3, env_workers=workers) for workers in (0, 2))
    assert have_same_weights(local, remote)
    assert not [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]


def test_run_directory_contents(tmp_path):
    run = train_tiny("td3", Reach, steps=250, eval_every=100)
    assert run.path == Path("runs/td3-Reach/1")
    rows = read_metrics(run.path / "metrics.csv")
    assert [row["step"] for row in rows] == [100, 200, 250]
    assert rows[-1]["train/updates"] == 200 and rows[-1]["episode/count"] == 250
    assert all(0 <= row["info/is_success"] <= 1 and 0 <= row["eval/info/is_success"] <= 1 for row in rows)
    assert run.score.info.keys() == {"is_success"}
    assert AgentConfig.from_directory(run.path / "best").score.mean_return == pytest.approx(
        max(row["eval/return"] for row in rows)
    )
    events = EventAccumulator(str(run.path)).Reload().Scalars("eval/return")
    assert [event.value for event in events] == pytest.approx([row["eval/return"] for row in rows])
    assert (run.path / "agent/curve.png").read_bytes().startswith(b"\x89PNG")
    assert len((run.path / "episodes.csv").read_text().splitlines()) == 251
    assert train_tiny("td3", Reach).path.name == "2"


def test_saved_config_reproduces_run():
    run = train_tiny("ppo", "CartPole-v1", seed=4, learning_rate="1e-2..1e-4@0.5", critic_learning_rate=1e-3)
    assert have_same_weights(run, zoo.train("ppo", "CartPole-v1", config=run.path / "config.yaml", progress=False))


def test_train_refuses_non_empty_output_directory(tmp_path):
    train_tiny("td3", Noise, out="taken")
    with pytest.raises(zoo.ZooError, match="already holds a run"):
        train_tiny("td3", Noise, out="taken")
    with pytest.raises(zoo.ZooError, match="not an empty directory"):
        train_tiny("td3", Noise, out=tmp_path)


def test_mujoco_writes_no_warning_or_log_file(capfd, tmp_path):
    train_tiny("ppo", "HalfCheetah-v5", steps=40, out="run")
    assert capfd.readouterr() == ("", "") and [path.name for path in tmp_path.iterdir()] == ["run"]


def test_steps_are_never_exceeded():
    assert train_tiny("ppo", Noise, steps=100, n_envs=3).step == 99


def test_run_without_updates_warns(caplog):
    train_tiny("ppo", Noise, steps=10)
    assert "ended before its first update" in caplog.text


def test_schedule_reaches_update():
    with start_loop("td3", Noise, steps=100, learning_rate="1..0.5@0.5", warmup_steps=100) as loop:
        rates = []
        while not loop.is_finished:
            loop.advance()
            rates.append(float(loop.learner.critic_optimizer.learning_rate))
    assert [rates[step] for step in (0, 25, 50, 99)] == [1, 0.75, 0.5, 0.5]


@pytest.mark.parametrize(("eval_every", "step"), [(40, 40), (0, 300)])
def test_goal_requires_full_episode_window(eval_every, step):
    run = train_tiny("ppo", Counter, steps=10_000, goal=6, eval_every=eval_every)
    assert (run.reached_goal, run.step, run.score.mean_return) == (True, step, 6)


@pytest.mark.parametrize(
    ("returns", "expected_count", "is_confirmed"),
    [([9, 11], 40, True), ([-9, -11], 20, False), ([-0.9, 1.1], 100, True), ([0.1] * 40 + [-2] * 60, 60, False)],
    ids=["far above", "far below", "within the error", "equal at first"],
)
def test_goal_confirmation_stops_once_the_mean_is_decisive(monkeypatch, returns, expected_count, is_confirmed):
    remaining, played = itertools.cycle(returns), []

    def play(self, policy, seeds):
        played.extend(seeds)
        return [Episode(next(remaining), 1, {}, 0) for _ in seeds]

    monkeypatch.setattr(Evaluator, "play", play)
    with start_loop("ppo", "CartPole-v1", final_episodes=100) as loop:
        assert RunEvaluator(loop, None, None, lambda: False).confirm_goal(0) is is_confirmed
    assert len(played) == len(set(played)) == expected_count


def test_missed_goal_saves_agent():
    run = train_tiny("ppo", Counter, goal=7, eval_every=100)
    assert not run.reached_goal and zoo.load(run.path).config.steps_trained == 200


def test_reported_returns_are_raw_and_unbiased_by_length():
    class Uneven(Counter):
        def reset(self, *, seed=None, options=None):
            self.length = 100 if seed % 2 else 1
            return super().reset(seed=seed)

    run = train_tiny("ppo", Uneven, reward_scale=10, normalize_rewards=True, reward_clip=1, eval_every=200)
    assert run.score.mean_return == (1 + 5050) / 2
    assert set(np.loadtxt(run.path / "episodes.csv", delimiter=",", skiprows=1, ndmin=2)[:, 2]) <= {1, 5050}


def test_rewards_are_clipped_and_scaled_for_learning():
    with start_loop("td3", Counter, steps=6, reward_clip=2, reward_scale=10, batch_size=64, n_step=1) as loop:
        for _ in range(6):
            loop.advance()
        batch = loop.sampler.make_batch(loop.sampler.to_tensors(loop.sampler.sample()))
    assert set(batch.reward.tolist()) == {10, 20}


def test_disabled_evaluation_builds_one_env():
    made = []

    def count(env):
        made.append(env)
        return env

    run = zoo.train("ppo", "CartPole-v1", steps=600, eval_every=0, wrappers=[count], progress=False)
    assert len(made) == 1 and run.score.source == "training"


def test_evaluation_truncates_endless_episodes_with_warning(caplog, monkeypatch):
    monkeypatch.setattr("zoo.agents.evaluation.MIN_PROBE_STEPS", 10_100)
    run = train_tiny("ppo", partial(Counter, -1), steps=40, eval_every=40, eval_episodes=1)
    assert (run.score.cut_episodes, run.score.mean_length) == (1, 10_000)
    assert caplog.text.count("has no time limit") == 1


@BOTH
def test_custom_encoder_is_trained_and_saved_by_name(algorithm):
    zoo.register_encoder("mine", lambda space: nn.Sequential(nn.Linear(space.shape[0], 5), nn.BatchNorm1d(5)))
    agent = zoo.load(train_tiny(algorithm, "Pendulum-v1", encoder="mine").path)
    linear, norm = agent.policy.actor.encoder.network
    assert linear.weight.shape == (5, 3) and norm.num_batches_tracked > 0 and norm.bias.any()
    assert agent.act(np.zeros(3)).shape == (1,)


def test_callback_receives_all_events_and_stops_run():
    class Listener(zoo.Callback):
        def __init__(self):
            self.heard = []
            for event in ("start", "episode", "evaluation", "metrics", "end"):
                setattr(self, f"on_{event}", lambda run, *_, event=event: self.heard.append((event, run.step)))

    listener = Listener()
    run = train_tiny("ppo", partial(Counter, 60), eval_every=100, callbacks=[listener, StopAt(100)])
    assert listener.heard == [("start", 0), ("episode", 60), ("evaluation", 100), ("metrics", 100), ("end", 100)]
    assert zoo.load(run.path).config.steps_trained == 100


@pytest.mark.parametrize(("algorithm", "actions"), [("td3", spaces.Box(-1, 1, (2,))), ("dqn", spaces.Discrete(100))])
@pytest.mark.parametrize("hold", [1, 10])
def test_warmup_hold_sets_mean_action_duration(algorithm, actions, hold):
    settings = {"steps": 4000, "warmup_steps": 4000, "warmup_hold": hold, "n_envs": 4}
    with start_loop(algorithm, partial(Noise, action_space=actions), **settings) as loop:
        taken = run_to_completion(loop).sampler.buffer.records["action"][:4000, 0].reshape(-1, 4)
    assert (taken[1:] != taken[:-1]).mean() == pytest.approx(1 / hold, rel=0.15)


@pytest.mark.parametrize(("reward", "expected_hold"), [(-1, 10), (0, 10), (1e-6, 1)])
def test_auto_warmup_hold_applies_while_no_reward_is_positive(reward, expected_hold):
    def make_env():
        return gym.wrappers.TransformReward(Noise(), lambda _: reward)

    with start_loop("sac", make_env, steps=4000, warmup_steps=4000, n_envs=4) as loop:
        taken = run_to_completion(loop).sampler.buffer.records["action"][:4000, 0].reshape(-1, 4)
    assert (taken[1:] != taken[:-1]).mean() == pytest.approx(1 / expected_hold, rel=0.15)


def test_many_envs_compile_only_the_update(monkeypatch):
    names = []
    monkeypatch.setattr(pipeline, "_compile_for_cpu", lambda traced, inputs, name: names.append(name) or (lambda _: {}))
    run = train_tiny("ppo", "CartPole-v1", engine="compiled", n_envs=16, rollout_steps=64, steps=1024)
    assert names == ["the update"] and run.step == 1024


def test_auto_engine_depends_on_settings_only():
    engines = [make_plan("td3", "Pendulum-v1", steps=steps).settings.engine for steps in (10_000, 1_000_000)]
    assert engines == ["eager", "compiled"]


@BOTH
def test_learner_runs_on_meta_device(algorithm):
    """The meta device holds no data, but like a GPU it refuses to be mixed with the CPU."""
    with start_loop(algorithm, "Pendulum-v1", frame_stack=2) as loop:
        batches = []
        loop.learner.update = lambda batch: batches.append(batch) or {}
        while not batches:
            loop.advance()
        learner, policy = loop.plan.changed(device="meta").make_learner(loop.policy.task)
    batch = torch.utils._pytree.tree_map(lambda tensor: tensor.to("meta"), batches[0])
    for learner.update_counter.updates in range(2):
        assert all(loss.is_meta for loss in learner.update(batch).values())
    assert policy({"obs": torch.zeros(1, 3, device="meta")}, policy.make_initial_state(1), True)[0][0].is_meta


def test_unusable_device_error_names_it():
    with pytest.raises(zoo.ZooError, match="The device 'cuda:99' can't be used"):
        train_tiny("td3", Noise, device="cuda:99")


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
@BOTH
def test_training_on_accelerator(algorithm):
    run = train_tiny(algorithm, "Pendulum-v1", device=str(torch.accelerator.current_accelerator()), eval_every=100)
    assert zoo.load(run.path).act(np.zeros(3)).shape == (1,)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env", "least"), [("td3", "Pendulum-v1", -145), ("ppo", "CartPole-v1", 495)])
def test_presets_reach_their_scores(algorithm, env, least):
    score = zoo.train(algorithm, env, progress=False).score
    assert (score.episodes, score.first_seed) == (100, 10_000) and score.mean_return >= least
