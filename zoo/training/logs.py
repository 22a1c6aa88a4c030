"""A run's episodes and metrics, as CSV files and as TensorBoard events."""

import os
import struct
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from statistics import fmean

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from zoo.envs.episodes import Episode, compute_mean_info
from zoo.storage.metrics import RETURN, RETURN_LAST_100, SECONDS, STEP, MetricsFile, Row, read_metrics
from zoo.storage.run_directory import RunDirectory
from zoo.utils.files import sync_to_disk
from zoo.utils.state import State

RECENT_EPISODES = 100
# With more, the recent episodes favour short ones, since the long ones are still open.
MAX_ENVS_FOR_RECENT_WINDOW = 10
EVENTS = "events.out.tfevents.{}.zoo"
EPISODES_HEADER = "step,env,return,length\n"


class RunLog:
    """Opening a log truncates it to `state`, so a resumed run leaves no gap and repeats no row."""

    def __init__(self, run: RunDirectory, state: State | None, resources: ExitStack, n_envs: int) -> None:
        state = state or {"rows": 0, "bytes": 0, "recent": [], "episodes": 0, "unlogged": [0, 0.0, 0]}
        self.recent = deque((Episode(*fields) for fields in state["recent"]), RECENT_EPISODES)
        self._n_envs = n_envs
        self._latest_by_env = {fields[3]: Episode(*fields) for fields in state.get("latest_by_env", [])}
        self.episodes: int = state["episodes"]
        self._unlogged: list[float] = state["unlogged"]  # The count, returns and lengths since the last row.
        self._metrics = MetricsFile(run.metrics, read_metrics(run.metrics, state["rows"]))

        self._episodes_file = resources.enter_context(run.episodes.open("a", encoding="utf-8"))
        if not self._episodes_file.truncate(min(state["bytes"], run.episodes.stat().st_size)):
            self._episodes_file.write(EPISODES_HEADER)

        for stale in run.path.glob(EVENTS.format("*")):
            stale.unlink()
        self._start_time = time.time() - (self.rows[-1][SECONDS] if self.rows else 0)
        self._events = resources.enter_context((run.path / EVENTS.format(int(time.time()))).open("wb"))
        self._events.write(_frame_record(Event(wall_time=self._start_time, file_version="brain.Event:2")))
        for row in self.rows:
            self._write_event(row)

    @property
    def rows(self) -> list[Row]:
        return self._metrics.rows

    @property
    def recent_return(self) -> float | None:
        """The mean over the last ten episodes."""
        latest = list(self.recent)[-10:]
        return sum(episode.total_reward for episode in latest) / len(latest) if latest else None

    def get_scored_episodes(self) -> Collection[Episode]:
        """Return the training episodes behind the score of a run that has no evaluation."""
        # An older checkpoint has only `recent`.
        return self._latest_by_env.values() if self._n_envs > RECENT_EPISODES and self._latest_by_env else self.recent

    def has_reached(self, goal: float) -> bool:
        """Return whether the recent episodes' mean reaches `goal`, and with many environments that of their latest."""
        if len(self.recent) < RECENT_EPISODES or fmean(each.total_reward for each in self.recent) < goal:
            return False
        if self._n_envs <= MAX_ENVS_FOR_RECENT_WINDOW:
            return True
        latest = self._latest_by_env.values()
        return len(latest) >= self._n_envs and fmean(each.total_reward for each in latest) >= goal

    def add_episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        self.recent.extend(episodes)
        if self._n_envs > MAX_ENVS_FOR_RECENT_WINDOW:
            self._latest_by_env |= {episode.env_index: episode for episode in episodes}
        self.episodes += len(episodes)
        for episode in episodes:
            count, returns, lengths = self._unlogged
            self._unlogged = [count + 1, returns + episode.total_reward, lengths + episode.length]
            self._episodes_file.write(f"{step},{episode.env_index},{episode.total_reward:.7g},{episode.length}\n")

    def make_row(self, step: int, seconds: float, metrics: Row) -> Row:
        """Return the row for `add_row`, which averages the episodes since the previous call."""
        row = {STEP: step, SECONDS: seconds, "episode/count": self.episodes}
        count, returns, lengths = self._unlogged
        if count:
            window = [episode.total_reward for episode in self.recent]
            row |= {RETURN: returns / count, "episode/length": lengths / count}
            row[RETURN_LAST_100] = sum(window) / len(window)
            row |= add_prefix("info", compute_mean_info(list(self.recent)[-int(count) :]))
        self._unlogged = [0, 0.0, 0]
        return row | metrics

    def add_row(self, row: Row) -> None:
        self._metrics.append(row)
        self._write_event(row)
        self._episodes_file.flush()

    def state_dict(self) -> State:
        self._episodes_file.flush()
        sync_to_disk(Path(self._episodes_file.name))
        sync_to_disk(self._metrics.path)
        return {
            "rows": len(self.rows),
            "bytes": os.fstat(self._episodes_file.fileno()).st_size,
            "recent": [astuple(episode) for episode in self.recent],
            "latest_by_env": [list(vars(episode).values()) for episode in self._latest_by_env.values()],
            "episodes": self.episodes,
            "unlogged": self._unlogged,
        }

    def _write_event(self, row: Row) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != STEP]
        event = Event(wall_time=self._start_time + row[SECONDS], step=int(row[STEP]), summary=Summary(value=values))
        self._events.write(_frame_record(event))
        self._events.flush()


def _frame_record(event: Event) -> bytes:
    """tensorboardX's own writer waits for the disk at every flush, which costs a short run a second."""
    data = event.SerializeToString()
    return b"".join(field + struct.pack("<I", masked_crc32c(field)) for field in (struct.pack("<Q", len(data)), data))


def add_prefix(group: str, values: Row) -> Row:
    """The prefix also keeps a spreadsheet from reading a user's name for a value as a formula."""
    return {f"{group}/{name}": value for name, value in values.items()}
