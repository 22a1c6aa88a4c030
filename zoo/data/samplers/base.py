"""The `Sampler` interface. A sampler decides what an update learns from, and the scheduler decides when."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.config.settings import Settings
from zoo.data.batches import Rollout
from zoo.data.buffer import Buffer, GatherFrames
from zoo.data.device_frames import DeviceFrames
from zoo.data.statistics import Statistics
from zoo.data.tensor_buffer import TensorBuffer
from zoo.envs.spaces import Array
from zoo.envs.vector.base import Step, StepFormat
from zoo.utils.seeding import derive_seed
from zoo.utils.state import State


class Workload(NamedTuple):
    """The work that a sampler's settings imply, for the `auto` rules, the scheduler and the conformance suite."""

    update_count: float = 0
    """Updates in the whole run."""
    batch_size: int = 1
    """Steps in one update, where that is fixed and large enough for more threads to help."""
    samples_per_step: float = 1
    """How often each environment step is learned from, on average."""
    warmup_steps: int = 0
    """Environment steps of random actions at the start. The scheduler reads this, not the setting."""
    round_steps: int = 0
    """Environment steps between rounds of updates."""
    prepare_size: int = 0
    """Steps in each call of `Sampler.prepare`; 0 if it is not used."""


class Sampler[SettingsT: Settings](ABC):
    """Owns the buffer, and turns it into the batches that `Learner.update` receives.

    After each environment step the scheduler calls `observe`. For each draw that is then due, it calls `sample`,
    `prepare` and `split`, and then `make_batch`, the learner's `update` and `receive_outputs` for each batch.

    `prepare` and `make_batch` are traced and compiled with the learner, so they follow the rules for `update`. The
    other methods are ordinary Python. Draw random numbers from `rng`, so that a resumed run repeats them.

    Args:
        settings: The run's resolved settings.
        statistics: Normalises the raw observations and rewards that the buffer holds.
        step_format: The environment's time limit, whether it has filler steps, and the device of the buffer.
    """

    uses_replay = False
    """If true, `updates_per_step` and `update_every` set the number of draws. If false, `has_new_data` does."""
    output_names: ClassVar[tuple[str, ...]] = ()
    """Results of `update` that go to `receive_outputs` and are not logged, such as per-sample TD errors."""
    accepts_tensors: ClassVar[bool] = False
    """Whether steps and the buffer may hold tensors in place of NumPy arrays. A subclass must set it again."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.accepts_tensors = vars(cls).get("accepts_tensors", False)

    def __init__(self, settings: SettingsT, statistics: Statistics, step_format: StepFormat) -> None:
        self.settings, self.statistics, self.step_format = settings, statistics, step_format
        self.device = torch.device(settings.device)
        buffer_class, leaves = TensorBuffer if step_format.device else Buffer, statistics.leaves
        self.buffer = buffer_class(leaves, settings.n_envs, self.count_rows(), settings.frame_stack, step_format)
        uploads_images = (
            self.device.type == "cuda" and not step_format.device and any(x.kind == "image" for x in leaves)
        )
        self._device_frames = DeviceFrames(self.buffer, self.device) if uploads_images else None
        self.rng = np.random.default_rng(derive_seed(settings.seed, "batches"))

    @classmethod
    @abstractmethod
    def describe_workload(cls, settings: SettingsT) -> Workload:
        """Return the work that a run with `settings` will do. It is called before anything is built."""

    @abstractmethod
    def count_rows(self) -> int:
        """Return the buffer's capacity, in steps of each environment."""

    def observe(self, step: Step) -> None:  # noqa: B027
        """Take note of the step just stored at `buffer.time - 1`."""

    def has_new_data(self) -> bool:
        """Return whether a draw is due. Without replay, `sample` is called for as long as this is true."""
        return False

    @abstractmethod
    def sample(self) -> Mapping[str, Array | Tensor]:
        """Draw raw values from the buffer, under flat names. Each new set of shapes is compiled again."""

    def prepare(
        self, tensors: dict[str, Tensor], compute_extras: Callable[[Rollout], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Process one draw before it is split, if the workload has a `prepare_size`.

        Args:
            tensors: The result of `sample`, on the learner's device.
            compute_extras: The learner's `prepare`.
        """
        return tensors

    def split(self, tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield the contiguous tensors of each update in one draw. By default, a draw is one update."""
        yield tensors

    @abstractmethod
    def make_batch(self, tensors: dict[str, Tensor]) -> Any:
        """Return the argument of `Learner.update`, normalised with `statistics`.

        It may index tensors that the sampler holds on the device, so `sample` need return only indices.
        """

    def receive_outputs(self, tensors: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:  # noqa: B027
        """Take the detached results named in `output_names`, from the update on `tensors`."""

    def state_dict(self) -> State:
        """Return the NumPy arrays and JSON values that a resumed run needs. The buffer is saved apart."""
        return {"random": self.rng.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` returned. The buffer has been restored already."""
        self.rng.bit_generator.state = state["random"]

    def to_tensors(self, values: Mapping[str, Array | Tensor]) -> dict[str, Tensor]:
        """Return a draw as tensors, which share the arrays' memory. The engine moves them to the learner's device."""
        # A compiled graph assumes contiguous inputs. NumPy's calls cost half as much as torch's.
        return {
            name: each.contiguous() if isinstance(each, Tensor) else torch.from_numpy(np.asarray(each, order="C"))
            for name, each in values.items()
        }

    def _get_frame_reader(self) -> GatherFrames | None:
        """Return a reader of the GPU's copy of the frames, if there is one."""
        if self._device_frames:
            try:
                self._device_frames.update_from_buffer()
            except torch.OutOfMemoryError:
                self._device_frames = None  # Batches then come from main memory, with the same values.
        return self._device_frames.gather if self._device_frames else None
