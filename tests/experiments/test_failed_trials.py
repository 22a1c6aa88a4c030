import csv
from pathlib import Path

import optuna
from optuna.samplers._tpe.sampler import _split_trials

from zoo.experiments.config import ExperimentConfig
from zoo.experiments.progress import ProgressReporter
from zoo.experiments.tuning.objective import Objective
from zoo.experiments.tuning.space import SearchSpace
from zoo.experiments.tuning.study import Searcher, open_study


def test_diverged_trial_ranks_last_despite_reported_values():
    config = ExperimentConfig.create("ppo", "CartPole-v1", None, {})
    space = SearchSpace.create(config, config.algorithm.settings.model_fields.keys() - {"gamma"}, {})
    with open_study(Path(), Objective(None)) as study:
        searcher = Searcher(study, space, Path(), [0, 1], ProgressReporter())
        diverged, weak = (study.ask(space.distributions) for _ in range(2))
        for step in (1, 2):
            diverged.report(500, step)
            assert not diverged.should_prune()
        searcher._record_failure(diverged, "Training diverged at step 9.")
        weak.report(10, 1)
        assert not weak.should_prune()
        study.tell(weak, state=optuna.trial.TrialState.PRUNED)
        good_trials, bad_trials = _split_trials(study, study.trials, 1)
    assert [trial.number for trial in (*good_trials, *bad_trials)] == [weak.number, diverged.number]
    (row,) = csv.DictReader(Path("trials.csv").read_text().splitlines())
    assert (row["state"], row["value"]) == ("failed", "")
