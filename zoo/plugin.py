"""All that a plugin imports, besides `zoo.nn`. `plugin.pyi` lists the names.

Each loads on first use, so a plugin's settings and hooks don't import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("zoo", __file__)
