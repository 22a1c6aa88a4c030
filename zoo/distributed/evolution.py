"""The cross-entropy method over a population of learners, which are identified by index."""

import copy
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zoo.distributed.hyperparameter_priors import Prior
from zoo.distributed.settings import WindowSettings
from zoo.envs.spaces import Array
from zoo.utils.seeding import derive_seed
from zoo.utils.state import State

MIN_EPISODES = 2
MAX_STD = 1.0

Arrays = dict[str, Array]  # As in zoo.data.batches, which the evolver's process has no other need to import.


class Generation(NamedTuple):
    """`children` has a new snapshot for every learner. A new learner takes the index of the `retired` one."""

    elites: list[int]
    retired: int | None
    children: dict[int, Arrays]
    state: State


class Evolution:
    """`weight_names` are the arrays of a snapshot that are sampled. The others are copied from the best learner."""

    def __init__(self, settings: WindowSettings, weight_names: Sequence[str], state: State | None = None) -> None:
        self.settings, self.weight_names = settings, weight_names
        self.priors = [Prior.parse(text) for text in settings.draws]
        self.rng = np.random.default_rng(derive_seed(settings.seed, "evolver"))
        if state:
            self.rng.bit_generator.state = state["random"]
            state = copy.deepcopy(state)
            self.selections, self.counts, self.sampled = state["selections"], state["counts"], state["drawn"]
        else:
            self.selections = [0] * settings.learners
            choices = [prior for prior in self.priors if prior.kind == "choice"]
            self.counts = {prior.name: dict.fromkeys(prior.values, 1) for prior in choices}
            self.sampled = [self.sample_settings() for _ in range(settings.learners)]
        self._start_generation()

    def state_dict(self) -> State:
        """Return JSON values. Returns are omitted, so a restart begins the generation again."""
        state = {"selections": self.selections, "counts": self.counts, "drawn": self.sampled}
        return copy.deepcopy(state) | {"random": self.rng.bit_generator.state}

    def sample_settings(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for prior in self.priors:
            if prior.kind == "uniform":
                values[prior.name] = float(self.rng.uniform(*prior.values))
            elif prior.kind == "normal":
                values[prior.name] = float(np.clip(self.rng.normal(*prior.values[:2]), *prior.values[2:]))
            else:
                options, counts = zip(*self.counts[prior.name].items(), strict=True)
                values[prior.name] = options[self.rng.choice(len(options), p=self.rng.dirichlet(counts))]
        return values

    def add_returns(
        self, index: int, returns: list[float], snapshot: Arrays, active: Sequence[int]
    ) -> Generation | None:
        """Record the `returns` of a learner's `snapshot`, and end the generation if it is due."""
        self._returns.setdefault(index, []).extend(returns)
        self._snapshots[index] = snapshot
        episode_count = min(len(self._returns.get(other, ())) for other in active)
        is_overdue = time.monotonic() - self._start_time >= self.settings.evolve_seconds
        is_due = episode_count >= self.settings.evolve_episodes or (is_overdue and episode_count >= MIN_EPISODES)
        if len(active) < 2 or not is_due:
            return None
        elites = self._select_elites(active)
        children = self._sample_children([self._snapshots[elite] for elite in elites], active) if elites else {}
        self._start_generation()
        if not elites:
            return None
        for elite in elites:
            self.selections[elite] += 1
            for name, counts in self.counts.items():
                counts[self.sampled[elite][name]] += 1
        return Generation(elites, self._retire_learner(active, elites), children, self.state_dict())

    def _start_generation(self) -> None:
        self._returns: dict[int, list[float]] = {}
        self._snapshots: dict[int, Arrays] = {}
        self._start_time = time.monotonic()

    def _select_elites(self, active: Sequence[int]) -> list[int]:
        """Return the elites, best first. Ties are broken at random, since equal scores are equally good."""
        means = {index: statistics.fmean(self._returns[index]) for index in self.rng.permutation(active).tolist()}
        has_finite_arrays = {i: all(np.isfinite(a).all() for a in self._snapshots[i].values()) for i in active}
        finite = [index for index, mean in means.items() if math.isfinite(mean) and has_finite_arrays[index]]
        count = max(1, math.floor(self.settings.elite_share * len(active) + 1e-9))
        return sorted(finite, key=means.__getitem__, reverse=True)[:count]

    def _sample_children(self, elites: list[Arrays], active: Sequence[int]) -> dict[int, Arrays]:
        children = {index: dict(elites[0]) for index in active}
        for name in self.weight_names if len(elites) > 1 else ():
            weights = np.stack([elite[name] for elite in elites])
            mean, std = weights.mean(0, dtype=np.float64), np.minimum(weights.std(0, dtype=np.float64), MAX_STD)
            for child in children.values():
                child[name] = np.asarray(self.rng.normal(mean, std), weights.dtype)
        return children

    def _retire_learner(self, active: Sequence[int], elites: list[int]) -> int | None:
        worst, max_lag = min(active, key=self.selections.__getitem__), self.settings.retire_behind
        lag = statistics.fmean(self.selections[index] for index in active) - self.selections[worst]
        if max_lag is None or lag < max_lag:
            return None
        self.selections = [int(index in elites and index != worst) for index in range(len(self.selections))]
        self.sampled[worst] = self.sample_settings()
        return worst
