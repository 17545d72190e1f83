"""This module writes the fake as a package named `fastdeploy`, so that other processes can import it too."""

import importlib
import re
import sys
from pathlib import Path

from fastdeploy_ops._drop_in.samplers import masks
from fastdeploy_ops._upstream.modules import NORM_MODULE, OPS_MODULE, OUTPUTS_MODULE, SAMPLERS_MODULE
from unittests.support.processes import ROOT

MODELS_MODULE = "fastdeploy.model_executor.models"
_COPIED = {
    SAMPLERS_MODULE: "samplers.py",
    masks.MODULE: "grammar.py",
    NORM_MODULE: "normalization.py",
    OUTPUTS_MODULE: "output.py",
    MODELS_MODULE: "models.py",
}
_OPS = """
from fastdeploy import RELEASE
from unittests.drop_in.fake.extension import ops_of

globals().update(ops_of(RELEASE))
"""


def write_package(folder, release, extension=True):
    """The modules are copies, since each import of the package must make their classes anew."""
    sources = {module: Path(__file__).with_name(file).read_text() for module, file in _COPIED.items()}
    sources |= {"fastdeploy": f"RELEASE = {release!r}\n", OPS_MODULE: _OPS if extension else ""}
    for module, source in sources.items():
        parts = module.split(".")
        folder.joinpath(*parts).mkdir(parents=True, exist_ok=True)
        for depth in range(1, len(parts)):
            folder.joinpath(*parts[:depth], "__init__.py").touch()
        folder.joinpath(*parts, "__init__.py").write_text(source)


def forget_fastdeploy():
    for name in [name for name in sys.modules if name.split(".")[0] == "fastdeploy"]:
        del sys.modules[name]
    importlib.invalidate_caches()


def write_metadata(folder, version=None):
    """Register the entry point that pyproject.toml declares, in case this checkout is not installed."""
    pattern = r'entry-points\."(.+)"\]\n(\w+) = "(.+)"'
    group, name, target = re.search(pattern, (ROOT / "pyproject.toml").read_text()).groups()
    files = {
        "fastdeploy_ops-0.dist-info/METADATA": "Name: fastdeploy-ops\nVersion: 0\n",
        "fastdeploy_ops-0.dist-info/entry_points.txt": f"[{group}]\n{name} = {target}\n",
    }
    if version:
        files["fastdeploy_gpu-0.dist-info/METADATA"] = f"Name: fastdeploy-gpu\nVersion: {version}\n"
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
