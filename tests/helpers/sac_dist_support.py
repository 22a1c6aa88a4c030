"""sac-dist's two runners without a run directory, for tests that advance and inspect them directly."""

import sys

from fake_ray import FakeRay
from support import open_started_runner
from zoo.distributed import ClusterRunner, WindowLoop


def open_window_loop(env, **settings):
    return open_started_runner(WindowLoop, "sac-dist", env, **settings)


def open_cluster_runner(env, **settings):
    assert isinstance(sys.modules["ray"], FakeRay)
    return open_started_runner(ClusterRunner, "sac-dist", env, **{"chunk_steps": 10, "sync_every": 10} | settings)


def advance_until(runner, condition):
    while not condition():
        assert not runner.is_finished
        runner.advance()
