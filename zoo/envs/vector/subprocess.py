"""A vector of single environments sharded over worker processes, for simulators that are slow to step."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from zoo.envs.config import EnvConfig
from zoo.envs.episodes import Episode
from zoo.envs.observations import ObservationRows
from zoo.envs.spaces import Array, get_observed_leaves
from zoo.envs.vector.base import Restart, Step, StepFormat
from zoo.envs.vector.episode_state import join_env_states, split_env_states
from zoo.envs.vector.sync import SyncVectorEnv, allocate_step, log_mask_hint, make_restart
from zoo.parallel.context import WorkerContext
from zoo.parallel.worker import Worker
from zoo.utils.seeding import derive_seed, get_global_rng_state, seed_global_rngs, set_global_rng_state
from zoo.utils.shared_arrays import SharedArrays, create_shared_arrays
from zoo.utils.state import State, nested, section


class SubprocessVectorEnv:
    """Produces the same episodes as `SyncVectorEnv`, which each worker runs on its shard of the environments.

    Workers write observations, rewards and flags into shared memory. Only actions and episode records are pickled.
    """

    is_batched = False

    def __init__(
        self, env_config: EnvConfig, count: int, workers: int, seed: int, action_mask: bool, render_mode: str | None
    ) -> None:
        self._env_config, self.logs_mask_hint = env_config, True
        shards = np.array_split(np.arange(count), min(workers, count))
        self._shards = [slice(int(shard[0]), int(shard[-1]) + 1) for shard in shards]
        self._workers: list[Worker] = []
        self._episodes: list[Episode] = []
        context = WorkerContext(env_config)
        try:
            for index, shard in enumerate(shards):
                arguments = env_config, shard.tolist(), seed, action_mask, render_mode
                factory = partial(_create_shard, context, arguments, derive_seed(seed, "worker", int(shard[0])))
                self._workers.append(Worker.serve(factory, f"Environment worker {index}"))
                self._workers[-1].request("get_spaces_and_step_format")
            responses = [worker.receive() for worker in self._workers]
            self.observation_space, self.action_space, self.step_format = responses[0]
            leaves = get_observed_leaves(self.observation_space, self.action_space, action_mask)
            with create_shared_arrays() as shared:
                self.rows = ObservationRows(leaves, count, shared.allocate)
                self._step = allocate_step(leaves, count, shared.allocate)
                self._call("attach_arrays", [(shared, shard) for shard in self._shards])
        except BaseException:
            self.close()
            raise

    def reset(self) -> None:
        mask_source = self._call("start_episodes")[0]
        if mask_source and self.logs_mask_hint:
            log_mask_hint(self._env_config, mask_source)

    def step(self, actions: Sequence[Array]) -> Step:
        shard_actions = [([array[shard] for array in actions],) for shard in self._shards]
        episodes = [episode for each in self._call("step_and_pop_episodes", shard_actions) for episode in each]
        self._episodes += episodes
        return self._step._replace(may_end=bool(episodes))

    def pop_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def state_dict(self) -> State:
        return join_env_states([state for states in self._call("save_episodes") for state in states])

    def load_state_dict(self, state: State) -> Restart | None:
        states = split_env_states(state, len(self.rows))
        responses = self._call("restore_episodes", [(states[shard],) for shard in self._shards])
        return make_restart([reason for reasons in responses for reason in reasons])

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _call(self, method: str, arguments_by_worker: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        for index, worker in enumerate(self._workers):
            worker.request(method, *(arguments_by_worker[index] if arguments_by_worker else ()))
        return [worker.receive() for worker in self._workers]


class _EnvShard(SyncVectorEnv):
    """One worker's environments. They may use its global RNGs, whose state is saved with the first environment."""

    def get_spaces_and_step_format(self) -> tuple[Any, Any, StepFormat]:
        return self.observation_space, self.action_space, self.step_format

    def attach_arrays(self, shared: SharedArrays, shard: slice) -> None:
        """Write into this worker's rows of the parent's arrays, which it allocated in the same order."""
        leaves, count, arrays = self.rows.leaves, len(self.rows), shared.map_arrays()

        def get_next_array(*_: object) -> Array:
            return next(arrays)[shard]

        self.use_arrays(ObservationRows(leaves, count, get_next_array), allocate_step(leaves, count, get_next_array))

    def step_and_pop_episodes(self, actions: Sequence[Array]) -> list[Episode]:
        self.step(actions)
        return self.pop_episodes()

    def save_episodes(self) -> list[State]:
        first, *others = super().save_episodes()
        rng_state = get_global_rng_state()
        if torch := sys.modules.get("torch"):
            rng_state["torch"] = torch.get_rng_state().numpy()
        return [first | nested("worker", rng_state), *others]

    def restore_episodes(self, states: Sequence[State]) -> list[str | None]:
        reasons = super().restore_episodes(states)
        if rng_state := section("worker", states[0]):  # The number of workers may have been changed since.
            set_global_rng_state(rng_state)
        if "torch" in rng_state and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.tensor(rng_state["torch"]))
        return reasons


def _create_shard(context: WorkerContext, arguments: tuple[Any, ...], seed: int, resources: ExitStack) -> _EnvShard:
    context.install(resources)
    arguments[0].load_creator()
    seed_global_rngs(seed)
    if torch := sys.modules.get("torch"):  # Only if the environment uses it, since importing it takes seconds.
        torch.manual_seed(seed)
    return resources.enter_context(closing(_EnvShard(*arguments)))
