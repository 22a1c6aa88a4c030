"""The state of the parent process that a worker needs, since a worker never runs the user's script."""

import re
import sys
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import cloudpickle
import gymnasium as gym

from zoo.parallel.worker import serialize
from zoo.utils.errors import is_command_line
from zoo.utils.imports import add_cwd_to_import_path, import_module

if TYPE_CHECKING:
    from zoo.envs.config import EnvConfig


class WorkerContext:
    """Captures the user's modules and their hooks, encoders, the environment's spec and `is_command_line`.

    Args:
        env_config: The environment, whose `imports` are the user's modules.
        encoders: The names of the encoders to send. With None, the worker only steps environments: it gets
            neither encoders nor hooks, because both may import torch.
        is_remote: Whether the worker may run on a node without the parent's files. If so, the sources of the
            modules that were imported from the current directory are sent too.
    """

    def __init__(
        self, env_config: EnvConfig, encoders: Iterable[str | None] | None = None, is_remote: bool = False
    ) -> None:
        self._imports, self._has_hooks = env_config.imports, encoders is not None
        self._is_command_line, factories = is_command_line.get(), {}
        if encoders is not None:
            from zoo.registry.plugins import get_registry, user_encoders

            factories = {name: user_encoders.get(name) or get_registry().get_encoder(name) for name in encoders if name}
        # Unpickling these imports their modules, so it is deferred until the sources are installed.
        self._payload = serialize((env_config.spec, factories), "The environment or an encoder")
        self._directory = Path.cwd() if is_remote else None
        self.sources = _read_local_sources(env_config) if is_remote else {}

    def install(self, resources: ExitStack) -> None:
        """Apply the context to this process. A remote worker changes its directory until `resources` is closed."""
        is_command_line.set(self._is_command_line)
        if directory := self._directory:
            # The parent's directory is preferred to a copy, since it may also hold data files.
            if not self._has_sources(directory):
                directory = Path(resources.enter_context(TemporaryDirectory(prefix="zoo-code-")))
                for path, source in self.sources.items():
                    (directory / path).parent.mkdir(parents=True, exist_ok=True)
                    (directory / path).write_bytes(source)
            resources.enter_context(chdir(directory))
            resources.enter_context(add_cwd_to_import_path())
        modules = list(map(import_module, self._imports))
        spec, factories = cloudpickle.loads(self._payload)
        if spec:
            gym.registry.setdefault(spec.id, spec)
            # Building the environment may import the module that registers this id, as ale_py does.
            warnings.filterwarnings("ignore", f".*Overriding environment {re.escape(spec.id)} ")
        if self._has_hooks:
            from zoo.registry.plugins import get_registry, user_encoders

            user_encoders.update(factories)
            for module in modules:
                get_registry().register_module(module)

    def _has_sources(self, directory: Path) -> bool:
        with suppress(OSError):
            return directory.is_dir() and self.sources == {p: (directory / p).read_bytes() for p in self.sources}
        return False


def _read_local_sources(env_config: EnvConfig) -> dict[str, bytes]:
    """Read the modules that were imported from the current directory, by relative path.

    zoo's own are excluded: a partial copy would shadow the node's installation in the processes that a run starts.
    """
    for target in (*env_config.wrappers, env_config.spec and env_config.spec.entry_point):
        if isinstance(target, str):
            import_module(target.partition(":")[0])
    directory, sources = Path.cwd(), {}
    for name, module in list(sys.modules.items()):
        stem, file = name.replace(".", "/"), getattr(module, "__dict__", {}).get("__file__")
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if file and name.partition(".")[0] != "zoo" and Path(file) == directory / path:
                sources[path] = Path(file).read_bytes()
    return sources
