"""Plugin discovery, isolation of broken plugins, and the five hooks."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import zoo
from support import load_weights, make_plan, train_tiny
from zoo.registry.plugins import get_registry

pytestmark = pytest.mark.usefixtures("rediscover")

ALGORITHM = """
from zoo.plugin import Algorithm, hookimpl
from zoo_td3 import Td3Settings

@hookimpl
def register_algorithms(register):
    learner, actions = "zoo_td3.learner:Td3", ("continuous",)
    register(Algorithm(name="{}", summary="Mine.", settings=Td3Settings, learner=learner, actions=actions))
"""
ENCODER = """
@hookimpl
def register_encoders(register):
    from torch import nn
    register("five", lambda space: nn.Linear(space.shape[0], 5))
"""
ENV_PATTERN = """
@hookimpl
def register_environments(register):
    from gymnasium.envs.registration import EnvSpec
    register("Kit/Count*", lambda id: EnvSpec(id, "toy_envs:Counter", kwargs={"length": int(id[9])}))
"""
TRACKER = """
import zoo

trackers = []

class Tracker(zoo.Callback):
    def __init__(self):
        self.events = []
        trackers.append(self)

    def on_start(self, run):
        self.events.append("start")

    def on_metrics(self, run, metrics):
        self.events.append(metrics["step"])

    def on_end(self, run):
        self.events.append("end")

@hookimpl
def register_callbacks(register):
    register(Tracker)
"""


def list_plugins(cli, options=""):
    return {entry["name"]: entry for entry in json.loads(cli(f"plugin list --json {options}").stdout)}


def test_agent_records_plugin_distribution(install, cli):
    install("mine", ALGORITHM.format("mine"), version="2.5")
    assert "zoo-mine" in cli("list").stdout
    record = zoo.load(train_tiny("mine", "Pendulum-v1").path).config.algorithm
    assert (record.name, record.distribution, record.version) == ("mine", "zoo-mine", "2.5")


def test_encoder_is_selected_saved_and_loaded_by_name(install):
    install("encoders", ENCODER)
    run = train_tiny("td3", "Pendulum-v1", encoder="five")
    assert load_weights(run)["actor.encoder.network.weight"].shape == (5, 3)
    assert zoo.load(run.path).policy.actor.encoder.size == 5


def test_environment_registration_by_id_and_pattern(install):
    install("patterns", ENV_PATTERN)
    install(
        "environments",
        """
        @hookimpl
        def register_environments():
            import gymnasium
            gymnasium.register("Kit/Plain-v0", "toy_envs:Counter")
        """,
    )
    # Counter's rewards are 1, 2, 3 and so on, up to its length.
    assert train_tiny("td3", "Kit/Plain-v0", steps=20).score.mean_return == 6
    run = train_tiny("td3", "Kit/Count4-v0", steps=20)
    assert zoo.evaluate(run.path, episodes=1).mean_return == 10


def test_plugin_preset_precedence(install):
    base_settings = make_plan("td3", "Pendulum-v1").settings
    install(
        "tuned",
        """
        @hookimpl
        def register_presets(register):
            register("td3", "Pendulum-*", {"gamma": 0.5, "tau": 0.5})
            register("td3", "MountainCar*", {"batch_size": 7})
            register("ppo", "Pendulum-v1", {"batch_size": 7})
        """,
    )
    assert make_plan("td3", "Pendulum-v1", tau=0.25).settings == base_settings.model_copy(
        update={"gamma": 0.5, "tau": 0.25}
    )


def test_invalid_preset_error_names_source(install):
    install("tuned", "@hookimpl\ndef register_presets(register):\n    register('td3', '*', {'gamma': 2})")
    with pytest.raises(zoo.ZooError, match=r"zoo-tuned's preset for \*: gamma is 2"):
        make_plan("td3", "Pendulum-v1")
    Path("presets.yaml").write_text("gamma: 0.9")
    with pytest.raises(zoo.ZooError, match=r"presets\.yaml: 'gamma' should be an environment id"):
        get_registry().get_presets(replace(get_registry().get_algorithm("td3"), presets=Path("presets.yaml")))


def test_callback_is_created_per_run_and_resume(install):
    install("tracker", TRACKER)
    zoo.resume(train_tiny("td3", "Pendulum-v1").path, steps=300, progress=False)
    events = [tracker.events for tracker in sys.modules["zoo_tracker"].trackers]
    assert events == [["start", 100, 200, "end"], ["start", 300, "end"]]


def test_failing_callback_factory_is_skipped(install, caplog):
    install("tracker", "@hookimpl\ndef register_callbacks(register):\n    register(lambda: {}['API_KEY'])")
    assert train_tiny("td3", "Pendulum-v1", steps=60).step == 60
    assert "Skipping a callback of zoo-tracker: KeyError: 'API_KEY'" in caplog.text


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent_library", "ModuleNotFoundError: No module named 'absent_library'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("@hookimpl\ndef register_algorithm(register): ...", "unknown hook 'register_algorithm'"),
        ("@hookimpl\ndef register_algorithms(add): ...", "'add'"),
        ("@hookimpl\ndef register_algorithms(register): raise OSError('two\\nlines')", "OSError: two lines"),
        ("@hookimpl\ndef register_algorithms(register): raise SystemExit(3)", "SystemExit: 3"),
        ("@hookimpl\ndef register_algorithms(register): register('mine')", "takes (Algorithm)"),
        ("@hookimpl\ndef register_encoders(register): register(print)", "takes (str, Callable)"),
        ("@hookimpl\ndef register_environments(register): 1 / 0", "ZeroDivisionError"),
        ("@hookimpl\ndef register_presets(register): register('td3', '*', 3)", "takes (str, str, Mapping)"),
        ("@hookimpl\ndef register_callbacks(register): register(None)", "takes (Callable)"),
        (ALGORITHM.format("my idea"), "name should be letters"),
        (ALGORITHM.format("mine").replace('("continuous",)', '"continuous"'), "actions should be a tuple"),
        (ALGORITHM.format("mine").replace("=Td3Settings", "=Td3Settings()"), "subclass of Settings"),
        (ALGORITHM.format("mine").replace("learner=learner", "learner=object"), "'module:Class'"),
    ],
)
def test_broken_plugin_is_reported_once_and_skipped(source, reason, install, caplog, cli):
    names = get_registry().get_algorithm_names()
    install("broken", source, version="0.3")
    make_plan("td3", "Pendulum-v1")
    with pytest.raises(zoo.ZooError, match="Unknown encoder"):
        get_registry().get_encoder("absent")
    assert get_registry().create_callbacks() == []
    assert get_registry().get_algorithm_names() == names

    [warning] = caplog.messages
    assert warning.startswith("Skipping the plugin broken of zoo-broken: ")
    assert reason in warning
    [row] = [line for line in cli("plugin list").stdout.splitlines() if line.startswith("broken")]
    assert row.split()[:5] == ["broken", "zoo-broken", "0.3", "failed", "to"]
    assert reason in row


def test_registrations_of_failed_hook_are_dropped(install):
    install("half", ALGORITHM.format("half") + "    raise RuntimeError")
    assert "half" not in get_registry().get_algorithm_names()


@pytest.mark.parametrize(
    ("source", "command"),
    [
        (ALGORITHM.format("twin"), "info twin"),
        (ENCODER, "train td3 Pendulum-v1 --set encoder=five"),
        (ENV_PATTERN, "train td3 Kit/Count4-v0"),
    ],
    ids=["algorithm", "encoder", "environment"],
)
def test_duplicate_name_error_names_both_distributions(source, command, install, cli):
    install("first", source, version="1.0", entry_point="same")
    install("second", source, version="2.0", entry_point="same")
    message = cli(command, status=1).stderr
    assert "zoo-first 1.0" in message
    assert "zoo-second 2.0" in message
    assert cli("plugin list").stdout.count("\nsame ") == 2
    assert make_plan("td3", "Pendulum-v1").algorithm.name == "td3"


def test_plugin_cannot_replace_built_in(install):
    install("thirdparty", ALGORITHM.format("td3"))
    with pytest.raises(zoo.ZooError, match=r"both zoo-rl \S+ and zoo-thirdparty 1\.0"):
        get_registry().get_algorithm("td3")


@pytest.mark.parametrize(("variable", "expected"), [("td3", ["td3"]), ("td3, ppo", ["ppo", "td3"]), ("", [])])
def test_zoo_plugins_variable_filters_imports(variable, expected, monkeypatch, install, cli):
    monkeypatch.setenv("ZOO_PLUGINS", variable)
    install("excluded", "")
    assert list(list_plugins(cli)) == get_registry().get_algorithm_names() == expected
    assert "zoo_excluded" not in sys.modules


def test_unknown_name_in_zoo_plugins_variable_warns(monkeypatch, rediscover, caplog):
    monkeypatch.setenv("ZOO_PLUGINS", "td3,pop")
    rediscover()
    assert get_registry().get_algorithm_names() == ["td3"]
    assert "ZOO_PLUGINS names pop, but the plugins are: " in caplog.text


def test_imported_module_with_hooks_is_registered(rediscover, cli):
    Path("my_idea.py").write_text(ALGORITHM.format("idea") + ENCODER)
    assert "Unknown algorithm" in cli("train idea Pendulum-v1", status=1).stderr
    cli("train idea Pendulum-v1 --import my_idea --steps 20 --set encoder=five --set eval_every=0 --out run")
    entry = list_plugins(cli, "--import my_idea --import my_idea.py")["my_idea"]
    assert (entry["version"], entry["adds"]) == ("local", {"algorithms": ["idea"], "encoders": ["five"]})

    rediscover()
    with pytest.raises(zoo.ZooError, match=r"It came from 'my_idea'\. Add its imports="):
        zoo.load("run")
    assert zoo.load("run", imports=["my_idea"]).policy.actor.encoder.size == 5


def test_importing_installed_plugin_or_plain_module_registers_nothing(cli):
    assert list_plugins(cli) == list_plugins(cli, "--import zoo_td3 --import toy_envs")
    assert get_registry().get_algorithm("td3").name == "td3"


def test_plugin_list_shows_versions_and_registrations(install, cli):
    install("all", ALGORITHM.format("mine") + ENCODER + ENV_PATTERN + TRACKER, version="4.2")
    install("unmarked", "def register_algorithms(register): ...")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in cli("plugin list").stdout.splitlines()}
    assert rows["all"] == "zoo-all 4.2 algorithms: mine; encoders: five; environments: Kit/Count*; callbacks: Tracker"
    assert rows["unmarked"] == "zoo-unmarked 1.0 nothing: no function is marked @hookimpl"
    assert [name for name, entry in list_plugins(cli).items() if entry["error"]] == []


def test_plugin_new_and_list_import_neither_torch_nor_gymnasium():
    script = """if True:
        import sys
        from zoo.cli import main
        main(["plugin", "new", "idea"], standalone_mode=False)
        main(["list"], standalone_mode=False)
        sys.path.append("zoo-idea")
        import zoo_idea
        sys.exit(" ".join({"torch", "gymnasium"} & sys.modules.keys()) or None)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
