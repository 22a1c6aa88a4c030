"""The ways to pass a Gymnasium vector environment, and its contract."""

import os
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper

import zoo
from batched_envs import PAGE, BatchedWalk, make_batched, parametrize_devices, parametrize_modes, read_example
from resumable_envs import SavedWalk
from support import StopAt, have_same_weights, make_plan, run_to_completion, start_loop, train_tiny, wait_until
from toy_envs import Counter, Faulty, InfoMask, Noise, Reach
from zoo.storage.metrics import read_metrics

SAME_STEP = AutoresetMode.SAME_STEP


@pytest.fixture
def register(monkeypatch):
    def register_id(**entry_points):
        monkeypatch.setitem(gym.registry, "Batched-v0", gym.envs.registration.EnvSpec("Batched-v0", **entry_points))
        return "Batched-v0"

    return register_id


class EditedResult(VectorWrapper):
    def __init__(self, env, edit):
        super().__init__(env)
        self.edit = edit

    def step(self, actions):
        return self.edit(*self.env.step(actions))


class SubEnvMask(InfoMask):
    def get_info(self):
        return {}

    def action_masks(self):
        return [action == self.allowed for action in range(3)]


def test_instance_sets_n_envs_is_never_evaluated_and_stays_open():
    env = BatchedWalk(5)
    run = zoo.train("a2c", env, steps=100, progress=False)
    assert (run.settings.n_envs, run.settings.eval_every, run.score.source, env.closed) == (5, 0, "training", False)
    assert zoo.resume(run.path, env=env, steps=200, progress=False).step == 200
    assert zoo.evaluate(run.path, env, episodes=7).episodes == 7 and not env.closed


def test_simulator_that_allows_one_instance_trains():
    instances = []

    def make_env():
        assert not instances
        instances.append(BatchedWalk())
        return instances[0]

    assert zoo.train("a2c", make_env, steps=100, eval_every=0, progress=False).step == 100 and instances[0].closed


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, 4), ({"n_envs": 5000}, 5000), ({"env_kwargs": {"num_envs": 3}}, 3)]
)
def test_num_envs_comes_from_n_envs_or_the_constructor(settings, expected, register):
    for env in (BatchedWalk, register(vector_entry_point=BatchedWalk)):
        assert make_plan("ppo", env, **settings).settings.n_envs == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"n_envs": 4}, (512, 128)),
        ({"n_envs": 4, "steps": 50_000}, (256, 128)),
        ({"n_envs": 4096}, (32, 8192)),
        ({"n_envs": 4096, "rollout_steps": 8, "batch_size": 9}, (8, 9)),
    ],
)
def test_default_rollout_and_minibatch_follow_num_envs(settings, expected):
    resolved = make_plan("ppo", BatchedWalk, **settings).settings
    assert (resolved.rollout_steps, resolved.batch_size) == expected


def test_final_score_is_repeated_by_evaluate(register):
    run = train_tiny("ppo", register(vector_entry_point=BatchedWalk), n_envs=6, eval_every=100, final_episodes=20)
    assert zoo.evaluate(run.path, episodes=20) == run.score and 0 < run.score.info["is_success"] < 1


@pytest.mark.parametrize(
    ("single", "options", "expected"),
    [
        (Counter, {}, True),
        (Counter, {"n_envs": 1}, False),
        (Counter, {"vector_entry_point": False}, False),
        (Counter, {"env_kwargs": {"length": 2}}, False),
        (Counter, {"wrappers": [gym.wrappers.ClipAction]}, False),
        (SavedWalk, {}, False),
    ],
)
def test_id_with_both_entry_points_is_batched_where_that_loses_nothing(single, options, expected, register):
    env = register(entry_point=single, vector_entry_point=lambda num_envs: make_batched([single] * num_envs, SAME_STEP))
    with start_loop("ppo", env, **{"n_envs": 2} | options) as loop:
        assert loop.envs.is_batched == expected


@pytest.mark.parametrize("options", [{}, {"max_episode_steps": 9, "env_kwargs": {"sutton_barto_reward": True}}])
def test_batched_cartpole_equals_single_cartpoles_and_resumes_exactly(options):
    settings = {"n_envs": 12, "steps": 720, "rollout_steps": 20, "batch_size": 120, "log_every": 12} | options
    with start_loop("ppo", "CartPole-v1", **settings) as loop:
        assert loop.envs.is_batched
    single = train_tiny("ppo", "CartPole-v1", vector_entry_point=False, **settings)
    batched = zoo.resume(train_tiny("ppo", "CartPole-v1", callbacks=[StopAt(400)], **settings).path, progress=False)
    assert have_same_weights(batched, single)
    assert (batched.path / "episodes.csv").read_text() == (single.path / "episodes.csv").read_text()


@parametrize_modes
@parametrize_devices
@pytest.mark.parametrize("env_class", [InfoMask, SubEnvMask])
def test_masks_apply_in_training_and_evaluation(env_class, mode, device):
    env = partial(make_batched, [env_class] * 2, mode, device)
    run = train_tiny("dqn", env, n_envs=2, action_mask=True, steps=54, eval_every=54, eval_episodes=2)
    assert (run.recent_return, run.score.mean_return) == (7, 7)


@parametrize_modes
def test_truncated_step_keeps_its_mask_for_bootstrapping(mode):
    env = make_batched([lambda: gym.wrappers.TimeLimit(InfoMask(), 1)] * 2, mode)
    with start_loop("dqn", env, n_envs=2, action_mask=True) as loop:
        assert loop.collector.step().final_observation[-1].sum(1).tolist() == [1, 1]


def test_ignored_mask_warns(caplog):
    with start_loop("ppo", make_batched([InfoMask] * 2, SAME_STEP), n_envs=2):
        assert "action_mask=true" in caplog.text


@parametrize_modes
@parametrize_devices
def test_info_of_the_last_step_is_logged(mode, device):
    run = train_tiny("ppo", make_batched([Reach] * 2, mode, device), n_envs=2, steps=40)
    row = read_metrics(run.path / "metrics.csv")[-1]
    assert [name for name in row if name.startswith("info/")] == ["info/is_success"] and 0 < row["info/is_success"] < 1


@parametrize_devices
@pytest.mark.parametrize(
    "space", [spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])]
)
def test_images_tuples_and_hybrid_actions_train(space, device):
    actions = spaces.Dict(force=spaces.Box(-2, 2, (2,)), gear=spaces.Discrete(3, start=1))
    env = make_batched([partial(Noise, space, actions)] * 2, SAME_STEP, device)
    with start_loop("ppo", env, n_envs=2, steps=20, rollout_steps=10, frame_stack=2) as loop:
        assert run_to_completion(loop).metrics()["updates"] == 4


@parametrize_devices
@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_non_finite_value_is_reported_with_its_step(fault, device):
    env = make_batched([Counter, partial(Faulty, fault)], SAME_STEP, device)
    with pytest.raises(zoo.ZooError, match=f"non-finite {fault} at step 100\\b"):
        train_tiny("ppo", env, n_envs=2, rollout_steps=100)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda *result: result[:4], r"step\(\) .* 4 values at step 1"),
        (lambda obs, reward, *rest: (obs, reward[:2], *rest), "reward must have one number for each of the 4"),
        (lambda obs, *rest: (obs.repeat(1, 2), *rest), r"shape \(4, 2\) .* shape \(4, 1\)"),
        (lambda *result: (*result[:4], None), "info must be a dict"),
        (lambda *result: (*result[:4], {}), r"no final observation .* info\['final_obs'\]"),
    ],
)
def test_contract_violation_names_its_cause(edit, message):
    with pytest.raises(zoo.ZooError, match=message):
        train_tiny("ppo", EditedResult(BatchedWalk(), edit), n_envs=4)


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        ("ppo", partial(BatchedWalk, mode=None), {}, r"Set metadata\['autoreset_mode'\]"),
        ("ppo", BatchedWalk(), {"n_envs": 3}, "n_envs is 3, but .* has num_envs=4"),
        ("ppo", BatchedWalk(), {"eval_every": 10}, "Evaluation needs a second environment"),
        ("ppo", BatchedWalk(), {"env_kwargs": {"mode": 1}}, "env_kwargs can't be applied to an instance"),
        ("ppo", BatchedWalk(), {"steps": 3}, "less than one for each of 4"),
        ("ppo", BatchedWalk, {"env_workers": 2}, "Set env_workers=0"),
        ("ppo", BatchedWalk, {"max_episode_steps": 2}, "Give the time limit to its constructor"),
        ("ppo", BatchedWalk, {"wrappers": [gym.wrappers.ClipAction]}, "is for single environments"),
        ("ppo", BatchedWalk, {"wrappers": [gym.wrappers.vector.NormalizeReward]}, "normalize_rewards=true"),
        ("ppo", BatchedWalk, {"env_kwargs": {"speed": 2}}, "takes no argument 'speed'"),
        ("a3c", BatchedWalk(), {}, "can't take an instance"),
    ],
)
def test_misuse_is_refused_before_the_run_is_created(algorithm, env, options, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.train(algorithm, env, **options)
    assert not Path("runs").exists()


def test_video_shows_the_first_environment():
    run = train_tiny("ppo", "CartPole-v1", steps=32)
    (episode,) = zoo.enjoy(run.path, partial(gym.make_vec, "CartPole-v1", max_episode_steps=3), video="play.gif")
    assert episode.length == 3 and Path("play.gif").stat().st_size > 0


def test_registered_wrappers_and_an_undeclared_mode_keep_single_environments(register):
    wrappers = (gym.wrappers.ClipAction.wrapper_spec(),)
    for options in [
        {"vector_entry_point": BatchedWalk, "additional_wrappers": wrappers},
        {"vector_entry_point": partial(BatchedWalk, mode=None)},
    ]:
        with start_loop("ppo", register(entry_point=Counter, **options), n_envs=2) as loop:
            assert not loop.envs.is_batched


@pytest.mark.parametrize(
    ("is_batched", "edit"), [(True, ("env_workers: 0", "env_workers: 1")), (False, ("point: false", "point: true"))]
)
def test_resume_keeps_the_kind_of_environment(is_batched, edit):
    settings = {"n_envs": 12, "steps": 240, "rollout_steps": 4, "batch_size": 48, "log_every": 12}
    stopped = train_tiny("ppo", "CartPole-v1", callbacks=[StopAt(100)], vector_entry_point=is_batched, **settings)
    config = stopped.path / "config.yaml"
    assert edit[0] in config.read_text()
    config.write_text(config.read_text().replace(*edit))
    assert have_same_weights(zoo.resume(stopped.path, progress=False), train_tiny("ppo", "CartPole-v1", **settings))


def test_resume_refuses_another_instance_or_autoreset_mode():
    run = train_tiny("td3", BatchedWalk(mode=AutoresetMode.NEXT_STEP), n_envs=4, steps=20)
    with pytest.raises(zoo.ZooError, match="autoreset_mode has changed"):
        zoo.resume(run.path, env=BatchedWalk(), steps=40)
    with pytest.raises(zoo.ZooError, match="environment can't change"):
        zoo.resume(run.path, env=BatchedWalk(action_space=spaces.Box(-2, 2, (1,))), steps=40)


def test_goal_and_score_without_evaluation_do_not_favour_short_episodes():
    """The one-step episodes return -1, and the others -55."""
    env = make_batched(
        [partial(gym.wrappers.TransformReward, Counter(length), np.negative) for length in (1, 10) * 60],
        AutoresetMode.DISABLED,
    )
    run = train_tiny("ppo", env, n_envs=120, steps=120 * 15, goal=-5)
    assert not run.reached_goal and (run.score.mean_return, run.score.episodes) == (-28, 120)


def test_single_env_class_with_vector_attributes_is_batched():
    class Simulator(gym.Env):
        is_vector_env = True

        def __init__(self):
            self.walk = BatchedWalk()
            for name in ("num_envs", "metadata", "single_observation_space", "single_action_space", "reset", "step"):
                setattr(self, name, getattr(self.walk, name))

    for env in (Simulator, Simulator()):
        assert zoo.train("a2c", env, steps=100, progress=False).settings.n_envs == 4


def test_evaluation_needs_no_final_observation():
    run = train_tiny("ppo", BatchedWalk, n_envs=4, steps=8)
    env = EditedResult(BatchedWalk(), lambda *result: (*result[:4], {}))
    assert zoo.evaluate(run.path, env, episodes=8).mean_length > 1


def test_invalid_tensor_is_reported_in_place_of_the_divergence_that_it_causes():
    env = make_batched([Counter, partial(Faulty, "reward")], SAME_STEP, "cpu")
    with pytest.raises(zoo.ZooError, match="non-finite reward"):
        train_tiny("a2c", env, n_envs=2, rollout_steps=1)


def test_nested_saved_state_is_refused(monkeypatch):
    monkeypatch.setattr(BatchedWalk, "save_state", lambda env: {"physics": {"position": env.position}})
    with pytest.raises(zoo.ZooError, match=r"BatchedWalk\.save_state must return a flat dict"):
        train_tiny("ppo", BatchedWalk, n_envs=4)


@pytest.mark.slow
def test_running_statistics_in_async_workers_are_refused():
    wrappers = [gym.wrappers.NormalizeObservation]
    with pytest.raises(zoo.ZooError, match="normalize_observations=true"):
        zoo.train("ppo", lambda: gym.make_vec("Acrobot-v1", 1, "async", wrappers=wrappers))


@pytest.mark.slow
def test_ctrl_c_that_ends_async_workers_saves_the_run(spawn):
    Path("async_env.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Async-v0', vector_entry_point=lambda num_envs: gym.make_vec('Acrobot-v1', num_envs, 'async'))"
    )
    process = spawn(
        "train ppo async_env:Async-v0 --steps 10M --engine eager --set n_envs=2 --set log_every=200 --out run"
    )
    wait_until(lambda: Path("run/metrics.csv").exists() and len(read_metrics(Path("run/metrics.csv"))) > 1, process)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate()
    assert process.returncode == 130 and "Saved at step" in stderr and "BrokenPipe" not in stderr
    assert zoo.load("run").config.steps_trained >= 400


@pytest.mark.slow
def test_docs_example_learns_and_resumes(cli):
    Path("point_mass.py").write_text(read_example())
    commands = [line.removeprefix("zoo ") for line in PAGE.read_text().splitlines() if line.startswith("zoo ")]
    cli(commands[0].replace("--steps 3M", "--steps 400k --set n_envs=256 --set rollout_steps=32 --engine eager"))
    assert "is_success" in cli(commands[1]).stdout
    assert zoo.load("runs/point-mass").config.score.info["is_success"] > 0.9
    assert "new episode" not in cli("resume runs/point-mass --steps 410k --import point_mass").stderr
