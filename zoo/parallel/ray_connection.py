"""Connecting to Ray: a running cluster, or a private one on this machine."""

import logging
import os
import secrets
import signal
import site
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from zoo.utils.errors import ZooError, missing_extra, name_option
from zoo.utils.signals import HANGUP_SIGNALS, block_signals

CONNECT_TIMEOUT_SECONDS = 10
LOG_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# Under `uv run`, Ray by default uploads the whole current directory. Setting this variable opts back in.
UV_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
HOME_VARIABLES = ("HOME", "USERPROFILE")
PRIVATE_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this selects loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    "RAY_AUTH_MODE": "token",  # Other users of the machine can reach loopback.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy program starves the run.
}


@contextmanager
def connect_to_ray(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `local`, `auto` or HOST:PORT. Shut down what was started on exit.

    A process that is already connected keeps its connection.
    """
    try:
        import ray
    except ModuleNotFoundError:
        raise missing_extra(name_option("ray"), "ray") from None
    with ExitStack() as resources:
        if not ray.is_initialized():
            # A closed terminal sends SIGHUP to Ray's services too, and the run needs them to save a checkpoint.
            with block_signals(HANGUP_SIGNALS), ExitStack() as startup:
                if threading.current_thread() is threading.main_thread():
                    # Ray installs its own handler, which exits immediately.
                    startup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
                if UV_VARIABLE not in os.environ:
                    startup.enter_context(patch(f"ray._private.ray_constants.{UV_VARIABLE}", False))
                if address == "local":
                    _start_private_cluster(ray, resources)
                else:
                    _join_cluster(ray, address)
                    resources.callback(ray.shutdown)
        yield ray


def require_gpus(ray: Any) -> int:
    """Return the cluster's GPU count. With none, Ray would queue a request for a GPU indefinitely."""
    if not (gpu_count := int(ray.cluster_resources().get("GPU", 0))):
        option = name_option("device", "--device ")
        raise ZooError(f"device is cuda, but the Ray cluster has no GPU. Add a node with one, or use {option}cpu.")
    return gpu_count


def _start_private_cluster(ray: Any, resources: ExitStack) -> None:
    """Start a cluster that listens only on loopback, sends no statistics and queries no cloud metadata service."""
    existing_children = set(psutil.Process().children())
    runtime_env = {"env_vars": {name: os.environ[name] for name in HOME_VARIABLES if name in os.environ}}
    resources.callback(_reload_config, ray)
    resources.enter_context(patch.dict(os.environ, PRIVATE_VARIABLES, RAY_AUTH_TOKEN=secrets.token_hex(32)))
    resources.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    _reload_config(ray)
    home = resources.enter_context(TemporaryDirectory(prefix="zoo-ray-"))
    # Even with statistics off, Ray queries three clouds' metadata unless this file is in the home directory.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    services: set[psutil.Process] = set()
    resources.callback(_shut_down_cluster, ray, services)
    with patch.dict(os.environ, dict.fromkeys(HOME_VARIABLES, home), PYTHONUSERBASE=site.getuserbase()):
        # TPU detection would also query metadata.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, runtime_env=runtime_env, **LOG_OPTIONS)
    services.update(set(psutil.Process().children()) - existing_children)


def _reload_config(ray: Any) -> None:
    """Ray's services read the environment variables when they start, but this process did when it imported Ray."""
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def _shut_down_cluster(ray: Any, services: set[psutil.Process]) -> None:
    """Also kill Ray's workers, which outlive its services by seconds, or indefinitely if an environment hangs."""
    workers = []
    for service in services:
        with suppress(psutil.NoSuchProcess):
            workers += service.children(recursive=True)
    ray.shutdown()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def _join_cluster(ray: Any, address: str) -> None:
    try:
        if address != "auto":
            # Ray would retry a wrong address for minutes.
            socket.create_connection(_parse_address(address), CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, **LOG_OPTIONS)
    except OSError as error:
        reason = error.strerror or str(error).strip().partition("\n")[0].rstrip(".")
        remedy = f"Start one with `ray start --head`, or use {name_option('ray', '--ray ')}local."
        raise ZooError(f"No Ray cluster answers at {address} ({reason}). {remedy}") from None


def _parse_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        url = urlsplit(f"//{address}")
        if url.hostname and url.port:
            return url.hostname, url.port
    option = name_option("ray")
    raise ZooError(f"{option} takes local, auto or the HOST:PORT that `ray start --head` printed, not {address!r}.")
