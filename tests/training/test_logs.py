from contextlib import ExitStack

from zoo.envs.episodes import Episode
from zoo.storage.run_directory import RunDirectory
from zoo.training.logs import RunLog


def test_state_without_latest_episodes_is_scored_on_recent_ones(tmp_path):
    state = {"rows": 0, "bytes": 0, "recent": [[3.0, 2]], "episodes": 1, "unlogged": [0, 0.0, 0]}
    with ExitStack() as resources:
        log = RunLog(RunDirectory(tmp_path), state, resources, n_envs=200)
    assert list(log.get_scored_episodes()) == [Episode(3.0, 2)]
