"""What must hold for a Gymnasium vector environment in every autoreset mode, with arrays and with tensors."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import TimeLimit, TransformObservation
from pytest import approx
from torch.overrides import TorchFunctionMode

import zoo
from batched_envs import BatchedWalk, make_batched, parametrize_devices, parametrize_modes
from known_learners import TWO_CHOICES
from resumable_envs import Walk
from support import StopAt, have_same_weights, make_tiny_settings, run_to_completion, start_loop, train_tiny
from toy_envs import UNIT, Constant, Counter, Noise
from zoo.compiler.tracing import VALUE_READS
from zoo.storage.metrics import read_metrics

UNSCALED = {"normalize_observations": False, "normalize_rewards": False, "reward_scale": 1}
LOOP_ALGORITHMS = ["reinforce", "a2c", "ppo", "ddpg", "td3", "sac", "sac-v", "dqn", "sac-dist"]


def get_action_space(algorithm):
    return TWO_CHOICES if algorithm == "dqn" else UNIT


def make_counters(mode, device):
    # Gymnasium's same-step reset would overwrite the final observation in `Counter`'s one array.
    factories = [partial(TransformObservation, Counter(length), np.copy, None) for length in (3, 5)]
    return make_batched(factories, mode, device)


def record_batches(loop, monkeypatch, method="update"):
    batches, function = [], getattr(loop.learner, method)
    monkeypatch.setattr(loop.learner, method, lambda batch: batches.append(batch) or function(batch))
    return batches


@parametrize_modes
@parametrize_devices
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_truncation_bootstraps(algorithm, mode, device):
    """Rewards of 1 at a gamma of 0.9 are worth 10. A filler's reward of 0 would lower that."""
    env = make_batched([partial(Constant, get_action_space(algorithm))] * 2, mode, device)
    settings = {"gamma": 0.9, "hidden": [], "learning_rate": "0.5..0", "n_envs": 2, "normalize_rewards": False}
    if algorithm == "dqn":
        settings |= {"steps": 200, "tau": 1, "warmup_steps": 10, "n_step": 3}
    else:
        settings |= {"steps": 500, "rollout_steps": 4}
    with start_loop(algorithm, env, **settings) as loop:
        learner, obs = run_to_completion(loop).learner, loop.policy.preprocessor({"obs": torch.ones(1, 1)})
    value = learner.actor.compute_values(obs).amax() if algorithm == "dqn" else learner.compute_policy_and_value(obs)[1]
    assert value.item() == approx(10, abs=0.3)


@parametrize_modes
@parametrize_devices
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("td3", {"n_step": 2, "warmup_steps": 20, "buffer_size": 14, "frame_stack": 2}),
        ("a2c", {"rollout_steps": 3}),
        ("reinforce", {"rollout_steps": 4}),
    ],
)
def test_batches_hold_no_filler_and_cross_no_reset(algorithm, settings, mode, device, monkeypatch):
    with start_loop(
        algorithm, make_counters(mode, device), n_envs=2, steps=50, gamma=1, **UNSCALED, **settings
    ) as loop:
        batches = record_batches(loop, monkeypatch)
        run_to_completion(loop)
    assert batches
    for batch in batches:
        first, last = (obs["obs"][..., 0] for obs in (batch.obs, batch.next_obs))
        if "frame_stack" in settings:
            assert first[:, 0].equal((first[:, 1] - 1).clamp_min(0)) and last[:, 0].equal(last[:, 1] - 1)
            first, last = first[:, 1], last[:, 1]
        # The rewards are the numbers after `first`, up to `last`.
        assert (last > first).all() and batch.reward.equal((last * (last + 1) - first * (first + 1)) / 2)


@parametrize_modes
@parametrize_devices
def test_steps_updates_episodes_and_statistics_count_no_filler(mode, device):
    settings = {"n_envs": 2, "steps": 60, "warmup_steps": 20, "normalize_rewards": False}
    with start_loop("td3", make_counters(mode, device), **settings) as loop:
        episodes = []
        while not loop.is_finished:
            episodes += loop.advance()
    loop.statistics.update_from_buffer(loop.sampler.buffer)
    time, has_fillers = loop.sampler.buffer.time, mode is AutoresetMode.NEXT_STEP
    observed = [
        t % (length + has_fillers) for length in (3, 5) for t in range(time) if t % (length + has_fillers) < length
    ]
    assert loop.step == len(observed) >= 59 and loop.metrics()["updates"] == loop.step - 20
    assert {(each.env_index, each.length, each.total_reward) for each in episodes} == {(0, 3, 6), (1, 5, 15)}
    assert len(episodes) == sum((time + has_fillers) // (length + has_fillers) for length in (3, 5))
    assert loop.policy.preprocessor.normalizers["obs"].mean.item() == approx(np.mean(observed))
    assert loop.statistics.reward_factor.item() == approx(np.mean(np.square(np.add(observed, 1))) ** -0.5)


@parametrize_devices
def test_minibatches_use_each_real_step_and_no_filler(device, monkeypatch):
    settings = {"n_envs": 2, "steps": 21, "rollout_steps": 12, "batch_size": 19, "epochs": 1}
    with start_loop("ppo", make_counters(AutoresetMode.NEXT_STEP, device), **settings, **UNSCALED) as loop:
        batches = record_batches(loop, monkeypatch)
        run_to_completion(loop)
    (batch,) = batches
    assert sorted(batch.obs["obs"].ravel().tolist()) == sorted([0, 1, 2] * 3 + [0, 1, 2, 3, 4] * 2)


def test_replay_draws_real_steps_uniformly():
    settings = {"n_envs": 2, "steps": 58, "warmup_steps": 100, "buffer_size": 48, "batch_size": 20_000}
    with start_loop("td3", make_counters(AutoresetMode.NEXT_STEP, None), replay_recency=0, **settings) as loop:
        observed = run_to_completion(loop).sampler.sample()["obs"].ravel()
    assert np.bincount(observed.astype(int)) / len(observed) == approx(np.array([10, 10, 10, 4, 4]) / 38, abs=0.01)


@parametrize_modes
@parametrize_devices
def test_recurrent_state_resets_between_episodes(mode, device):
    settings = {"n_envs": 2, "steps": 40, "warmup_steps": 20, "recurrent": True, "burn_in": 3, "n_step": 2}
    with start_loop("sac-dist", make_counters(mode, device), **settings, **UNSCALED) as loop:
        buffer, window = run_to_completion(loop).sampler.buffer, loop.sampler.sample()
    index = buffer.replace_fillers(buffer.index_rows(np.arange(buffer.time)).ravel())
    has_memory = buffer.records["extra.memory"][index].any(1)
    assert np.array_equal(has_memory, buffer.frames["obs"][index, 0] > 0)
    is_real_pair = window["valid"][:-1] & window["valid"][1:]
    assert (np.diff(window["reward"], axis=0)[is_real_pair] == 1).all() and window["reward"].all()


@parametrize_modes
@parametrize_devices
def test_scores_are_raw_and_unbiased_by_episode_length(mode, device):
    def make_env():
        return make_batched([partial(Counter, 1), partial(Counter, 100)], mode, device)

    settings = {"reward_scale": 10, "normalize_rewards": True, "eval_every": 1000, "final_episodes": 4}
    run = train_tiny("ppo", make_env, n_envs=2, steps=20, eval_episodes=2, **settings)
    assert (run.score.mean_return, run.score.episodes) == ((1 + 5050) / 2, 4)


@parametrize_modes
@parametrize_devices
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "sac"])
def test_one_step_episodes_give_finite_losses_and_actions_in_bounds(algorithm, mode, device):
    observations = spaces.Dict(z=spaces.Discrete(3, start=-1), a=spaces.Box(1000, 1001, (2,), np.float64))
    actions = spaces.Box(np.float32([0, -5]), np.float32([1, 20]))
    env = make_batched([partial(Noise, observations, actions, length=1)] * 2, mode, device)
    names = make_tiny_settings(algorithm).keys() & {"rollout_steps", "batch_size", "warmup_steps"}
    with start_loop(algorithm, env, n_envs=2, steps=10, **dict.fromkeys(names, 1)) as loop:
        metrics = run_to_completion(loop).metrics()
    assert metrics["updates"] > 1 and all(map(math.isfinite, metrics.values()))
    normalized = loop.policy.preprocessor.normalizers["obs.a"]
    assert (normalized.origin + normalized.mean).tolist() == approx([1000.5] * 2, abs=0.4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "mode"),
    [
        *(("a2c", {"rollout_steps": 8}, mode) for mode in AutoresetMode),
        # With tensors, replay's statistics are refreshed more often, so they are off here.
        ("td3", UNSCALED | {"n_step": 3, "warmup_steps": 0, "updates_per_step": 0.2}, AutoresetMode.SAME_STEP),
    ],
)
def test_tensors_and_arrays_give_the_same_weights(algorithm, settings, mode):
    factories = [partial(TimeLimit, Walk(), length) for length in (2, 5, 7)]
    weights = []
    for device in (None, "cpu"):
        with start_loop(
            algorithm, make_batched(factories, mode, device), n_envs=3, steps=90, learning_rate=1e-3, **settings
        ) as loop:
            weights.append(torch.cat([each.ravel() for each in run_to_completion(loop).policy.state_dict().values()]))
        assert isinstance(loop.sampler.buffer.reward, torch.Tensor) == bool(device)
    np.testing.assert_allclose(*weights, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "mode"),
    [
        *((algorithm, AutoresetMode.NEXT_STEP) for algorithm in LOOP_ALGORITHMS),
        *(("td3", mode) for mode in (AutoresetMode.SAME_STEP, AutoresetMode.DISABLED)),
    ],
)
def test_resume_is_exact(algorithm, mode, caplog):
    env = partial(BatchedWalk, mode=mode, action_space=get_action_space(algorithm))
    settings = {"n_envs": 3, "steps": 130, "log_every": 10, "frame_stack": 2}
    known = make_tiny_settings(algorithm)
    settings |= {"rollout_steps": 7} if "rollout_steps" in known else {"buffer_size": 30, "updates_per_step": 0.2}
    unbroken = train_tiny(algorithm, env, **settings)
    stopped = train_tiny(algorithm, env, **settings, callbacks=[StopAt(70)])
    assert stopped.step < unbroken.step
    resumed = zoo.resume(stopped.path, env=env, progress=False)
    assert have_same_weights(resumed, unbroken) and not caplog.text
    assert len({(run.path / "episodes.csv").read_text() for run in (resumed, unbroken)}) == 1
    assert read_metrics(resumed.path / "metrics.csv")[-1]["train/updates"] > 0


@parametrize_modes
@parametrize_devices
def test_resume_without_saved_state_truncates_open_episodes(mode, device, caplog):
    env, settings = partial(make_counters, mode, device), {"n_step": 3, "gamma": 1, "warmup_steps": 500, "n_envs": 2}
    with start_loop("td3", env, steps=14, **settings, **UNSCALED) as loop:
        state = run_to_completion(loop).save()
    with start_loop("td3", env, steps=40, batch_size=500, **settings, **UNSCALED) as loop:
        loop.start(state)
        batch = loop.sampler.to_tensors(run_to_completion(loop).sampler.sample())
    first, last = batch["obs"][:, 0], batch["next.obs"][:, 0]
    assert (last > first).all() and batch["reward"].equal((last * (last + 1) - first * (first + 1)) / 2)
    assert "Starting a new episode" in caplog.text and "save_state" in caplog.text


class HostReadCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in {*VALUE_READS, "nonzero", "cpu"}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("algorithm", ["a2c", "sac"])
def test_steps_of_tensors_read_no_value_on_the_host(algorithm, mode, monkeypatch):
    monkeypatch.setattr("zoo.training.engine.is_on_host", lambda learner: False)
    settings = {"rollout_steps": 2} if algorithm == "a2c" else {"warmup_steps": 8, "updates_per_step": 0.25}
    with start_loop(algorithm, BatchedWalk(mode=mode), n_envs=4, **settings) as loop:
        loop.advance()
        counts, step = [], loop.envs.step
        monkeypatch.setattr(loop.envs, "step", lambda actions: counts.append(counter.count) or step(actions))
        with HostReadCounter() as counter:
            loop.advance()
    assert counts == [0] * 16 and counter.count > 0
