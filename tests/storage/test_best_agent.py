import shutil
from pathlib import Path

import pytest

import zoo
from support import StopAt, train_tiny
from toy_envs import Constant
from zoo.storage import checkpoints
from zoo.storage.agent_config import AgentConfig

SETTINGS = {"steps": 40, "eval_every": 10, "log_every": 5, "eval_episodes": 1, "final_episodes": 1, "out": "run"}
SETTINGS |= {"checkpoint_every": 20, "keep_checkpoints": 3}


class ScheduledReward(Constant, zoo.Callback):
    """As a callback, it sets the reward of all its instances to `slope` times the training step."""

    reward = 0.0

    def __init__(self, slope=1):
        super().__init__()
        self.slope = slope

    def on_metrics(self, run, metrics):
        ScheduledReward.reward = self.slope * (run.step + 5.0)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward, *rest


def train_with_best_at_last_step():
    train_tiny("td3", ScheduledReward, **SETTINGS, callbacks=[ScheduledReward()])
    assert read_best("best") == (40, 200)


def resume_with_lower_rewards(stop_step=40, **options):
    callbacks = [ScheduledReward(slope=-1), StopAt(stop_step)]
    zoo.resume("run", env=ScheduledReward, progress=False, callbacks=callbacks, **options)


def read_best(name):
    config = AgentConfig.from_directory(Path("run", name))
    return config.steps_trained, config.score.mean_return


@pytest.mark.parametrize("cause", ["chosen checkpoint", "kill", "damaged checkpoint", "damaged copy of best"])
def test_resume_restores_best_agent_and_archives_newer(cause):
    train_with_best_at_last_step()
    if cause == "kill":
        shutil.rmtree("run/checkpoints/40")
    elif cause.startswith("damaged"):
        Path("run/checkpoints/40", "best" * cause.endswith("best"), "model.safetensors").write_text("")
    resume_with_lower_rewards(checkpoint=20 if cause == "chosen checkpoint" else None)
    assert read_best("best") == (20, 100) and read_best("checkpoints/best.set-aside-1") == (40, 200)
    assert Path("run/best/model.safetensors").read_bytes() == Path("run/checkpoints/20/model.safetensors").read_bytes()


def test_resume_without_saved_best_selects_among_later_evaluations(monkeypatch):
    monkeypatch.setattr(checkpoints, "copy_agent", lambda source, destination: None)
    train_with_best_at_last_step()
    resume_with_lower_rewards(checkpoint=20)
    assert read_best("best") == (30, -150) and read_best("checkpoints/best.set-aside-1") == (40, 200)


def test_resume_from_newest_checkpoint_keeps_best_agent():
    train_with_best_at_last_step()
    resume_with_lower_rewards(stop_step=60, steps=60)
    assert read_best("best") == (40, 200) and not list(Path("run/checkpoints").glob("best*"))
