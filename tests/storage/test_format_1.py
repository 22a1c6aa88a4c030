"""Files written by the first release, with what that release computed from them. Never regenerate them."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import zoo
from fake_ray import use_fake_ray
from format_1_tasks import compute_outputs, summarize_weights
from zoo.experiments.config import ExperimentConfig
from zoo.experiments.tuning.search import TuningRecord
from zoo.plugin import OffPolicySettings
from zoo.registry.plugins import get_registry
from zoo.storage.metrics import read_metrics
from zoo.storage.migrations import add_format_1_settings, add_inherited_settings, upgrade_document

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
RUNS = [name for name in EXPECTED if "stored" in EXPECTED[name]]
DEFAULTS = json.loads((FIXTURES / "defaults.json").read_text())
# Format 1 behaves as if each of these were 0 or false.
NEWER_SETTINGS = ["layer_norm", "average_actor", "replay_recency", "saturation_penalty", "kl_penalty"]


def copy_fixture(name):
    return shutil.copytree(FIXTURES / name, Path(name))


def assert_agent_matches(path, expected, tolerance=1e-5):
    agent = zoo.load(path)
    assert summarize_weights(agent) == pytest.approx(expected["weights"], rel=tolerance, abs=tolerance / 10)
    assert compute_outputs(agent) == pytest.approx(expected["outputs"], abs=tolerance)


def load_state(run, step):
    return load_file(Path(run, "checkpoints", str(step), "state.safetensors"))


def test_fixtures_cover_every_released_algorithm():
    covered = {json.loads((FIXTURES / name / "run.json").read_text())["algorithm"]["name"] for name in RUNS}
    assert covered == {"a2c", "a3c", "ddpg", "dqn", "ppo", "reinforce", "sac", "sac-dist", "sac-v", "td3"}
    assert covered <= set(get_registry().get_algorithm_names())


@pytest.mark.parametrize("name", RUNS)
def test_agent_and_checkpoint_act_as_released(name):
    for directory in ("agent", f"checkpoints/{EXPECTED[name]['step']}"):
        assert_agent_matches(FIXTURES / name / directory, EXPECTED[name]["stored"])


@pytest.mark.parametrize("name", ["td3", "ppo"])
def test_agent_acts_on_a_batch_as_released(name):
    agent = zoo.load(FIXTURES / name)
    observations = np.linspace(-1, 1, 8 * agent.observation_space.shape[0]).reshape(8, -1)
    expected = np.loadtxt(FIXTURES / f"{name}-actions.txt")
    assert agent.distribution(observations)["mean"].ravel() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", [name for name in RUNS if "resumed" in EXPECTED[name]])
def test_resumed_run_ends_with_the_released_weights(name, caplog):
    """The final weights depend on replay, the optimisers, the counters, the statistics and every random generator."""
    earlier_rows = read_metrics(FIXTURES / name / "metrics.csv")
    run = zoo.resume(copy_fixture(name), progress=False)
    assert_agent_matches(run.path, EXPECTED[name]["resumed"], tolerance=1e-3)
    rows, period = read_metrics(run.path / "metrics.csv"), run.settings.log_every
    assert rows[: len(earlier_rows)] == earlier_rows and "new episode" not in caplog.text
    assert [row["step"] for row in rows] == list(range(period, run.settings.steps + 1, period))


@pytest.mark.parametrize(
    ("name", "ray"), [pytest.param("a3c", None, marks=pytest.mark.slow), ("sac-dist-ray", "local")]
)
def test_asynchronous_run_restores_its_learner_and_buffer(name, ray):
    """These runs are nondeterministic, so the state is compared after the shortest possible extension."""
    step = EXPECTED[name]["step"]
    with use_fake_ray() if ray else nullcontext():
        run = zoo.resume(copy_fixture(name), steps=step + 1, ray=ray, progress=False)
    stored, resumed = load_state(FIXTURES / name, step), load_state(run.path.resolve(), step + 1)
    counters = [key for key in stored if key.endswith(("optimizer.count", "learner.updates", "buffer.time"))]
    assert len(counters) >= 4 and all(0 < stored[key] <= resumed[key] <= stored[key] + 2 for key in counters)
    for key in (key for key in stored if key.endswith("optimizer.square")):
        assert stored[key].any() and (resumed[key] >= 0.99 * stored[key]).all()
    for key in (key for key in stored if key.endswith("buffer.reward")):
        assert np.array_equal(resumed[key][: len(stored[key]) - 1], stored[key][:-1])


@pytest.mark.slow
def test_seeds_directory_ends_with_the_released_weights():
    """Seed 1 had finished, seed 2 had stopped, and seed 3 had not started."""
    experiment = zoo.resume_seeds(copy_fixture("seeds"), imports=["format_1_tasks"], jobs=1, progress=False)
    for name, expected in EXPECTED["seeds"].items():
        assert_agent_matches(experiment.path / name, expected, tolerance=1e-3)


def test_seeds_directory_is_reported_as_one_group():
    assert len(zoo.report([copy_fixture("seeds")]).groups) == 1


@pytest.mark.slow
def test_tuning_directory_keeps_its_trials_and_takes_more():
    path = copy_fixture("tuning")
    trials = (path / "trials.csv").read_text()
    tuning = zoo.resume_tuning(path, jobs=1, progress=False)
    assert {"trial": tuning.trial, "settings": tuning.settings} == EXPECTED["tuning"]

    settings = json.loads((path / "tuning.json").read_text())["setup"]["settings"]
    options = {"search": {"gamma": [0.9, 0.95]}, "seeds": [0], "max_episode_steps": 20, "jobs": 1, "progress": False}
    extended = zoo.tune("td3", "Pendulum-v1", trials=3, fresh_seeds=[100, 101], out=path, **options, **settings)
    assert extended.trials == 3 and len((path / "trials.csv").read_text().splitlines()) > len(trials.splitlines())
    stored_run, new_run = extended.untuned.runs
    assert new_run.settings == stored_run.settings.model_copy(update={"seed": 101})


@pytest.mark.parametrize("algorithm", DEFAULTS)
@pytest.mark.parametrize("steps", [5000, 2_000_000])
def test_experiment_without_a_preset_keeps_the_released_defaults(algorithm, steps):
    setup = {"algorithm": {"name": algorithm}, "settings": {"steps": steps}, "preset": {}}
    upgrade_document({"format_version": 1, "setup": setup})
    actual = get_registry().get_algorithm(algorithm).settings(steps=steps, **setup["preset"]).model_dump(mode="json")
    expected = DEFAULTS[algorithm] | {"steps": steps}
    del expected["threads"]  # a3c's `auto` was always 1, which is now its default.
    assert {name: actual[name] for name in expected} == expected
    assert not any(actual.get(name) for name in NEWER_SETTINGS) and actual.get("entropy_per_dimension", -1) == -1


def test_stored_run_of_a_third_party_replay_plugin_keeps_uniform_replay():
    stored = {name: value for name, value in OffPolicySettings().model_dump().items() if name != "replay_recency"}
    assert add_format_1_settings(stored, "tqc")["replay_recency"] == 0
    assert "replay_recency" not in add_format_1_settings({"steps": 5}, "other")


@pytest.mark.parametrize("algorithm", ["sac", "dqn", "ppo"])
def test_plugin_that_subclasses_built_in_settings_keeps_the_released_behaviour(algorithm):
    schema = get_registry().get_algorithm(algorithm).settings
    stored = add_format_1_settings(DEFAULTS[algorithm], "third-party")
    actual = schema(**add_inherited_settings(stored, schema.model_fields))
    assert actual == schema(**add_format_1_settings(DEFAULTS[algorithm], algorithm))


def test_start_agent_outranks_the_released_defaults_of_an_experiment():
    setup, agent = TuningRecord.read(FIXTURES / "tuning" / "tuning.json").setup, FIXTURES / "td3" / "agent"
    setup = setup.model_copy(update={"settings": {}, "preset": add_format_1_settings({"tau": 0.123}, "td3")})
    config = ExperimentConfig.restore(setup, Path("seeds.json"), None, agent)
    actual = config.create_job("job", Path("run"), 0, agent).config.merge_settings()
    expected = zoo.load(agent).config.parse_settings()
    assert (actual.tau, actual.n_step, actual.learning_rate) == (expected.tau, expected.n_step, expected.learning_rate)
