"""Process-wide torch state, set for a block and restored afterwards."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from zoo.utils.allocator import retain_freed_memory
from zoo.utils.errors import ZooError, name_option
from zoo.utils.seeding import get_global_rng_state, preserve_global_rngs, set_global_rng_state
from zoo.utils.state import State

OMP_PAUSE_SOFT = 1


class TorchRng:
    """A private state for torch's default CPU generator, in effect inside `with`. The outer state is unchanged."""

    def __init__(self, seed: int) -> None:
        self.state = torch.Generator().manual_seed(seed).get_state()

    def __enter__(self) -> None:
        self._outer_state = torch.default_generator.get_state()
        torch.default_generator.set_state(self.state)

    def __exit__(self, *_: object) -> None:
        self.state = torch.default_generator.get_state()
        torch.default_generator.set_state(self._outer_state)


@contextmanager
def borrowed_process(seed: int, threads: int = 1, device: torch.device | None = None) -> Iterator[None]:
    """Seed every global RNG, set torch's thread count and flush denormals. All are restored after the block.

    Args:
        seed: The seed of Python's, NumPy's and torch's global RNGs.
        threads: The number of torch's intra-op threads.
        device: An accelerator whose RNG is also seeded, and whose convolutions are made deterministic.
    """
    previous_threads, was_flushing = torch.get_num_threads(), _flushes_denormals()
    with preserve_global_rngs(seed), TorchRng(seed), preserve_accelerator_rng(seed, device), retain_freed_memory():
        try:
            torch.set_num_threads(threads)
            _set_flush_denormal(True)
            yield
        finally:
            torch.set_num_threads(previous_threads)
            _set_flush_denormal(was_flushing)


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:160]
        option = name_option("device", "--device ")
        raise ZooError(f"The device {name!r} can't be used ({reason}). Try {option}cpu.") from None
    return device


def has_gpu() -> bool:
    """Whether CUDA works here. A driver can report a GPU that this build of torch has no kernels for."""
    with suppress(ZooError):
        return torch.cuda.is_available() and bool(find_device("cuda"))
    return False


def get_accelerator_module(device: torch.device) -> Any:
    """Return the device's module, such as `torch.cuda`, if the device has its own RNG, and None otherwise."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


@contextmanager
def preserve_accelerator_rng(seed: int, device: torch.device | None) -> Iterator[None]:
    """Seed the device's RNG and use deterministic convolutions, for the duration of the block."""
    if device is None or not (module := get_accelerator_module(device)):
        yield
        return
    with torch.random.fork_rng([device], device_type=device.type), _use_deterministic_cudnn():
        module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


@contextmanager
def _use_deterministic_cudnn() -> Iterator[None]:
    """`cudnn.flags` also reads `allow_tf32`, which raises once the user has set `cudnn.conv.fp32_precision`."""
    cudnn = torch.backends.cudnn
    previous_flags = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = previous_flags


def _set_flush_denormal(enabled: bool) -> None:
    """Set the mode for this thread and its OpenMP pool. torch sets it for the calling thread only."""
    if enabled == _flushes_denormals():
        return
    torch.set_flush_denormal(enabled)
    # This ends the pool's threads. Their replacements inherit the mode from this thread.
    with suppress(AttributeError, OSError):  # torch was built without OpenMP 5.
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _flushes_denormals() -> bool:
    """torch can set this mode but not report it."""
    return (torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10).item() == 0


def get_rng_state(device: torch.device) -> State:
    state = get_global_rng_state() | {"torch": torch.get_rng_state().numpy()}
    if module := get_accelerator_module(device):
        state["device"] = module.get_rng_state(device).numpy()
    return state


def set_rng_state(state: State, device: torch.device) -> None:
    set_global_rng_state(state)
    torch.set_rng_state(torch.from_numpy(state["torch"]))
    if (module := get_accelerator_module(device)) and "device" in state:
        module.set_rng_state(torch.from_numpy(state["device"]), device)
