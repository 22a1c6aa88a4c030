"""The cache of compiled graphs, in the user's cache directory."""

import hashlib
import logging
import os
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

import platformdirs
from filelock import FileLock

from zoo.compiler import inductor
from zoo.utils.files import write_atomically

MAX_BYTES = 500 * 2**20
# Without a timeout, filelock refuses to wait for a lock that this thread has handed to a background build.
LOCK_TIMEOUT_SECONDS = 600

Build = Callable[[Path], None]

logger = logging.getLogger("zoo")
_builds: WeakSet[Future[bytes]] = WeakSet()


def get_cache_directory() -> Path:
    return Path(os.environ.get("ZOO_CACHE") or platformdirs.user_cache_dir("zoo")) / "compiled"


def list_packages(directory: Path) -> list[Path]:
    """Return the packages in `directory`, including those in the format of earlier releases."""
    return [*directory.glob("*.zip"), *directory.glob("*.pt2")]


def request_package(digest: str, generate_code: Callable[[], Build]) -> Future[bytes]:
    """Return the content of the package for a graph's `digest`.

    If no valid one is cached, call `generate_code`, and write the package with its result on another thread.
    """
    key = hashlib.sha256(f"{digest}{inductor.describe_target()}".encode()).hexdigest()[:32]
    path = get_cache_directory() / f"{key}.zip"
    with ExitStack() as resources:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Runs that need the same graph wait for one compilation. Keys share locks, which keeps their number small.
            resources.enter_context(
                FileLock(path.with_name(f"{key[:2]}.lock"), LOCK_TIMEOUT_SECONDS, thread_local=False)
            )
            if _is_valid_package(path):
                path.touch()
                future: Future[bytes] = Future()
                future.set_result(path.read_bytes())
                return future
        except OSError as error:
            _warn_unusable(error)
            return _start_build(partial(_build_content, generate_code()))
        return _start_build(partial(_build_and_store, generate_code(), path, resources.pop_all()))


def wait_for_builds() -> None:
    wait(list(_builds))


def _start_build(function: Callable[[], bytes]) -> Future[bytes]:
    executor = ThreadPoolExecutor(1, thread_name_prefix="zoo-compile")
    _builds.add(future := executor.submit(function))
    executor.shutdown(wait=False)
    return future


def _build_content(build: Build) -> bytes:
    with tempfile.TemporaryDirectory(prefix="zoo-cache-") as directory:
        build(path := Path(directory, "package"))
        return path.read_bytes()


def _build_and_store(build: Build, path: Path, lock: ExitStack) -> bytes:
    with lock:
        content = _build_content(build)
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
            _evict_packages(path.parent)
        except OSError as error:
            _warn_unusable(error)
    return content


def _warn_unusable(error: OSError) -> None:
    logger.warning("The compile cache can't be used (%s), so the compiled package is not kept.", error)


def _is_valid_package(path: Path) -> bool:
    """Verify every checksum in the package, since loading corrupt machine code would crash the process."""
    try:
        with zipfile.ZipFile(path) as package:
            return package.testzip() is None and inductor.LIBRARY_NAME in package.namelist()
    except Exception:
        return False


def _evict_packages(directory: Path) -> None:
    """Delete the least recently used packages beyond `MAX_BYTES`, but never the newest."""
    with suppress(FileNotFoundError):  # Another run is evicting too.
        newest, *older = sorted(list_packages(directory), key=lambda path: path.stat().st_mtime, reverse=True)
        total_bytes = newest.stat().st_size
        for path in older:
            total_bytes += path.stat().st_size
            if total_bytes > MAX_BYTES:
                path.unlink()
