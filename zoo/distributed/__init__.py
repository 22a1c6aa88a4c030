"""What a plugin imports to learn from windows of replay, in one process or on Ray. `__init__.pyi` lists the names.

Each loads on first use, so a plugin's settings and hooks import neither torch nor Ray.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
