import base64
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread
from scipy import stats

from support import StopAt, train_tiny
from zoo.config.parsing import format_yaml
from zoo.experiments import report
from zoo.experiments.reporting.plot import interpolate_curves
from zoo.experiments.statistics import compute_estimate, compute_mean_band, interquartile_mean, mean
from zoo.storage.agent_config import AlgorithmRecord, EnvRecord, Score
from zoo.storage.metrics import EVAL_RETURN, STEP, MetricsFile
from zoo.storage.run_directory import RunDirectory, RunRecord


def write_run(path, returns, algorithm="ppo", env="Maze-v0", status="finished", kwargs=None, **settings):
    """Write a run that was evaluated every 100 steps, and whose final score is its last evaluation plus 1."""
    directory = RunDirectory.create(Path(path), algorithm, env)
    score = None
    if status == "finished":
        score = Score(mean_return=returns[-1] + 1, std_return=0, episodes=1, mean_length=1)
    record = RunRecord(
        algorithm=AlgorithmRecord(name=algorithm, distribution="missing", version="1"),
        environment=EnvRecord(id=env, kwargs=kwargs or {}),
        status=status,
        score=score,
    )
    directory.write_record(record)
    directory.config.write_text(
        format_yaml({"seed": 0, "gamma": 0.99, "hidden": [64, 64], **settings}), encoding="utf-8"
    )
    rows = [{"step": 100 * row, "seconds": row, EVAL_RETURN: value} for row, value in enumerate(returns, 1)]
    MetricsFile(directory.metrics, rows)


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 7, 10, 25, 100])
def test_estimate_matches_scipy(count):
    scores = np.sort(np.random.default_rng(count).exponential(100, count) - 150)
    for statistic, reference in [
        (mean, np.mean),
        (interquartile_mean, lambda x, axis=-1: stats.trim_mean(x, 0.25, axis)),
    ]:
        interval = stats.bootstrap(
            [scores], reference, n_resamples=10_000, method="percentile", rng=0
        ).confidence_interval
        assert compute_estimate(scores[::-1], statistic) == pytest.approx((reference(scores), *interval), rel=1e-12)


def test_mean_band_matches_scipy_with_missing_points():
    curves = np.random.default_rng(0).normal(size=(20, 4))
    curves[12:, 1], curves[1:, 2], curves[:, 3] = np.nan, np.nan, np.nan
    band_mean, low, high = compute_mean_band(curves)
    for column, values in enumerate([curves[:, 0], curves[:12, 1]]):
        interval = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
        assert band_mean[column] == pytest.approx(values.mean())
        assert (low[column], high[column]) == pytest.approx(interval, abs=0.05 * np.ptp(interval))
    assert band_mean[2] == curves[0, 2]
    assert np.isnan([low[2], high[2], band_mean[3]]).all()


def test_report_groups_runs_by_settings_except_seed(cli):
    for seed, last in enumerate([0, 1, 2, 101]):
        write_run(f"runs/a/{seed}", [0, last], seed=seed, log_every=seed + 1)
    write_run("runs/b", [0, 5], hidden=[8], seed=1)
    write_run("runs/c", [0, 7], "sac", tau=0.1, kwargs={"size": 4})
    write_run("runs/d", [0, 9], env="Other-v0", gamma=0.5)
    lines = [" ".join(line.split()) for line in cli("report runs runs/a/1").stdout.splitlines()]
    assert lines == [
        "Maze-v0",
        "group runs mean [95% interval] IQM [95% interval] steps time",
        "ppo (hidden=[64,64]) 4 27.0 [1.5, 77.0] 2.5 [1.0, 102.0] 200 2.0 s",
        "ppo (hidden=[8]) 1 6.0 6.0 200 2.0 s",
        "sac 1 8.0 8.0 200 2.0 s",
        "",
        "setting ppo (hidden=[64,64]) ppo (hidden=[8]) sac",
        "hidden [64,64] [8] [64,64]",
        "--env-kwarg size=4",
        "",
        "Other-v0",
        "group runs mean [95% interval] IQM [95% interval] steps time",
        "ppo 1 10.00 10.00 200 2.0 s",
    ]


def test_experiments_merge_unless_their_seeds_repeat():
    for name, seeds in {"before": [1, 2], "before-more": [3], "with-new-reward": [1, 2]}.items():
        for seed in seeds:
            write_run(f"{name}/seed-{seed}", [seed], seed=seed)
        Path(name, "experiment.json").touch()
    groups = report(["before", "before-more", "with-new-reward"]).groups
    assert {group.label: group.scores for group in groups} == {
        "ppo (before)": [2, 3, 4],
        "ppo (with-new-reward)": [2, 3],
    }


def test_report_handles_unfinished_and_corrupt_runs(cli):
    write_run("runs/0", [1, 2], seed=0)
    write_run("runs/1", [1, 2, 3, 4], seed=1, status="training")
    write_run("runs/2", [5], seed=2, status="training")
    write_run("runs/3", [], seed=3, status="training")
    write_run("runs/4", [1], seed=4)
    with Path("runs/1/metrics.csv").open("a") as file:
        file.write("500,5,99")
    Path("runs/4/run.json").write_text("{")
    result = cli("report runs --json -o curves.png")
    assert "runs/4/run.json" in result.stderr
    assert [run["score"] for run in json.loads(result.stdout)[0]["runs"]] == [3, 4, 5, None]
    assert "4 (3 unfinished)" in cli("report runs").stdout
    assert imread("curves.png").std() > 0

    grid, curves = interpolate_curves(report("runs").groups[0], STEP, EVAL_RETURN)
    assert grid.tolist() == [100, 200, 300, 400]
    np.testing.assert_array_equal(curves, [[1, 2, 2, 2], [1, 2, 3, 4], [5, np.nan, np.nan, np.nan]])
    cli("report runs/3 -o empty.html")
    assert "none yet" in PageParser("empty.html").texts


def test_report_on_runs_with_and_without_evaluation():
    runs = [
        train_tiny("ppo", "CartPole-v1", steps=400, eval_every=100, final_episodes=3),
        train_tiny("ppo", "CartPole-v1", steps=400, gamma=0.9, callbacks=[StopAt(300)]),
    ]
    groups = report(runs, "out/curves.svg").groups
    assert [group.mean.value for group in groups] == [run.score.mean_return for run in runs]
    assert "training return" in Path("out/curves.svg").read_text()


def test_report_escapes_names_and_settings(cli):
    name = '_</title><script>alert("$\\x{$")</script>[/b]迷'
    write_run("<i>a", [1, 2], name, name, encoder=name, **{"<u>": "\x1b[31m"})
    write_run("<i>b", [1, 2], name, name, encoder="&amp;", **{"<u>": "plain"})
    for suffix in ("html", "svg", "png", "pdf"):
        cli(f"report . -o out.{suffix}")
    page = PageParser("out.html")
    assert not page.tags & {"script", "i", "u", "link"}
    assert {name, "&amp;", "<u>", "<i>a"} <= set(page.texts)
    (link,) = page.links
    ElementTree.fromstring(base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")))
    assert name in ElementTree.parse("out.svg").getroot().itertext()
    printed = cli("report .").stdout
    assert name in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("line", "message"), [("nowhere", "does not exist"), ("empty", "holds no run"), ("run -o run/config.yaml", ".html")]
)
def test_report_rejects_invalid_paths(cli, line, message):
    write_run("run", [1])
    Path("empty").mkdir()
    assert message in cli(f"report {line}", status=1).stderr


def test_report_imports_neither_torch_nor_gymnasium():
    write_run("run", [1, 2])
    source = "import sys; from zoo.cli import main; main('report run -o a.html'.split(), standalone_mode=False)\n"
    subprocess.run([sys.executable, "-c", source + "assert not {'torch', 'gymnasium'} & set(sys.modules)"], check=True)
