import numpy as np
import pytest
from safetensors.numpy import load_file

import zoo
from support import StopAt, have_same_weights, load_weights, train_tiny
from toy_envs import Constant
from zoo.storage.metrics import read_metrics

SETTINGS = {"steps": 80, "warmup_steps": 20, "eval_every": 40, "log_every": 20, "eval_episodes": 1, "final_episodes": 1}
SETTINGS |= {"actor_warmup_updates": 0, "actor_ramp_updates": 0}


class TargetAction(Constant):
    """The reward is `sign` times the distance of the action from `target`."""

    metadata = Constant.metadata | {"zoo_replay": True}
    target, sign = 0.0, -1

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.sign * abs(float(action[0]) - self.target), *rest


@pytest.fixture
def start(monkeypatch):
    """An agent whose action is exactly the target, so that any update lowers its return."""
    run = train_tiny("td3", TargetAction, steps=5)
    monkeypatch.setattr(TargetAction, "target", float(zoo.load(run.path).act(np.ones(1, np.float32))[0]))
    return run


def test_fine_tuning_that_ends_worse_returns_the_best_agent(start, caplog):
    run = train_tiny("td3", TargetAction, start_from=start.path, **SETTINGS)
    rows = read_metrics(run.path / "metrics.csv")
    assert rows[0]["step"] == 0 and rows[-1]["eval/return"] < rows[0]["eval/return"] == run.score.mean_return == 0
    assert have_same_weights(run, start) and zoo.load(run.path).config.steps_trained == 0
    assert "so the final agent is the best one, from step 0" in caplog.text
    critics = [(run.path / name / "critic.safetensors").read_bytes() for name in ("agent", "best")]
    assert critics[0] == critics[1] and zoo.load(run.path / "checkpoints/80").config.steps_trained == 80

    resumed = train_tiny("td3", TargetAction, start_from=start.path, **SETTINGS, callbacks=[StopAt(60)])
    assert not have_same_weights(resumed, start)
    assert have_same_weights(zoo.resume(resumed.path, env=TargetAction, progress=False), start)


def test_fine_tuning_that_improves_returns_the_last_agent(start, monkeypatch):
    monkeypatch.setattr(TargetAction, "sign", 1)
    run = train_tiny("td3", TargetAction, start_from=start.path, **SETTINGS)
    last = load_file(run.path / "checkpoints/80/model.safetensors")
    assert run.score.mean_return > 0 and all(
        np.array_equal(last[name], each) for name, each in load_weights(run).items()
    )
    assert load_file(run.path / "agent/critic.safetensors")


def test_evaluation_at_step_zero_does_not_reach_the_goal(start):
    run = train_tiny("td3", TargetAction, start_from=start.path, goal=-100, **SETTINGS)
    assert run.reached_goal and run.step == 40
