"""Calling a run's callbacks."""

from collections.abc import Iterable, Sequence
from typing import Any

from zoo.training.run import Callback, Run
from zoo.utils.errors import ZooError, runs_user_code
from zoo.utils.seeding import preserve_global_rngs
from zoo.utils.torch_state import TorchRng


class Callbacks:
    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise ZooError(f"A callback must be an instance of a subclass of zoo.Callback, not {callback!r}.")
        self._listeners: dict[str, Sequence[Any]] = {}
        self._rng = TorchRng(0)

    def has_listeners(self, *events: str) -> bool:
        return any(map(self._find_listeners, events))

    @runs_user_code
    def call(self, event: str, run: Run, *arguments: Any) -> None:
        if listeners := self._find_listeners(event):
            with self._rng, preserve_global_rngs():
                for listener in listeners:
                    listener(run, *arguments)

    def _find_listeners(self, event: str) -> Sequence[Any]:
        if event not in self._listeners:
            inherited = getattr(Callback, event)
            methods = [getattr(callback, event) for callback in self._callbacks]
            self._listeners[event] = [each for each in methods if getattr(each, "__func__", None) is not inherited]
        return self._listeners[event]
