"""The returns and lengths of a batch of episodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from zoo.envs.episodes import Episode, extract_numeric_values
from zoo.envs.vector.base import Step
from zoo.utils.arrays import AnyArray, get_namespace, to_numpy


class _Totals(NamedTuple):
    """The totals of every environment after one step, each `[n_envs]`. `selected` marks those to report."""

    selected: AnyArray
    returns: AnyArray
    lengths: AnyArray
    info: Mapping[Any, AnyArray]


class EpisodeTracker:
    """Adds up steps on their own device. Only `pop_episodes` and `describe_episode` read values on the host."""

    def __init__(self, returns: AnyArray, lengths: AnyArray) -> None:
        self.returns, self.lengths = returns, lengths
        self._pending: list[_Totals] = []

    def add(self, step: Step, info: Mapping[Any, AnyArray]) -> None:
        """`info` has a `[n_envs]` column for each number, and is needed only where `step.may_end`."""
        self.returns = self.returns + step.reward
        self.lengths = self.lengths + (1 if step.valid is None else step.valid)
        if step.may_end:
            self._pending.append(_Totals(step.ended, self.returns, self.lengths, info))
            where = get_namespace(self.returns).where
            self.returns, self.lengths = where(step.ended, 0, self.returns), where(step.ended, 0, self.lengths)

    def pop_episodes(self) -> list[Episode]:
        pending, self._pending = self._pending, []
        return [episode for totals in pending for episode in _make_episodes(totals)]

    def describe_episode(self, row: int, info: Mapping[Any, AnyArray]) -> Episode:
        return _make_episodes(_Totals(np.arange(len(self.returns)) == row, self.returns, self.lengths, info))[0]


def _make_episodes(totals: _Totals) -> list[Episode]:
    if not len(rows := np.flatnonzero(to_numpy(totals.selected))):
        return []
    returns, lengths, *columns = (to_numpy(each)[rows].tolist() for each in (*totals[1:3], *totals.info.values()))
    infos: list[dict[str, float]] = [{} for _ in rows]
    if columns:
        infos = [extract_numeric_values(dict(zip(totals.info, row, strict=True))) for row in zip(*columns, strict=True)]
    return list(map(Episode, returns, lengths, infos, rows.tolist(), strict=True))
