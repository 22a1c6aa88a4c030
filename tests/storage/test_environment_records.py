"""Tests of the environment records in runs and agents, and of their use."""

import enum
import json
import shutil
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import zoo
from saved_files import rewrite_as_format_1
from sharing_plugin import Configurable, ScaleReward, train_configurable
from support import make_plan, make_tiny_settings, train_tiny
from zoo.config.parsing import split_assignments
from zoo.experiments.config import ExperimentConfig
from zoo.experiments.reporting.groups import read_groups
from zoo.storage.agent_config import AgentConfig, Score
from zoo.storage.card import render_card
from zoo.storage.commands import format_assignment
from zoo.storage.environment.literals import parse_argument, parse_source
from zoo.storage.environment.recording import make_env_record
from zoo.storage.environment.restoring import load_env_config, make_env_config
from zoo.storage.run_directory import RunDirectory
from zoo.training.launch import resolve_plan
from zoo.training.run_config import RunConfig

pytestmark = pytest.mark.usefixtures("fresh_registry")

DERANDOMIZED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
DTYPES = st.sampled_from(["bool", "uint8", "int64", "float16", "float32", "float64", "complex64"]).map(np.dtype)
HASHABLES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.complex_numbers(allow_nan=False)
    | st.text("ab _é", max_size=4)
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)
LITERALS = st.recursive(
    HASHABLES | st.floats() | DTYPES.flatmap(numpy_st.from_dtype) | numpy_st.arrays(DTYPES, (2, 1)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.sets(HASHABLES, max_size=3)
        | st.dictionaries(HASHABLES | st.just("$literal"), inner, max_size=3)
    ),
    max_leaves=6,
)


def describe_types(value):
    """Return a key that compares equal only if the values and their types are equal at every depth."""
    if isinstance(value, dict):
        return dict, tuple(map(describe_types, value.items()))
    if isinstance(value, set | frozenset):
        return type(value), frozenset(map(describe_types, value))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(describe_types, value))
    return type(value), repr(value), getattr(value, "dtype", None)


def count_runs_per_group(*runs):
    return sorted(len(group.runs) for group in read_groups([run.path for run in runs]))


def read_metadata(card):
    return yaml.safe_load(card.split("\n---\n")[0])


@pytest.fixture(scope="module")
def template_run(tmp_path_factory):
    return RunDirectory(train_configurable(out=tmp_path_factory.mktemp("template") / "run").path)


@DERANDOMIZED
@given(LITERALS)
def test_literal_kwarg_round_trips_through_saved_run(template_run, value):
    environment = make_env_record(make_env_config("Configurable-v0", env_kwargs={"value": value}))
    changes = {"environment": environment}
    template_run.write_record(template_run.read_record().model_copy(update=changes))
    AgentConfig.from_directory(template_run.agent).model_copy(update=changes).write(template_run.agent / "config.json")
    for saved in (template_run.read_record().environment, AgentConfig.from_directory(template_run.agent).environment):
        if environment.withheld_kwargs:
            with pytest.raises(zoo.ZooError, match="pass env_kwargs with value"):
                load_env_config(saved)
        else:
            assert describe_types(load_env_config(saved).kwargs["value"]) == describe_types(value)


@DERANDOMIZED
@given(LITERALS)
def test_literal_kwarg_round_trips_through_command(value):
    text = split_assignments([format_assignment("key", value)], "--env-kwarg")["key"]
    assert describe_types(parse_argument(text)) == describe_types(value)


def test_typed_kwargs_reach_eval_resume_and_card_command(cli):
    kwargs = {"goal": (2, 1), "walls": {(0, 1)}, "costs": {3: np.inf}, "gain": np.float32(0.1), "grid": np.eye(2)}
    run = train_configurable(env_kwargs=kwargs, imports=["sharing_plugin"])
    agent = shutil.copytree(run.path / "agent", "copy")
    train = next(line for line in Path("copy/README.md").read_text().splitlines() if line.startswith("zoo train"))
    for line in (f"eval {agent} --episodes 1", f"resume {run.path} --steps 6", train.removeprefix("zoo ")):
        Configurable.latest_kwargs = None
        cli(f"{line} --import sharing_plugin")
        assert describe_types(Configurable.latest_kwargs) == describe_types(kwargs)


@pytest.mark.parametrize("text", ["open('x')", "np.load('x')", "np.array([1], dtype='U9999')", "{[]: 1}", "f(", "a.b"])
def test_parse_source_rejects_non_literals(text):
    with pytest.raises(ValueError, match=r"literal|malformed"):
        parse_source(text)


@pytest.mark.parametrize("value", [enum.IntEnum("Level", "EASY").EASY, threading.Lock()])
def test_object_kwarg_is_withheld_and_has_no_command(value):
    run = train_configurable(env_kwargs={"level": value})
    assert not run.command("eval").startswith("zoo ")
    with pytest.raises(zoo.ZooError, match="In Python, pass env_kwargs with level"):
        zoo.evaluate(run.path)


def test_printed_command_keeps_partial_arguments(cli, caplog):
    run = train_configurable(wrappers=[partial(ScaleReward, factor=-3, label="maps/a.csv")])
    line = run.command("eval").removeprefix("zoo ")
    assert json.loads(cli(f"{line} --episodes 1 --json").stdout)["mean_return"] == -3
    assert "factor=-3" in cli(f"eval {run.path} --wrapper sharing_plugin:ScaleReward", status=1).stderr
    score = zoo.evaluate(run.path, episodes=1, wrappers=[partial(ScaleReward, factor=2, label="maps/a.csv")])
    assert score.mean_return == 2
    assert "differs from that of training in its wrappers" in caplog.text
    assert "maps" not in (run.path / "agent/README.md").read_text() + (run.path / "agent/config.json").read_text()


def test_unimportable_code_has_no_printed_command(caplog):
    class Local(ScaleReward):
        pass

    script_class = type("InScript", (ScaleReward,), {"__module__": "__main__"})
    cases = [{"wrappers": [each]} for each in (Local, script_class, lambda env: ScaleReward(env, 2))]
    for options in [{"env": Configurable}, *cases]:
        run = train_configurable(**options)
        assert run.command("eval").startswith("in Python, zoo.evaluate(")
        assert "\nzoo " not in (run.path / "agent/README.md").read_text()
    zoo.evaluate(run.path, episodes=1, wrappers=[lambda env: ScaleReward(env, 2)])
    assert "differs" not in caplog.text
    zoo.evaluate(run.path, episodes=1, wrappers=[lambda env: ScaleReward(env, 3)])
    assert "differs from that of training in wrappers[0]" in caplog.text


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("sharing_plugin:ScaleReward(2)", "key=literal"),
        ("sharing_plugin:ScaleReward(factor=print(1))", "key=literal"),
        ("sharing_plugin:ScaleReward(k=1)", "'k'"),
        ("sharing_plugin:ScaleReward(factor=...)", "real value"),
    ],
)
def test_malformed_wrapper_call_is_refused(wrapper, message):
    with pytest.raises(zoo.ZooError, match=message):
        make_env_config("Configurable-v0", wrappers=[wrapper])


def test_resume_refuses_changed_environment(cli):
    wrapper = "--wrapper 'sharing_plugin:ScaleReward(factor=2)'"
    kwargs = {"reward": 2, "mode": "easy", "api_key": "first"}
    run = train_configurable(env_kwargs=kwargs, wrappers=[partial(ScaleReward, factor=2)], max_episode_steps=9)
    original_record = (run.path / "run.json").read_bytes()
    resume = f"resume {run.path} --steps 6 --env-kwarg api_key=second"
    for change in (
        f"{wrapper} --env-kwarg reward=3",
        f"{wrapper} --env-kwarg mode=hard",
        f"{wrapper} --env-kwarg added=1",
        f"{wrapper} --max-episode-steps 20",
        f"{wrapper} --env CartPole-v1",
        f"{wrapper} --wrapper toy_envs:Doubled",
        wrapper.replace("2", "3"),
        wrapper.replace("2", "2, label=1"),
    ):
        assert "--from" in cli(f"{resume} {change}", status=1).stderr
    assert "real value" in cli(f"{resume} {wrapper} --env-kwarg api_key=...", status=1).stderr
    assert (run.path / "run.json").read_bytes() == original_record
    assert "changed" not in cli(f"{resume} {wrapper} --env-kwarg reward=2.0 --max-episode-steps 9").stderr
    assert Configurable.latest_kwargs == {"mode": "easy", "api_key": "second"}


def test_resume_compares_factories():
    def make_factory(reward):
        return lambda: Configurable(reward)

    run = train_configurable(make_factory(2))
    for changed in (make_factory(3), lambda: Configurable(4), partial(Configurable, reward=5), "Configurable-v0"):
        with pytest.raises(zoo.ZooError, match="--from"):
            zoo.resume(run.path, steps=6, env=changed, progress=False)
    assert zoo.resume(run.path, steps=6, env=make_factory(2), progress=False).step == 6


def test_resume_with_other_withheld_value_warns_and_never_pools(caplog):
    first, second = (train_configurable(env_kwargs={"data": "easy.csv"}, seed=seed) for seed in (1, 2))
    for run, data in ((first, "easy.csv"), (second, "hard.csv"), (second, "easy.csv")):
        zoo.resume(run.path, steps=6, env_kwargs={"data": data}, progress=False)
    assert caplog.text.count("although data changed") == 2
    assert count_runs_per_group(first, second) == [1, 1]


def test_format_1_resume_accepts_tuple_that_was_stored_as_list():
    run = train_configurable(env_kwargs={"goal": (2, 1)})
    rewrite_as_format_1(run.path, kwargs={"goal": [2, 1]})
    zoo.resume(run.path, steps=6, env_kwargs={"goal": (2, 1)}, progress=False)
    zoo.evaluate(run.path, episodes=1)
    assert Configurable.latest_kwargs == {"goal": (2, 1)}


def test_experiment_resume_refuses_changed_environment(cli):
    for name in ("seeds", "tuning"):
        shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1" / name, name)
        assert "--from" in cli(f"resume {name} --import format_1_tasks --max-episode-steps 3", status=1).stderr


def test_start_agent_environment_is_inherited():
    run = train_configurable(env_kwargs={"reward": 2, "mode": "hard", "goal": (1, 2)}, max_episode_steps=9)
    plan = partial(make_plan, "dqn", start_from=run.path)
    env_config = plan("Configurable-v0", env_kwargs={"reward": 5}).env_config
    assert (env_config.kwargs, env_config.max_episode_steps) == ({"reward": 5, "mode": "hard", "goal": (1, 2)}, 9)
    assert plan("Configurable-v0", max_episode_steps=3).env_config.max_episode_steps == 3
    other = plan("CartPole-v1").env_config
    assert (other.kwargs, other.max_episode_steps) == ({}, None)


def test_start_agent_withheld_kwargs_and_wrappers_are_requested(cli):
    run = train_configurable(env_kwargs={"data": "a.csv"}, wrappers=[partial(ScaleReward, factor=2)])
    train = f"train dqn Configurable-v0 --from {run.path} --steps 4 --set eval_every=0"
    for options in (
        "--env-kwarg data=a.csv",
        "--wrapper none",
        "--env-kwarg data=b --wrapper sharing_plugin:ScaleReward",
    ):
        assert "(factor=2)' --env-kwarg data=" in cli(f"{train} {options}", status=1).stderr
    assert "Return: 1.00" in cli(f"{train} --env-kwarg data=b.csv --wrapper none").stdout


@pytest.mark.slow
def test_train_seeds_inherits_environment_and_pools():
    def make_env(**kwargs):
        return Configurable(2, **kwargs)

    run = train_configurable(make_env, env_kwargs={"goal": (2, 1), "mode": "hard"})
    (run.path / "agent/critic.safetensors").touch(exist_ok=True)
    options = make_tiny_settings("dqn", steps=4, progress=False, out="seeds", jobs=1)
    experiment = zoo.train_seeds("dqn", make_env, [1, 2], start_from=run.path, **options)
    assert Path("seeds/start/critic.safetensors").exists()
    for each in experiment.runs:
        assert zoo.load(each.path).config.environment.kwargs == {"goal": (2, 1), "mode": "hard"}
    assert zoo.resume(experiment.runs[0].path, env=make_env, progress=False).step == 4
    assert count_runs_per_group(*experiment.runs) == [2]


@pytest.mark.parametrize(
    "make_options",
    [
        lambda task: {"env_kwargs": {"data": f"{task}.csv"}},
        lambda task: {"env_kwargs": {"api_key": f"key{task}"}},
        pytest.param(lambda task: {"env_kwargs": {"level": range(task)}}, marks=pytest.mark.slow),
        pytest.param(lambda task: {"env": lambda: Configurable(task)}, marks=pytest.mark.slow),
        lambda task: {"env": (lambda: Configurable(1)) if task == 1 else (lambda: Configurable(2))},
        lambda task: {"env": partial(Configurable, reward=task)},
        pytest.param(lambda task: {"wrappers": [lambda env: ScaleReward(env, task)]}, marks=pytest.mark.slow),
    ],
    ids=["path", "secret", "object", "closure", "lambda", "partial", "wrapper"],
)
def test_report_pools_only_runs_of_one_environment(make_options):
    runs = [train_configurable(seed=seed, **make_options(task)) for seed, task in enumerate([1, 1, 2])]
    assert count_runs_per_group(*runs) == [1, 2]
    assert count_runs_per_group(*runs[:2]) == [2]
    assert "fingerprint" not in (runs[0].path / "agent/config.json").read_text()


def test_report_separates_format_1_runs_with_withheld_kwargs():
    runs = [train_configurable(seed=seed, env_kwargs={"data": f"{seed}.csv"}) for seed in (1, 2)]
    rewrite_as_format_1(Path("runs"))
    assert count_runs_per_group(*runs) == [1, 1]


def test_modified_environment_is_excluded_from_model_index(cli):
    run = train_tiny("dqn", "MountainCar-v0", steps=4, max_episode_steps=5, eval_every=4, final_episodes=1)
    card = (run.path / "agent/README.md").read_text()
    assert "model-index" not in read_metadata(card)
    assert "not a score on the standard MountainCar-v0" in card
    assert zoo.load("dqn", "MountainCar-v0").path.name == "dqn-MountainCar-v0"
    train_configurable(env_kwargs={"reward": 2})
    assert "trained on Configurable-v0 (modified)" in cli("info dqn Configurable-v0").stderr


@pytest.mark.parametrize(
    ("changes", "expected", "is_indexed"),
    [
        ({"mean_return": 2e-5, "std_return": 1e-6}, "**2.00e-05 ± 1.00e-06 over 100 episodes**", True),
        ({"mean_return": 0.96, "std_return": 0.012}, "value: 0.960 +/- 0.012", True),
        ({"cut_episodes": 3}, "over 100 episodes, 3 truncated**", False),
        ({"source": "training", "first_seed": None}, "only if the environment follows its seed", False),
        ({"is_repeatable": False}, "ignores its seed", True),
    ],
)
def test_card_qualifies_score(changes, expected, is_indexed):
    config = zoo.load("td3", "Pendulum-v1").config
    card = render_card(config.model_copy(update={"score": Score(**config.score.model_dump() | changes)}), False)
    assert expected in card
    assert ("model-index" in read_metadata(card)) == is_indexed
    assert ("the same weights" in card) == changes.keys().isdisjoint({"source", "is_repeatable"})


def test_running_statistics_wrapper_is_refused_only_for_new_runs(cli):
    wrapper = "gymnasium.wrappers:NormalizeObservation"
    assert "normalize_observations" in cli(f"train dqn Configurable-v0 --wrapper {wrapper}", status=1).stderr
    new = ExperimentConfig.create("dqn", "Configurable-v0", None, {"wrappers": [wrapper]})
    with pytest.raises(zoo.ZooError, match="normalize_observations"):
        new.env_config.make()
    record, source = new.to_record(), Path("tuning.json")
    for stored in (
        ExperimentConfig.restore(record, source, None, wrappers=[wrapper]),
        new.apply_stored_preset(record, source),
    ):
        with ExitStack() as resources:
            plan = resolve_plan(RunConfig(stored.algorithm, stored.env_config), resources)
        assert type(plan.env_config.make()).__name__ == "NormalizeObservation"
