import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from resumable_envs import ActionObservingWrapper, ReplayedWalk, SavedWalk, UnrepeatableWalk, Walk
from support import StopAt, have_same_weights, load_weights, train_tiny
from toy_envs import Doubled
from zoo.registry.plugins import get_registry
from zoo.storage.metrics import read_metrics
from zoo.storage.run_directory import RunDirectory

ALGORITHMS = [get_registry().get_algorithm(name) for name in get_registry().get_algorithm_names()]
ENVS = {"discrete": ["CartPole-v1", "LunarLander-v3"], "continuous": ["Pendulum-v1", "BipedalWalker-v3", "Hopper-v5"]}
JOBS = [
    pytest.param(algorithm.name, env, marks=[] if env == ENVS[kind][0] else pytest.mark.slow)
    for algorithm in ALGORITHMS
    for kind in ENVS
    for env in ENVS[kind]
    if algorithm.reproducible and kind in algorithm.actions
]
RUN = {"steps": 160, "log_every": 10, "learning_rate": "1e-2..0", "max_episode_steps": 37}


def resume(run, **options):
    return zoo.resume(getattr(run, "path", run), progress=False, **options)


def read_logs(run):
    rows = [{**row, "seconds": 0} for row in read_metrics(run.path / "metrics.csv")]
    steps = [event.step for event in EventAccumulator(str(run.path)).Reload().Scalars("episode/count")]
    return rows, steps, (run.path / "episodes.csv").read_text()


def assert_exact_resume(algorithm, env, **settings):
    options = {"wrappers": settings.get("wrappers", ())} | ({} if isinstance(env, str) else {"env": env})
    unbroken = train_tiny(algorithm, env, **RUN | settings)
    resumed = train_tiny(algorithm, env, **RUN | settings, callbacks=[StopAt(90)])
    assert 90 <= resumed.step < 100
    resume(resumed, **options)
    assert have_same_weights(unbroken, resumed) and read_logs(unbroken) == read_logs(resumed)


@pytest.mark.parametrize(("algorithm", "env"), JOBS)
def test_resume_is_exact(algorithm, env, caplog):
    assert_exact_resume(algorithm, env)
    assert "new episode" not in caplog.text


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("td3", "Pendulum-v1", {"frame_stack": 3, "n_step": 3, "buffer_size": 40, "normalize_rewards": True}),
        ("td3", "Pendulum-v1", {"warmup_steps": 120, "n_envs": 2, "eval_every": 40, "final_episodes": 1}),
        ("td3", "Pendulum-v1", {"wrappers": [Doubled]}),
        ("ppo", "Taxi-v4", {"action_mask": True, "n_envs": 3, "whole_episodes": True, "rollout_steps": 20}),
        ("ppo", "Blackjack-v1", {}),
        ("ppo", ReplayedWalk, {}),
        ("ppo", SavedWalk, {"n_envs": 2}),
        pytest.param("ppo", SavedWalk, {"n_envs": 2, "env_workers": 2}, marks=pytest.mark.slow),
        pytest.param("ppo", "LunarLander-v3", {"engine": "compiled"}, marks=pytest.mark.slow),
        pytest.param("td3", "Hopper-v5", {"engine": "compiled"}, marks=pytest.mark.slow),
    ],
)
def test_resume_is_exact_with_options(algorithm, env, settings):
    assert_exact_resume(algorithm, env, **settings)


def test_resume_never_replays_actions_in_unknown_env(caplog):
    run = train_tiny("td3", Walk, **RUN, callbacks=[StopAt(90)])
    Walk.steps = 0
    assert resume(run, env=Walk, checkpoint=90, callbacks=[StopAt(100)]).step == 100
    assert Walk.steps == 10 and "Starting a new episode" in caplog.text and "save_state" in caplog.text


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        ("Pendulum-v1", {"wrappers": [ActionObservingWrapper]}, "zoo_replay"),
        (UnrepeatableWalk, {}, "another observation"),
    ],
)
def test_unrestorable_episode_restarts_with_warning(env, options, reason, caplog):
    run = train_tiny("td3", env, **RUN, **options, callbacks=[StopAt(90)])
    assert resume(run, env=env, **options).step == 160 and reason in caplog.text


def test_resume_requires_env_factory():
    with pytest.raises(zoo.ZooError, match=r"function resumable_envs:Walk\. Pass env="):
        resume(train_tiny("td3", Walk, **RUN))


def test_extended_run_matches_longer_run_and_stretches_schedules():
    rates = {"learning_rate": 1e-3, "critic_learning_rate": 1e-3}
    short, long = (train_tiny("td3", "Pendulum-v1", steps=steps, **rates) for steps in (100, 250))
    assert have_same_weights(resume(short, steps=250), long)

    run = train_tiny("ppo", "CartPole-v1", steps=64, learning_rate="1e-2..0")
    before = load_weights(run)["actor.mlp.weight0"]
    assert not np.allclose(load_weights(resume(run, steps=128))["actor.mlp.weight0"], before, atol=1e-3)
    with pytest.raises(zoo.ZooError, match="already at step 128"):
        resume(run, steps=100)


def test_resume_of_finished_run_is_no_op():
    run = train_tiny("td3", "Pendulum-v1", **RUN)
    shutil.copytree(run.path, "copy")
    before = read_logs(run)
    assert have_same_weights(resume(run), "copy") and read_logs(run) == before


def test_resume_from_older_checkpoint_archives_newer_ones():
    run = train_tiny("td3", "Pendulum-v1", **RUN, checkpoint_every=40, keep_checkpoints=3)
    shutil.copytree(run.path, "copy")
    before = read_logs(run)
    assert RunDirectory(run.path).list_checkpoint_steps() == [80, 120, 160]
    assert zoo.load(run.path / "checkpoints/80").config.steps_trained == 80
    with pytest.raises(zoo.ZooError, match="It has: 80, 120, 160"):
        resume(run, checkpoint=40)
    assert have_same_weights(resume(run, checkpoint=80), "copy") and read_logs(run) == before
    assert zoo.load(run.path / "checkpoints/160.set-aside-1").config.steps_trained == 160


@pytest.mark.parametrize("name", ["state.safetensors", "state.json", "model.safetensors", "checksums.json"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_corrupt_checkpoint_falls_back_to_previous(name, damage, caplog):
    run = train_tiny("td3", "Pendulum-v1", steps=80, checkpoint_every=60)
    shutil.copytree(run.path, "copy")
    path = run.path / "checkpoints/80" / name
    contents = bytearray(path.read_bytes())
    contents[-9] ^= 1
    path.unlink() if damage == "delete" else path.write_bytes(contents if damage == "flip" else contents[:20])
    assert have_same_weights(resume(run), "copy") and "Using the checkpoint before it" in caplog.text


def test_resume_without_valid_checkpoint_writes_nothing():
    run = train_tiny("td3", "Pendulum-v1", steps=80)
    for path in run.path.glob("checkpoints/*/state.json"):
        path.write_text("")
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    with pytest.raises(zoo.ZooError, match="No valid checkpoint is left"):
        resume(run)
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


def test_locked_run_refuses_second_process(cli):
    errors = []

    class ConcurrentResumer(zoo.Callback):
        def on_start(self, run):
            errors.append(cli(f"resume {run.path}", status=1).stderr)

    assert train_tiny("td3", "Pendulum-v1", callbacks=[ConcurrentResumer()]).step == 200
    assert "Another process is training" in errors[0]


def test_start_from_loads_policy_and_checks_compatibility(cli):
    first = train_tiny("td3", "Pendulum-v1", hidden=[7])
    cli(f"train td3 Pendulum-v1 --from {first.path} --steps 40 --seed 5 --set eval_every=0 --out second")
    assert have_same_weights(first, "second")
    assert "change the network" in cli(f"train td3 Pendulum-v1 --from {first.path} --set hidden=9", status=1).stderr
    assert "is a td3 agent" in cli(f"train ppo Pendulum-v1 --from {first.path}", status=1).stderr
