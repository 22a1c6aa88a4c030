"""A fake Ray that runs calls in this process, one at a time, so that a test controls which actor dies and when."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import cloudpickle


class RayError(Exception):
    pass


def copy_by_pickling(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


class Call:
    def __init__(self, handle, method, arguments):
        self.handle, self.method, self.arguments, self.is_done = handle, method, copy_by_pickling(arguments), False

    def run(self):
        if not self.is_done and self.handle.is_alive:
            self.result = copy_by_pickling(getattr(self.handle.instance, self.method)(*self.arguments))
        self.is_done = True


class Method:
    def __init__(self, handle, name):
        self.handle, self.name = handle, name

    def options(self, **_):
        return self

    def remote(self, *arguments):
        sys.modules["ray"].calls.append(call := Call(self.handle, self.name, arguments))
        return call


class Handle:
    def __init__(self, instance):
        self.instance, self.is_alive = instance, True
        self.call, self.close = Method(self, "call"), Method(self, "close")

    def __reduce__(self):
        return get_handle_at, (sys.modules["ray"].handles.index(self),)


def get_handle_at(index):
    return sys.modules["ray"].handles[index]


class FakeRay:
    exceptions = SimpleNamespace(RayError=RayError)

    def __init__(self):
        self.handles, self.calls = [], []
        self.is_stalled = lambda name: False

    def is_initialized(self):
        return True

    def remote(self, **_):
        def start(actor_class, *arguments):
            self.handles.append(Handle(actor_class(*copy_by_pickling(arguments))))
            return self.handles[-1]

        return lambda actor_class: SimpleNamespace(remote=lambda *arguments: start(actor_class, *arguments))

    def wait(self, calls, num_returns=1, timeout=None):
        runnable = [call for call in self.calls if call in calls and not self.is_stalled(call.handle.instance.name)]
        for call in runnable[:num_returns] if timeout else ():
            call.run()
        self.calls = [call for call in self.calls if not call.is_done]
        return [call for call in calls if call.is_done], None

    def get(self, call):
        call.run()
        if not hasattr(call, "result"):
            raise RayError("The actor died unexpectedly.")
        return call.result

    def kill(self, handle):
        handle.is_alive = False
        handle.instance.close()

    def get_handle(self, name):
        (match,) = (handle for handle in self.handles if handle.is_alive and handle.instance.name == name)
        return match

    def get_role(self, name):
        return self.get_handle(name).instance.target


@contextmanager
def use_fake_ray():
    fake, real = FakeRay(), sys.modules.get("ray")
    sys.modules["ray"] = fake
    try:
        with patch("sys.path", list(sys.path)):
            yield fake
    finally:
        del sys.modules["ray"]
        sys.modules.update({"ray": real} if real else {})
