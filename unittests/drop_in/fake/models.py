"""FastDeploy loads its plugins once its models are imported. From 2.4 on, only those that are listed."""

import os
from importlib.metadata import entry_points

from fastdeploy import RELEASE

_listed = os.environ.get("FD_PLUGINS")
for _plugin in entry_points(group="fastdeploy.model_register_plugins"):
    if RELEASE == "2.3" if _listed is None else _plugin.name in _listed.split(","):
        _plugin.load()()
