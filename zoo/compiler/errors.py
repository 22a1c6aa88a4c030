"""The errors that make a run continue eagerly."""

from torch import Tensor


class UntraceableError(Exception):
    """A function can't be compiled. The message completes the sentence "It runs eagerly, because ..."."""


class PythonSideEffectError(UntraceableError):
    """The function changed Python state. The call can't be undone, so the caller must use its `results`."""

    def __init__(self, changed: str, results: dict[str, Tensor]) -> None:
        super().__init__(f"it changes Python state that a trace would freeze ({changed})")
        self.results = results


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:160]}"
