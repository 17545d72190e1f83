"""A stamp in each library says what it was built from, so a mismatch is refused before loading."""

import hashlib
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import paddle

from fastdeploy_ops._build.seal import has_valid_seal
from fastdeploy_ops._build.sources import SOURCE_ROOT, all_files
from fastdeploy_ops._build.target import Target, local_architectures, runs_on
from fastdeploy_ops._errors import BuildError

_MARKER = "fastdeploy-ops stamp v1 "


def expected_stamp() -> dict[str, str]:
    digest = hashlib.sha256()
    for path in all_files():
        digest.update(f"{path.relative_to(SOURCE_ROOT)}\0".encode() + path.read_bytes())
    flavour = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU"
    return {
        "Paddle": f"{paddle.__version__} ({flavour}, {paddle.version.commit[:8]})",
        "Python": f"{sys.version_info.major}.{sys.version_info.minor} ({platform.machine()})",
        "sources": digest.hexdigest()[:16],
    }


def stamp_source(target: Target) -> str:
    built = {"architectures": target.architectures, "compilers": target.compiler_names()}
    literal = json.dumps(_MARKER + json.dumps(expected_stamp() | built))
    return f"__attribute__((used)) static const char kStamp[] = {literal};\n"


def check_stamp(library: Path) -> dict[str, Any]:
    """Return the stamp of a library that fits."""
    rebuild = "Build it again with `python setup_ops.py`."
    try:
        image = library.read_bytes()
    except OSError as error:
        raise BuildError(f"Cannot read the op library {library}: {error.strerror}.") from None
    damaged = BuildError(
        f"{library} is damaged or was changed, or is not a fastdeploy-ops library. {rebuild}"
    )
    found = re.search(re.escape(_MARKER.encode()) + rb"(\{[ -~]*\})\0", image)
    try:
        stamp: dict[str, Any] = json.loads(found[1] if found else "")
    except ValueError:
        raise damaged from None
    for name, expected in expected_stamp().items():
        if stamp.get(name) != expected:
            raise BuildError(
                f"{library} was built for {name} {stamp.get(name)}, but this install has {expected}. "
                f"{rebuild}"
            )
    # Loading a damaged library can kill the process.
    if not has_valid_seal(image):
        raise damaged
    return stamp


def check_architectures(library: Path) -> None:
    """Refuse a library that has no code for one of this machine's GPUs."""
    built = check_stamp(library)["architectures"]
    for gpu in local_architectures():
        if not runs_on(built, gpu):
            made_for = " and ".join(f"sm_{name}" for name in built) or "the CPU alone"
            raise BuildError(
                f"{library} was built for {made_for}, but this machine has an sm_{gpu} GPU. "
                f"Build it again with `FD_BUILDING_ARCS='[{gpu}]' python setup_ops.py`."
            )
