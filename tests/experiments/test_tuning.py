import csv
import time
from pathlib import Path
from typing import ClassVar

import optuna
import pytest

from support import have_same_weights, make_tiny_settings, train_tiny
from zoo import Run, Score, ZooError
from zoo.config.parsing import SettingsSource, format_yaml, read_mapping
from zoo.experiments import Experiment, Tuning, tune
from zoo.experiments.config import ExperimentConfig
from zoo.experiments.executors.base import JobExecutor
from zoo.experiments.executors.jobs import Ended, Progressed, Started
from zoo.experiments.progress import ProgressReporter
from zoo.experiments.tuning.objective import Objective
from zoo.experiments.tuning.space import SearchSpace
from zoo.experiments.tuning.study import Searcher, open_study
from zoo.plugin import Algorithm, OffPolicySettings, Range, setting
from zoo.registry.plugins import get_registry

SMALL_OPTIONS = (
    "--steps 200 --set hidden=8 --set rollout_steps=32 --set n_envs=1 --set final_episodes=2 --set eval_episodes=2"
)


def make_space(algorithm="ppo", search=None, only=None, **settings):
    config = ExperimentConfig.create(algorithm, "Reach-v0", None, {"imports": "toy_envs", **settings})
    pinned = config.algorithm.settings.model_fields.keys() - set(only) if only else settings
    return SearchSpace.create(config, pinned, search or {})


def read_trial_rows(directory="."):
    return list(csv.DictReader((Path(directory) / "trials.csv").read_text().splitlines()))


class FakeExecutor(JobExecutor):
    """Simulates runs whose outcome is `outcome(settings)`: a return, a `Run`'s fields, or an `Ended`."""

    def __init__(self, outcome):
        super().__init__(cores=2, max_jobs=None)
        self.outcome, self.event_iterators, self.jobs, self.stopped = outcome, {}, [], []

    def _start(self, job):
        self.jobs.append(job)
        self.event_iterators[job] = self._generate_events(job)

    def _request_stop(self, job):
        self.stopped.append(job)
        self.event_iterators[job] = iter([Ended()])

    def _receive(self):
        for job in list(self.running):
            yield job, next(self.event_iterators[job])

    def _generate_events(self, job):
        settings = job.config.merge_settings()
        run = Run(job.directory, job.config.algorithm.name, "Reach-v0", settings)
        yield Started(run, 1)
        if isinstance(outcome := self.outcome(settings), Ended):
            yield outcome
        fields = dict(outcome) if isinstance(outcome, dict) else {"value": outcome}
        run.score = Score(mean_return=fields.pop("value"), std_return=0, episodes=1, mean_length=1)
        compiled = fields.pop("compiled", False)
        vars(run).update(fields)
        if not run.reached_goal:
            run.step = settings.steps // 2
            yield Progressed(run)
        yield Ended(run, waited_for_compiler=compiled)


def run_search(outcome, trials=None, seconds=None, **settings):
    space, executor = make_space(search={"gamma": "0..1"}, only=["gamma"], **settings), FakeExecutor(outcome)
    with open_study(Path(), Objective(settings.get("goal"))) as study:
        searcher = Searcher(study, space, Path(), [0, 1, 2], ProgressReporter())
        searcher.run(executor, trials, seconds)
        return searcher.get_best_trial(), executor


def test_declared_ranges_are_widened_to_include_default():
    class PluginSettings(OffPolicySettings):
        defaults: ClassVar = {"gamma": 0.5}
        depth: int = setting(20, "A count.", Range(1, 8))
        mood: str = setting("calm", "A word.", ("calm", "wild"))

    env_config = make_space().config.env_config
    algorithm = Algorithm(name="own", summary="", settings=PluginSettings, learner="own:Own", actions=("discrete",))
    space = SearchSpace.create(ExperimentConfig(algorithm, env_config), {"batch_size"}, {})
    ranges = space.to_record()
    assert (ranges["depth"], ranges["mood"], ranges["gamma"][-1]) == ("1..20", ["calm", "wild"], 0.5)
    assert "batch_size" not in ranges
    assert PluginSettings(**space.get_settings_at(space.get_untuned_params())) == PluginSettings()


@pytest.mark.parametrize("algorithm", get_registry().get_algorithm_names())
def test_space_starts_untuned_round_trips_and_is_valid(algorithm):
    space = make_space(algorithm)
    assert (
        space.config.get_settings(SettingsSource("", space.get_settings_at(space.get_untuned_params())))
        == space.config.get_settings()
    )
    assert SearchSpace.create(space.config, (), space.to_record()).distributions == space.distributions
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(10):
        space.config.get_settings(SettingsSource("", space.get_settings_at(study.ask(space.distributions).params)))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gamma", "0.9..0.999", "0.9..0.999"),
        ("learning_rate", "log:1e-5..1e-3", "log:1e-05..0.001"),
        ("learning_rate", "1e-3..0,3e-4", ["0.001..0.0", 0.0003]),
        ("rollout_steps", "log:64..4k", "log:64..4000"),
        ("hidden", "[64,64],[256]", [[64, 64], [256]]),
        ("normalize_rewards", "true,false", [True, False]),
    ],
)
def test_user_range_overrides_declared_range(name, text, expected):
    assert make_space(search={name: text}).to_record()[name] == expected


def test_searched_schedule_keeps_its_shape():
    space = make_space(only=["learning_rate"], learning_rate="1e-3..1e-4@0.5")
    assert space.get_settings_at({"learning_rate": 0.0020004}) == {"learning_rate": "0.002..0.0002@0.5"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--search gama=0..1", "'gamma'"),
        ("--search gamma=0.9..2", "less than or equal to 1"),
        ("--search gamma=0.9..0.5", "LOW below HIGH"),
        ("--search gamma=log:0..1", "above 0"),
        ("--search gamma=a..b", "LOW..HIGH"),
        ("--search gamma=0.9", "use --set"),
        ("--search hidden=16..64", "choices"),
        ("--search activation=relu,gelu", "gelu"),
        ("--search seed=1,2", "can't be searched"),
        ("--search gamma=0..1 --set gamma=0.5", "both set and searched"),
        ("--set seed=1", "--seeds"),
        ("--set trials=1", "Unknown setting"),
        ("--seeds 1,2 --fresh-seeds 2,3", "2 is not fresh"),
        ("--minutes 0", "above 0"),
        ("--minutes nan", "above 0"),
    ],
)
def test_invalid_options_are_rejected_before_writing(cli, options, message):
    assert message in cli(f"tune ppo CartPole-v1 {options}", status=1).stderr
    assert not list(Path().iterdir())


def test_search_finds_optimum_and_prunes_poor_trials():
    best, executor = run_search(lambda settings: -abs(settings.gamma - 0.3) + settings.seed, trials=25)
    assert best.params["gamma"] == pytest.approx(0.3, abs=0.05)
    assert best.value == pytest.approx(1 - abs(best.params["gamma"] - 0.3), abs=1e-3)
    assert executor.jobs[0].settings["gamma"] == 0.995
    assert len(read_trial_rows()) == 25
    pruned = [f"trial {row['trial']}," for row in read_trial_rows() if row["state"] == "pruned"]
    assert len(pruned) > 5
    assert executor.stopped
    assert not [job for job in executor.jobs if job.label.startswith(tuple(pruned)) and job.settings["seed"] == 2]


def test_goal_selects_fastest_trial_excluding_compilation():
    compiled = set()

    def outcome(settings):
        is_first = settings.gamma not in compiled
        compiled.add(settings.gamma)
        seconds = settings.gamma + 100 * is_first
        return {"value": settings.gamma, "reached_goal": settings.gamma > 0.5, "seconds": seconds, "compiled": is_first}

    best, _ = run_search(outcome, trials=20, goal=0.5)
    assert 0.5 < best.value < 0.65
    assert best.value == pytest.approx(best.params["gamma"], abs=1e-3)


def test_failed_trials_are_recorded_and_repeated_failures_abort():
    failure = Ended(failure="=diverged", is_user_error=True)
    best, _ = run_search(lambda settings: failure if settings.gamma > 0.9 else settings.gamma, trials=6)
    assert best.params["gamma"] <= 0.9
    assert (read_trial_rows()[0]["state"], read_trial_rows()[0]["failure"]) == ("failed", "'=diverged")
    Path("study.db").unlink()
    with pytest.raises(ZooError, match="Gave up after 5"):
        run_search(lambda settings: failure, trials=30)


def test_time_budget_allows_one_complete_trial_and_persists():
    best, executor = run_search(lambda settings: settings.gamma, seconds=1e-9)
    assert [job.settings["seed"] for job in executor.jobs if job.settings["gamma"] == 0.995] == [0, 1, 2]
    resumed_best, executor = run_search(lambda settings: settings.gamma, seconds=1e-9)
    assert (resumed_best.number, executor.jobs) == (best.number, [])


@pytest.mark.parametrize(
    ("returns", "suffix"),
    [
        ([3, 4, 5], "beats the untuned settings: return 4 against return 1, and better on 3 of 3."),
        ([9, 0, 0], "better on 1 of 3.\nThat gap could be chance. More fresh_seeds= would tell."),
        ([2, 0, 0], "does not beat the untuned settings: return 0.667 against return 1, and better on 1 of 3."),
    ],
)
def test_verdict_states_confidence(returns, suffix):
    def make_experiment(name, values):
        runs = [
            Run(Path(), "", "", OffPolicySettings(seed=seed), recent_return=value) for seed, value in enumerate(values)
        ]
        return Experiment(Path(name), runs)

    tuning = Tuning(
        Path(), {}, 1, 2, make_experiment("a", returns), make_experiment("b", [1, 1, 1]), Objective(None), ""
    )
    assert tuning.verdict.endswith(suffix)


@pytest.mark.slow
def test_best_trial_is_validated_and_its_config_reproduces_it(cli):
    Path("start.yaml").write_text(format_yaml(make_tiny_settings("ppo", steps=600, eval_every=600, final_episodes=5)))
    command = (
        "tune ppo CartPole-v1 --config start.yaml --search learning_rate=0,0.01 --seeds 0 --fresh-seeds 7 --jobs 1"
    )
    command += " --set gamma=0.9 --set epochs=2 --set batch_size=16"
    result = cli(f"{command} --trials 3 --out 'a ?%41'")
    directory = Path("a ?%41")
    rows = read_trial_rows(directory)
    winner = max((row for row in rows if row["value"]), key=lambda row: float(row["value"]))
    assert f"Trial {winner['trial']} was the best of 3" in result.stdout
    assert read_mapping(directory / "best.yaml")["learning_rate"] == winner["learning_rate"]
    cli("train ppo CartPole-v1 --config 'a ?%41/best.yaml' --seed 7 --out again")
    assert have_same_weights("again", directory / f"trial-{winner['trial']}" / "seed-7")
    assert have_same_weights(
        train_tiny("ppo", "CartPole-v1", steps=600, gamma=0.9, seed=7), directory / "untuned/seed-7"
    )
    assert not (directory / ".trials").exists()

    assert cli("resume 'a ?%41' --jobs 1").stdout == result.stdout
    assert "differs in its settings" in cli(f"{command} --steps 999 --out 'a ?%41'", status=1).stderr


@pytest.mark.slow
def test_worker_user_error_removes_directory():
    with pytest.raises(ZooError, match="continuous actions"):
        tune("td3", "CartPole-v1", out="out", jobs=1)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_killed_search_keeps_trials_and_can_be_extended(cli, spawn):
    command = f"tune ppo CartPole-v1 {SMALL_OPTIONS} --seeds 0,1 --fresh-seeds 9 --jobs 1 --out out"
    process = spawn(f"{command} --trials 8")
    while not (Path("out/trials.csv").exists() and len(read_trial_rows("out")) >= 2):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    process.kill()
    process.communicate()
    before = read_trial_rows("out")
    assert "the best of 8" in cli("resume out --jobs 1").stdout
    assert read_trial_rows("out")[: len(before)] == before
    assert "the best of 10" in cli(f"{command} --trials 10").stdout


@pytest.mark.slow
def test_trials_run_on_ray(sandbox):
    sandbox.zoo(
        f"tune ppo CartPole-v1 {SMALL_OPTIONS} --trials 4 --seeds 0,1 --fresh-seeds 9 --jobs 1 --ray local --out out"
    )
    assert len(read_trial_rows("out")) == 4
    assert Path("out/untuned/seed-9/agent/model.safetensors").exists()


def test_schedule_that_starts_at_zero_is_searched_by_its_end():
    space = SearchSpace.create(ExperimentConfig.create("ppo", "Taxi-v4", None, {}), (), {"kl_penalty": "0..1"})
    params = space.get_untuned_params()
    assert space.get_settings_at(params)["kl_penalty"] == "0.0..0.3@0.5..1.0"
    assert space.get_settings_at(params | {"kl_penalty": 0.7})["kl_penalty"] == "0.0..0.7@0.5..1.0"
