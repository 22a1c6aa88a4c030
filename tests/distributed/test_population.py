"""Rollout workers, learners, the evaluator and the evolver, on a fake Ray."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch

import zoo
from sac_dist_support import advance_until, open_cluster_runner
from sac_dist_tasks import make_quadratic_bandit
from support import (
    StopAt,
    have_same_weights,
    load_weights,
    make_plan,
    make_tiny_settings,
    run_to_completion,
    train_tiny,
)
from toy_envs import Counter, Faulty, Noise, Reach
from zoo.distributed.evolution import Evolution
from zoo.distributed.roles import EpisodicRolloutWorkerRole
from zoo.parallel.worker import WorkerError
from zoo.utils.errors import DivergedError, ZooError
from zoo_sac_dist import SacDistSettings

BIAS = "learner.actor.continuous_head.bias1"
FAST_SETTINGS = {"updates_per_step": 0.2, "sync_every": 2, "chunk_steps": 10}


def get_snapshot(ray, name):
    return ray.get_role(name).learner_state.create_snapshot()


def is_subset_equal(first, second):
    return all(np.array_equal(array, second[name]) for name, array in first.items())


def test_run_takes_exact_steps_and_updates_and_kills_actors(ray):
    with open_cluster_runner(Noise, steps=207, n_envs=2, actors=3, **FAST_SETTINGS) as runner:
        run_to_completion(runner)
        assert (runner.step, runner.metrics()["updates"]) == (206, (206 - 50) // 5)
        assert is_subset_equal(
            runner.learner_state.select_acting_arrays(runner.learner_state.create_snapshot()),
            get_snapshot(ray, "Learner 0"),
        )
    assert not any(handle.is_alive for handle in ray.handles)


@pytest.mark.parametrize("settings", [{"remote_actions": True}, {"whole_episodes": True}, {"replay": False}])
def test_each_collection_mode_gives_loadable_agent(ray, settings):
    settings = (
        FAST_SETTINGS
        | {"recurrent": True, "burn_in": 2, "steps": 100, "eval_every": 50, "final_episodes": 1}
        | settings
    )
    run = train_tiny("sac-dist", Noise, ray="local", eval_episodes=1, **settings)
    assert run.step == 100 and zoo.evaluate(run.path, Noise, episodes=1) == run.score
    assert load_weights(run)["preprocessor.steps.0.scale"] != 1


def test_workers_receive_statistics_and_acting_modules(ray):
    with open_cluster_runner(partial(Reach, 1000, 5000), rnd=True, steps=1000, **FAST_SETTINGS) as runner:
        advance_until(runner, lambda: runner.step > 100)
        ray.is_stalled = lambda name: name == "Learner 0"
        advance_until(runner, lambda: runner.workers[0].version == runner.learners[0].version)
        ray.get(runner.workers[0].service.call)
        sent = runner.learner_state.select_acting_arrays(runner.learners[0].snapshot)
        assert is_subset_equal(sent, get_snapshot(ray, "Actor 0"))
    assert sent["scaling.preprocessor.steps.0.mean"] == pytest.approx(5000, abs=200)
    assert {name.split(".")[1] for name in sent} == {"actor", "novelty", "preprocessor"}


def test_weights_are_sent_only_when_changed(ray):
    sent = []
    with open_cluster_runner(Noise, actors=1, **FAST_SETTINGS | {"sync_every": 10}) as runner:
        service = runner.workers[0].service
        service.request = lambda *call, request=service.request: (sent.append(call[2] is not None), request(*call))
        run_to_completion(runner)
    assert (len(sent), sum(sent)) == (20, 3)


@pytest.mark.parametrize("non_finite", [math.nan, math.inf])
def test_non_finite_weights_are_ignored_and_score_lowest(ray, non_finite):
    with open_cluster_runner(Noise, eval_every=100, **FAST_SETTINGS) as runner:
        advance_until(runner, lambda: runner.learners[0].score is not None and runner.step > 20)
        before = get_snapshot(ray, "Actor 0")
        invalid_weights = {name: array + 1 for name, array in runner.learner_state.select_acting_arrays(before).items()}
        invalid_weights[BIAS][0] = non_finite
        ray.get_role("Actor 0").collect(1, invalid_weights)
        assert is_subset_equal(before, get_snapshot(ray, "Actor 0"))
        assert ray.get_role("The evaluator").evaluate(invalid_weights, [0]) == [-math.inf]


def test_non_finite_recurrent_state_scores_lowest(ray):
    with open_cluster_runner(Noise, eval_every=100, recurrent=True, **FAST_SETTINGS) as runner:
        advance_until(runner, lambda: runner.learners[0].score is not None)
        role = ray.get_role("The evaluator")
        role.policy.actor.remember = lambda memory, action: memory * math.nan
        assert role.evaluate({}, [0, 1]) == [-math.inf] * 2


def test_whole_episodes_defers_weights_to_episode_end(ray):
    with open_cluster_runner(partial(Counter, 15), whole_episodes=True, actors=1, **FAST_SETTINGS) as runner:
        advance_until(runner, lambda: runner.learners[0].queue)
        worker, new = ray.get_role("Actor 0"), {BIAS: np.float32([7, 0])}
        assert worker.collect(10, new).steps == 5 and not is_subset_equal(new, worker.learner_state.create_snapshot())
        assert worker.collect(10, None).steps == 10 and is_subset_equal(new, worker.learner_state.create_snapshot())


def test_remote_actions_fall_back_when_learner_dies(ray):
    with open_cluster_runner(Noise, remote_actions=True, **FAST_SETTINGS) as runner:
        advance_until(runner, lambda: runner.step > 20)
        worker, caller = ray.get_role("Actor 0"), runner.learners[0].service.get_concurrent_caller()
        ray.get_role("Learner 0")._acting_copy.load({BIAS: np.float32([-30, -5])})
        assert (
            worker.collect(3, {BIAS: np.float32([30, -5])}, caller=caller).segments[0].records["action"] == -1
        ).all()
        ray.kill(ray.get_handle("Learner 0"))
        assert (worker.collect(3, None, caller=caller).segments[0].records["action"] == 1).all()


@pytest.mark.parametrize(("when_full", "drops"), [("wait", False), ("drop", True)])
def test_stalled_learner_queue_is_bounded(ray, when_full, drops):
    ray.is_stalled = lambda name: name == "Learner 0"
    with open_cluster_runner(Noise, when_full=when_full, steps=1000, **FAST_SETTINGS) as runner:
        for _ in range(20):
            runner.advance()
        assert len(runner.learners[0].queue) == 4
        assert runner.metrics()["dropped_steps"] == runner.step == (160 if drops else 0)


def test_workers_are_assigned_up_to_actors_per_learner(ray):
    with open_cluster_runner(Noise, actors=5, learners=2, actors_per_learner=2) as runner:
        assert [item.learner and item.learner.index for item in runner.workers] == [0, 1, 0, 1, None]


@pytest.mark.parametrize("name", ["Actor 1", "Learner 1", "The evaluator", "The evolver"])
def test_dead_service_is_restarted(ray, name):
    with open_cluster_runner(
        Noise, learners=2, steps=400, eval_episodes=1, evolve_episodes=2, **FAST_SETTINGS
    ) as runner:
        advance_until(runner, lambda: runner.step > 150)
        ray.kill(ray.get_handle(name))
        assert run_to_completion(runner).step == 400
        assert ray.get_role(name) is not None
        assert [handle.instance.name for handle in ray.handles].count(name) == 2


def test_dead_learner_restarts_from_last_snapshot(ray):
    with open_cluster_runner(Noise, steps=400, **FAST_SETTINGS) as runner:
        handle = runner.learners[0]
        advance_until(runner, lambda: runner.step > 150)
        ray.kill(ray.get_handle("Learner 0"))
        advance_until(runner, lambda: handle.service.start_count == 2)
        ray.get(handle.service.call)
        assert handle.snapshot["learner.updates"] > 10 and is_subset_equal(
            handle.snapshot, get_snapshot(ray, "Learner 0")
        )


def test_repeated_worker_deaths_end_run(ray):
    with open_cluster_runner(Noise, actors=1) as runner, pytest.raises(ZooError, match="Actor 0 died 5 times"):
        service = runner.workers[0].service
        service.request = lambda *call, request=service.request: (request(*call), ray.kill(ray.get_handle("Actor 0")))
        run_to_completion(runner)


def test_environment_error_keeps_traceback(ray):
    with pytest.raises(WorkerError, match=r"(?s)Actor \d failed.*toy_envs.*the simulator broke"):
        train_tiny("sac-dist", Faulty, ray="local", **FAST_SETTINGS)
    assert not any(handle.is_alive for handle in ray.handles)


def test_diverged_learner_stops_and_last_one_ends_run(ray):
    def make_diverge(name):
        with torch.no_grad():
            ray.get_role(name).learner_state.learner.critics[0].mlp.bias0.fill_(math.inf)

    with open_cluster_runner(Noise, learners=2, evolve=False, steps=1000, **FAST_SETTINGS) as runner:
        advance_until(runner, lambda: runner.step > 50)
        make_diverge("Learner 0")
        advance_until(runner, lambda: len(runner.learners) == 1)
        assert [item.learner.index for item in runner.workers] == [1, 1]
        make_diverge("Learner 1")
        with pytest.raises(DivergedError):
            run_to_completion(runner)


def test_resume_restores_learners_and_replay(ray):
    settings = FAST_SETTINGS | {"learners": 2, "steps": 300, "log_every": 100, "evolve": False, "eval_episodes": 1}
    run = train_tiny("sac-dist", Noise, ray="local", callbacks=[StopAt(200)], **settings)
    with pytest.raises(ZooError, match="Resume it with ray="):
        zoo.resume(run.path, env=Noise, progress=False)
    assert zoo.resume(run.path, env=Noise, ray="local", progress=False).step == 300
    learners = [handle.instance.target for handle in ray.handles if handle.instance.name.startswith("Learner")][2:]
    assert sum(learner.sampler.buffer.time for learner in learners) == 300
    assert sum(learner.learner_state.learner.update_counter.updates for learner in learners) == (300 - 2 * 50) // 5


def test_single_process_run_moves_to_ray_only_as_agent(ray):
    run = train_tiny("sac-dist", Noise, steps=60)
    with pytest.raises(ZooError, match="without ray="):
        zoo.resume(run.path, env=Noise, steps=100, ray="local", progress=False)
    settings = {"steps": 20, "learning_rate": 0}
    assert have_same_weights(run, train_tiny("sac-dist", Noise, ray="local", start_from=run.path, **settings))


def test_learners_inherit_best_weights_with_synchronized_targets(ray):
    settings = {"learners": 2, "eval_episodes": 2, "evolve_episodes": 2, "warmup_steps": 0, "steps": 2000}
    with open_cluster_runner(make_quadratic_bandit, **FAST_SETTINGS | settings) as runner:
        advance_until(runner, lambda: runner.counts["generations"] == 3)
        learner, inherited = ray.get_role("Learner 1"), runner.learners[0].inherited_snapshot
        assert is_subset_equal(inherited, runner.learners[1].inherited_snapshot)
        learner.learn([], inherited=inherited)
        loaded = learner.learner_state.learner
        assert is_subset_equal({BIAS: inherited[BIAS]}, learner.learner_state.create_snapshot())
        assert torch.equal(loaded.targets[0].network.mlp.weight0, loaded.critics[0].mlp.weight0)


def test_inherited_weights_do_not_end_generation(ray):
    settings = {"learners": 2, "eval_episodes": 1, "evolve_episodes": 1, "warmup_steps": 1000, "steps": 600}
    with open_cluster_runner(make_quadratic_bandit, **settings) as runner:
        assert run_to_completion(runner).counts["generations"] == 1


def make_evolver(learners, **settings):
    return Evolution(SacDistSettings(learners=learners, actors=learners, **{"evolve_episodes": 1} | settings), ["w"])


def run_generation(evolver, scores, values=None):
    for index, score in enumerate(scores):
        snapshot = {"w": np.full(4000, values[index] if values else index, np.float32), "other": np.array(index)}
        result = evolver.add_returns(index, [score], snapshot, range(len(scores)))
    return result


@pytest.mark.parametrize(("second", "std"), [(1.0, 0.5), (10.0, 1.0)])
def test_children_are_independent_samples_around_elites(second, std):
    result = run_generation(make_evolver(7), [0, 9, 8, 3, 2, 1, 0], [99, 0, second, 99, 99, 99, 99])
    assert result.elites == [1, 2] and len(result.children) == 7
    for child in result.children.values():
        assert (child["w"].mean(), child["w"].std(), child["other"]) == pytest.approx((second / 2, std, 1), abs=0.06)
    assert abs(np.corrcoef(result.children[0]["w"], result.children[1]["w"])[0, 1]) < 0.06


def test_non_finite_learners_are_never_selected():
    assert run_generation(make_evolver(4), [9, 8, -math.inf, 1], [math.nan, math.inf, 0, 0]).elites == [3]
    assert run_generation(make_evolver(2), [-math.inf, -math.inf]) is None


@pytest.mark.parametrize(("seconds", "rounds"), [(1e9, 4), (0, 2)])
def test_generation_needs_enough_episodes_of_every_learner(seconds, rounds):
    evolver = make_evolver(2, evolve_episodes=4, evolve_seconds=seconds)
    ended = [run_generation(evolver, [0, 1]) is not None for _ in range(2 * rounds)]
    assert ended == ([False] * (rounds - 1) + [True]) * 2


@pytest.mark.parametrize(("max_lag", "retired"), [(4, [None] * 7 + [0]), (None, [None] * 8)])
def test_least_selected_learner_retires(max_lag, retired):
    evolver = make_evolver(2, retire_behind=max_lag)
    assert [run_generation(evolver, [0, 1]).retired for _ in range(8)] == retired
    assert evolver.selections == ([0, 1] if max_lag else [0, 8])


def test_priors_respect_bounds_and_favor_selected_choices():
    draws = ["tau uniform 0.1 0.2", "gamma normal 0.95 0.1 0.9 0.99", "n_step choice 1 3"]
    evolver = make_evolver(2, draws=draws, retire_behind=None)
    evolver.sampled[1]["n_step"] = "3"
    for _ in range(8):
        run_generation(evolver, [0, 1])
    restarted = Evolution(evolver.settings, [], evolver.state_dict())
    samples = [restarted.sample_settings() for _ in range(1000)]
    assert all(0.1 <= item["tau"] <= 0.2 for item in samples)
    assert (min(item["gamma"] for item in samples), max(item["gamma"] for item in samples)) == (0.9, 0.99)
    assert np.mean([item["n_step"] == "3" for item in samples]) == pytest.approx(0.9, abs=0.03)


def test_whole_episodes_changes_weights_per_environment(ray):
    lengths = itertools.repeat(1)  # For the environments from which the plan reads the spaces.
    plan = make_plan(
        "sac-dist", lambda: Counter(next(lengths)), **make_tiny_settings("sac-dist", n_envs=2, whole_episodes=True)
    )
    lengths = iter([3, 5])
    role = EpisodicRolloutWorkerRole(plan, plan.make_task(Counter.observation_space, Counter.action_space), noise=0.0)
    versions = {0: [], 1: []}
    for version in range(6):
        chunk = role.collect(2, {BIAS: np.float32([version, 0])})
        for index, (worker, segment) in enumerate(zip(role.workers, chunk.segments, strict=True)):
            versions[index] += [int(worker.learner_state.create_snapshot()[BIAS][0])] * len(segment.reward)
    assert versions == {0: [0] * 3 + [2] * 3 + [4] * 3, 1: [0] * 5 + [3] * 5}
    with open_cluster_runner(Counter, n_envs=2, whole_episodes=True, steps=100, **FAST_SETTINGS) as runner:
        assert run_to_completion(runner).step >= 99 and isinstance(ray.get_role("Actor 0"), EpisodicRolloutWorkerRole)
