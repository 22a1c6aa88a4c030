"""Fast reinforcement-learning agents for Gymnasium. `__init__.pyi` lists the API, which loads on first use."""

import os

import lazy_loader

# ONNX Runtime reads this when it is imported, which torch's exporter also does. Its default sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
