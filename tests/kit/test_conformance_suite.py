"""Every built-in passes the suite, and each of its checks fails for the fault that it targets."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml

from zoo.compiler import pipeline
from zoo.config.parsing import SettingsSource
from zoo.kit import checks
from zoo.kit.conformance import check_algorithm
from zoo.kit.tasks import ENV_IDS, HIGH, LOW
from zoo.registry.plugins import get_registry
from zoo.storage.environment.restoring import import_user_modules
from zoo.utils.version import DISTRIBUTION

pytestmark = pytest.mark.usefixtures("rediscover")

BUILT_INS = [
    name
    for name in get_registry().get_algorithm_names()
    if get_registry().get_provider(name)[0].distribution == DISTRIBUTION
]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_INS)
def test_built_in_conforms(name):
    algorithm, results = get_registry().get_algorithm(name), list(check_algorithm(name))
    skipped_checks = () if algorithm.reproducible else ("reproduces",)
    assert [each for each in results if each.status != ("skipped" if each.check in skipped_checks else "passed")] == []
    assert {each.check for each in results} == set(checks.CHECKS)
    assert {each.actions for each in results if each.check == "learns"} == set(algorithm.actions)


def run_check(name, check, **settings):
    import_user_modules(["kit_faulty"])
    [result] = check_algorithm(name, [check], [SettingsSource("the test", settings)])
    return result.status, result.detail


@pytest.fixture
def interpret_traces(monkeypatch):
    """Run traces without compiling them. Tracing freezes the same values, in a fraction of the time."""

    def run_graph(traced, inputs, name):
        return lambda inputs: dict(zip(traced.outputs, traced.graph(*traced.state, *inputs.values()), strict=True))

    monkeypatch.setattr(pipeline, "compile_trace", run_graph)
    monkeypatch.setattr(checks, "has_compiler", lambda: True)


@pytest.mark.parametrize(
    ("name", "check", "steps", "reason"),
    [
        ("NeverBootstraps", "learns", 1500, "a pass takes 0.8"),
        ("UnregisteredTensor", "loads", 120, "acts differently"),
        ("Unseeded", "reproduces", 120, "one seed gave two results"),
        ("NeverUpdates", "reproduces", 120, "nothing to compare"),
        ("CountsInPython", "resumes", 120, "changed the result"),
        ("CountsInPython", "compiles", 120, "learner.count"),
        ("ChangesWhenTraced", "compiles", 120, "something that a trace freezes"),
        pytest.param("Branches", "exports", 120, "can't be exported", marks=pytest.mark.slow),
    ],
)
def test_check_detects_fault(name, check, steps, reason, interpret_traces):
    status, detail = run_check(name, check, steps=steps)
    assert status == "failed"
    assert reason in detail


@pytest.mark.parametrize(("check", "steps"), [("learns", 1500), ("loads", 120), ("resumes", 120), ("compiles", 120)])
def test_check_passes_without_fault(check, steps, interpret_traces):
    status, detail = run_check("Correct", check, steps=steps)
    assert status == "passed", detail


@pytest.mark.slow
def test_non_reproducible_algorithm_must_resume_and_learn(interpret_traces):
    assert run_check("NotReproducible", "resumes")[0] == "passed"
    status, detail = run_check("NotReproducible", "compiles", steps=120)
    assert (status, detail.endswith("a pass takes 0.8")) == ("failed", True)


def test_inapplicable_check_is_skipped_with_reason(monkeypatch):
    assert run_check("NotReproducible", "reproduces") == ("skipped", "it declares that a seed does not fix its weights")
    assert run_check("Correct", "compiles", engine="eager") == ("skipped", "its settings choose the eager engine")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run_check("Correct", "compiles") == ("skipped", "no C++ compiler is installed")


@pytest.mark.parametrize("kind", ENV_IDS)
def test_task_returns_1_for_optimal_and_0_for_constant_policy(kind):
    env = gym.make(ENV_IDS[kind])

    def play_episode(seed, copies_target):
        obs = env.reset(seed=seed)[0] * copies_target
        actions = {"continuous": LOW + (obs[2:4] + 1) / 2 * (HIGH - LOW), "discrete": obs[4:].argmax()}
        action = actions if kind == "hybrid" else actions[kind]
        assert env.step(action)[1:3] == (0, False)
        return env.step(action)[1]

    assert [play_episode(seed, copies_target=True) for seed in range(5)] == pytest.approx([1] * 5)
    assert np.mean([play_episode(seed, copies_target=False) for seed in range(1000)]) == pytest.approx(0, abs=0.07)


def test_presets_override_suite_settings_and_callbacks_are_suppressed(install, cli):
    install(
        "extras",
        """
        @hookimpl
        def register_presets(register):
            register("td3", "ZooCheck/*", {"hidden": [5], "tau": 0.5, "warmup_steps": 20})

        @hookimpl
        def register_callbacks(register):
            register(lambda: open("tracked", "w").close())
        """,
    )
    output = cli("plugin check td3 --only reproduces --set tau=0.25 --out kept").stdout
    assert output.split()[:4] == ["passed", "td3", "reproduces", "continuous"]
    settings = yaml.safe_load(Path("kept/td3/continuous/reference/config.yaml").read_text())
    assert (settings["hidden"], settings["tau"], settings["batch_size"]) == ([5], 0.25, 64)
    assert not Path("tracked").exists()
    assert len(get_registry().create_callbacks()) == 1
    assert "not an empty directory" in cli("plugin check td3 --out kept", status=1).stderr


def test_plugin_exception_fails_checks_with_one_traceback(cli):
    result = cli("plugin check Crashes --import kit_faulty --only learns --only loads --json", status=1)
    assert [each["detail"].split(":")[0] for each in json.loads(result.stdout)] == ["AttributeError"] * 2
    assert result.stderr.count("return batch.rewards") == 1
    assert result.stderr.endswith("2 of 2 checks failed.\n")
    assert list(Path().iterdir()) == []


def test_plugin_name_selects_all_its_algorithms(cli):
    result = cli("plugin check kit_faulty --import kit_faulty --only compiles --set engine=eager --json")
    assert {each["algorithm"] for each in json.loads(result.stdout)} > {"Correct", "NeverUpdates", "NotReproducible"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("td4", "Did you mean 'td3'?"),
        ("td3 --only lerns", "Did you mean 'learns'?"),
        ("td3 --set gama=1", "Did you mean 'gamma'?"),
        ("broken", "The plugin broken failed to load: ZeroDivisionError"),
        ("zoo-empty", "has no algorithm to check"),
    ],
)
def test_check_command_user_errors(line, message, install, cli):
    install("broken", "1 / 0")
    install("empty", "")
    assert message in cli(f"plugin check {line}", status=1).stderr
