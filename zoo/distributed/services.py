"""Objects that are hosted in Ray actors, serve one call at a time, and are restarted when they die."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import cloudpickle

from zoo.parallel.context import WorkerContext
from zoo.parallel.ray_connection import require_gpus
from zoo.parallel.worker import EXIT_TIMEOUT_SECONDS, Factory, Failure, RequestHandler, serialize
from zoo.utils.errors import ZooError

MAX_CONSECUTIVE_DEATHS = 5
CONCURRENT_GROUP = "concurrent"

logger = logging.getLogger("zoo")


class ServiceDiedError(Exception):
    """The service's process or node has died, and its pending call is lost."""


class Service:
    """The driver's handle to one Ray actor, which starts at the first call.

    Args:
        ray: The connected `ray` module.
        name: The name that messages use.
        get_factory: Returns the factory of the hosted object. It is called at every start.
        context: What the actor installs before it unpickles the factory.
        num_gpus: The GPUs to reserve.
    """

    def __init__(
        self, ray: Any, name: str, get_factory: Callable[[], Factory], context: WorkerContext, num_gpus: float = 0
    ) -> None:
        self._ray, self.name, self._get_factory, self._context = ray, name, get_factory, context
        if num_gpus:
            require_gpus(ray)
        # Reserving no CPU lets a run start on a cluster of any size, as it must after the loss of a node.
        self._options = {"num_cpus": 0, "num_gpus": num_gpus, "scheduling_strategy": "SPREAD"}
        self._handle: Any = None
        self.call: Any = None
        """The pending call."""
        self.start_count = self._death_count = 0

    @property
    def is_running(self) -> bool:
        return self._handle is not None

    def request(self, method: str, *arguments: Any) -> None:
        factory = None
        if self._handle is None:
            self.start_count += 1
            payload = serialize(self._get_factory(), "The environment or the encoder")
            factory = partial(_create_target, self._context, payload)
            actor_class = self._ray.remote(**self._options, concurrency_groups={CONCURRENT_GROUP: 1})(RequestHandler)
            self._handle = actor_class.remote(self.name)
        self.call = self._handle.call.remote(method, arguments, factory)

    def receive(self) -> Any:
        """Wait for the response. After a `ServiceDiedError`, the next call starts a new process."""
        call, self.call = self.call, None
        try:
            response = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self.kill()
            self._death_count += 1
            if self._death_count >= MAX_CONSECUTIVE_DEATHS:
                cause = " ".join(str(error).strip().splitlines()[-1:])[:300]
                raise ZooError(f"{self.name} died {self._death_count} times in a row. Ray says: {cause}") from None
            logger.warning("%s died, and will start again.", self.name)
            raise ServiceDiedError from error
        self._death_count = 0
        if isinstance(response, Failure):
            raise response.error
        return response

    def get_concurrent_caller(self) -> Callable[..., Any] | None:
        """Return a function with which another process can call the object concurrently. It returns None on failure."""
        return partial(_call_concurrently, self._handle) if self.is_running else None

    def kill(self) -> None:
        if self._handle is not None:
            self._ray.kill(self._handle)
        self._handle = self.call = None


def wait_for_responses(ray: Any, services: Iterable[Service], timeout: float) -> list[Service]:
    """Return the services whose calls have ended, after waiting up to `timeout` seconds for the first."""
    busy = {service.call: service for service in services if service.call is not None}
    ray.wait(list(busy), timeout=timeout)
    return [busy[call] for call in ray.wait(list(busy), num_returns=len(busy), timeout=0)[0]] if busy else []


def close_services(ray: Any, services: Iterable[Service]) -> None:
    """Close the hosted objects, with a timeout, and then kill the actors. A simulator may have its own processes."""
    running = [service for service in services if service.is_running]
    with suppress(ray.exceptions.RayError):
        if calls := [service._handle.close.remote() for service in running]:
            ray.wait(calls, num_returns=len(calls), timeout=EXIT_TIMEOUT_SECONDS)
    for service in running:
        service.kill()


def _call_concurrently(handle: Any, method: str, *arguments: Any) -> Any:
    import ray

    with suppress(ray.exceptions.RayError):
        response = ray.get(handle.call.options(concurrency_group=CONCURRENT_GROUP).remote(method, arguments))
        return None if isinstance(response, Failure) else response
    return None


def _create_target(context: WorkerContext, payload: bytes, resources: ExitStack) -> Any:
    context.install(resources)
    return cloudpickle.loads(payload)(resources)
