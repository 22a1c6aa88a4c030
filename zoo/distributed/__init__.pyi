from .local import Window as Window
from .local import WindowLearner as WindowLearner
from .local import WindowLoop as WindowLoop
from .runner import ClusterRunner as ClusterRunner
from .settings import WindowSettings as WindowSettings
