import ast
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import prioritized_plugin
import zoo
from batched_envs import BatchedWalk
from support import StopAt, have_same_weights, load_weights, make_plan, run_to_completion, start_loop, train_tiny
from toy_envs import Counter
from zoo.plugin import EpisodeSampler, ReplaySampler, RolloutSampler, WindowSampler, Workload
from zoo.registry.plugins import get_registry
from zoo.storage.metrics import read_metrics

SETTINGS = {"steps": 320, "n_envs": 16, "warmup_steps": 64, "updates_per_step": 0.25, "buffer_size": 160}


@pytest.fixture
def plugin(rediscover):
    get_registry().register_module(prioritized_plugin)


@pytest.mark.parametrize(
    ("algorithm", "settings", "sampler_class", "workload"),
    [
        ("dqn", {"warmup_steps": 200, "updates_per_step": 0.5}, ReplaySampler, Workload(500, 128, 64, 200, 4)),
        ("sac-dist", {"warmup_steps": 200, "updates_per_step": 1}, WindowSampler, Workload(1000, 128, 128, 200, 4)),
        ("a2c", {"rollout_steps": 10}, RolloutSampler, Workload(30, round_steps=40)),
        ("ppo", {"rollout_steps": 10, "batch_size": 8, "epochs": 2}, RolloutSampler, Workload(300, 8, 2, 0, 40, 40)),
        ("reinforce", {"rollout_steps": 10}, EpisodeSampler, Workload(1.2, round_steps=40)),
    ],
)
def test_settings_class_selects_the_sampler_and_its_workload(algorithm, settings, sampler_class, workload):
    plan = make_plan(algorithm, "CartPole-v1", steps=1200, n_envs=4, **settings)
    assert plan.algorithm.load_sampler_class(plan.settings) is sampler_class
    assert sampler_class.describe_workload(plan.settings) == workload


def test_sampler_plugin_imports_only_the_public_api():
    tree = ast.parse(Path(prioritized_plugin.__file__).read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {module for module in modules if module.startswith("zoo")} == {"zoo.nn", "zoo.plugin"}


def test_plugin_sampler_receives_episode_ends_and_per_sample_outputs(plugin):
    with start_loop("prioritized-q", "CartPole-v1", steps=200, warmup_steps=100) as loop:
        while loop.step < 100:
            loop.advance()
        assert np.array_equal(loop.sampler.priorities[:100], 1 + loop.sampler.buffer.ended(np.arange(100)))
        assert np.isin(run_to_completion(loop).sampler.priorities[:100], [1, 2]).mean() < 0.1
    assert loop.metrics().keys() == {"updates", "loss", "weight"}


def test_non_scalar_result_outside_output_names_is_refused(plugin, monkeypatch):
    monkeypatch.setattr(prioritized_plugin.PrioritizedSampler, "output_names", ())
    with pytest.raises(zoo.ZooError, match=r"'td_error', which is not a scalar"):
        train_tiny("prioritized-q", "CartPole-v1")


@pytest.mark.parametrize("engine", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_plugin_sampler_resumes_exactly(plugin, engine):
    settings = SETTINGS | {"engine": engine, "log_every": 16}
    unbroken = train_tiny("prioritized-q", "CartPole-v1", **settings)
    stopped = train_tiny("prioritized-q", "CartPole-v1", callbacks=[StopAt(208)], **settings)
    assert stopped.step == 208 and have_same_weights(zoo.resume(stopped.path, progress=False), unbroken)
    assert zoo.load(stopped.path).config.settings["engine"] == engine


@pytest.mark.slow
def test_compiled_graph_reads_the_samplers_current_tensors(plugin):
    eager, compiled = (
        train_tiny("prioritized-q", "CartPole-v1", engine=engine, **SETTINGS) for engine in ("eager", "compiled")
    )
    expected, actual = (read_metrics(run.path / "metrics.csv")[-1]["train/weight"] for run in (eager, compiled))
    assert actual == pytest.approx(expected, rel=1e-3) and expected != pytest.approx(1, rel=1e-2)
    np.testing.assert_allclose(
        load_weights(compiled)["actor.mlp.weight0"], load_weights(eager)["actor.mlp.weight0"], atol=1e-4
    )


def test_missing_per_sample_output_is_refused(plugin, monkeypatch):
    monkeypatch.setattr(prioritized_plugin.PrioritizedSampler, "output_names", ("td_error", "priority"))
    with pytest.raises(zoo.ZooError, match="must return 'priority'"):
        train_tiny("prioritized-q", "CartPole-v1")


def test_draws_become_contiguous_tensors():
    with start_loop("td3", "Pendulum-v1") as loop:
        tensor = loop.sampler.to_tensors({"goal": np.arange(6).reshape(2, 3)[:, ::2]})["goal"]
    assert tensor.is_contiguous() and tensor.tolist() == [[0, 2], [3, 5]]


def test_window_sampler_reads_buffer_indices_after_the_ring_wraps():
    settings = {"buffer_size": 30, "n_step": 3, "steps": 100, "warmup_steps": 200}
    with start_loop("sac-dist", partial(Counter, 1000), **settings) as loop:
        sampler = run_to_completion(loop).sampler
    window = sampler.read(sampler.buffer.index(np.array([90]), 0))
    assert window["obs"].ravel().tolist() == [90, 91, 92, 93] and window["valid"].all()


def test_episode_sampler_keeps_an_episode_that_began_long_before_the_draw():
    lengths = iter([10] * 7 + [9])
    settings = {"n_envs": 8, "rollout_steps": 12, "steps": 800, "normalize_observations": False}
    with start_loop("reinforce", lambda: Counter(next(lengths)), max_episode_steps=10, **settings) as loop:
        draws = []
        loop.scheduler.update = draws.append
        run_to_completion(loop)
    for draw in draws:
        observed, ended = draw["obs"][draw["valid"]].ravel(), draw["ended"][draw["valid"]]
        assert observed[0] == 0 and observed[1:].equal((observed[:-1] + 1) * ~ended[:-1])
    assert len(draws) > 3


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_next_values_from_the_bootstrap_index_equal_the_critic_of_next_observations(mode, monkeypatch):
    monkeypatch.setattr("zoo.data.samplers.rollouts.MIN_STEPS_FOR_BOOTSTRAP_INDEX", 0)
    with start_loop("a2c", BatchedWalk(3, mode), n_envs=3, rollout_steps=30, steps=120) as loop:
        draws = []
        loop.scheduler.update = draws.append
        rollout = run_to_completion(loop).sampler.make_rollout(draws[0])
    critics, is_used = loop.learner.critics, rollout.valid & ~rollout.terminated
    actual = rollout.compute_next_values(critics, critics(rollout.obs))
    assert len(rollout.bootstrap_index) == 24 and (rollout.ended & is_used).any() and rollout.terminated.any()
    assert actual[is_used].tolist() == pytest.approx(critics(rollout.next_obs)[is_used].tolist(), abs=1e-6)


def test_deferred_updates_lag_by_one_step():
    """On CUDA, a step's updates start once the next actions have been chosen."""
    with start_loop("td3", "Pendulum-v1", steps=60, warmup_steps=50) as loop:
        loop.defers_updates = True
        assert run_to_completion(loop).metrics()["updates"] == 9


@pytest.mark.parametrize("algorithm", ["dqn", "sac-dist"])
@pytest.mark.parametrize(("recency", "expected"), [(0, [1, 1, 1, 1]), (1, [1, 3, 5, 7]), (2, [1, 7, 19, 37])])
def test_replay_recency_weights_steps_by_their_rank(algorithm, recency, expected):
    """The buffer has wrapped around, so the oldest of its 40 steps is not at index 0."""
    settings = {"steps": 55, "warmup_steps": 100, "buffer_size": 40, "batch_size": 40_000, "replay_recency": recency}
    with start_loop(algorithm, "CartPole-v1", **settings) as loop:
        sampler, buffer = run_to_completion(loop).sampler, loop.sampler.buffer
        ranks = (sampler.sample_indices() - buffer.oldest_time) % buffer.size
    counts = np.bincount(4 * ranks // len(buffer))
    assert counts / counts.sum() == pytest.approx(np.divide(expected, sum(expected)), abs=0.01)
