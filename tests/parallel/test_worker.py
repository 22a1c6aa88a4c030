import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import zoo
from toy_envs import Reach
from zoo.envs.config import EnvConfig
from zoo.parallel.context import WorkerContext
from zoo.parallel.worker import Worker, WorkerError
from zoo.utils.errors import is_command_line, name_option


def test_environment_worker_installs_context_without_torch_and_reports_errors():
    class Inspector:
        def __init__(self, context, resources):
            context.install(resources)

        def inspect(self):
            return "empty_module" in sys.modules, "torch" in sys.modules, name_option("out")

        def divide(self, numerator, denominator):
            return numerator / denominator

    Path("empty_module.py").touch()
    with is_command_line.set(True):
        context = WorkerContext(EnvConfig("CartPole-v1", imports=["empty_module"]))
    with closing(Worker.serve(partial(Inspector, context), "Inspector")) as worker:
        assert worker.call("inspect") == (True, False, "--out")
        with pytest.raises(WorkerError, match=r"(?s)Inspector failed.*ZeroDivisionError"):
            worker.call("divide", 1, 0)
        assert worker.call("divide", 1, 2) == 0.5


def test_remote_context_holds_user_modules_but_not_zoo(monkeypatch):
    """A partial copy of zoo would shadow the node's installation in the processes that a run starts."""
    env_config = EnvConfig(Reach, wrappers=["toy_envs:Doubled"])
    monkeypatch.chdir(Path(__file__).parents[1] / "helpers")
    assert "toy_envs.py" in WorkerContext(env_config, is_remote=True).sources
    monkeypatch.chdir(Path(zoo.__file__).parents[1])
    assert [path for path in WorkerContext(env_config, is_remote=True).sources if path.startswith("zoo/")] == []
