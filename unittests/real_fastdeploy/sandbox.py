"""The sandbox runs a program beside a checkout. FastDeploy listens everywhere, so it gets only loopback."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fastdeploy_ops._library import declarations
from unittests.support.processes import ROOT

TIMEOUT_SECONDS = 900
# With process ids, queues and shared memory of its own, nothing outlives the program either.
_NAMESPACES = "--net", "--ipc", "--pid", "--mount", "--mount-proc", "--fork", "--kill-child"
_SETUP = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && "$@"'
_OFFLINE = {"DO_NOT_TRACK": "1", "TRACES_ENABLE": "false", "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
# The models are tiny, and a server has several busy processes.
_DEFAULTS = {"FASTDEPLOY_OPS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_INHERITED = (
    "FASTDEPLOY_OPS_CACHE",
    "FASTDEPLOY_OPS_LIBRARY",
    "FASTDEPLOY_OPS_NUM_THREADS",
    "FASTDEPLOY_OPS_TEST_RECORD",
)


def server_python():
    return os.environ.get("FASTDEPLOY_PYTHON") or sys.executable


@functools.cache
def _work_area():
    """The folder stays, with every server's logs, only if FASTDEPLOY_TEST_LOGS names it."""
    if kept := os.environ.get("FASTDEPLOY_TEST_LOGS"):
        return Path(kept).resolve()
    folder = tempfile.mkdtemp(prefix="fastdeploy-tests-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def new_folder(name):
    _work_area().mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=_work_area()))


def run_in_sandbox(checkout, folder, words, variables):
    """Run Python with these arguments in the folder. Return its status, or None if it took too long."""
    declarations()  # A first build must not count as the server's time.
    paths = Path(__file__).with_name("startup"), ROOT, checkout.folder
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FASTDEPLOY_OPS", "FD_", "PYTEST_")) or name.startswith(_INHERITED)
    }
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", *as_root, *_NAMESPACES, "sh", "-c", _SETUP, "sh", server_python(), *map(str, words)]
    with (folder / "output.txt").open("w") as output:
        try:
            return subprocess.run(
                command,
                cwd=folder,
                env=_DEFAULTS | environment | _OFFLINE | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=TIMEOUT_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            return None


def last_words(folder, lines=15):
    """Return the end of the program's output, and of each of FastDeploy's logs that shows an error."""
    texts = {path: path.read_text(errors="replace") for path in folder.glob("log/**/*") if path.is_file()}
    texts = {path: text for path, text in texts.items() if "Traceback" in text or "error: " in text}
    texts[folder / "output.txt"] = (folder / "output.txt").read_text(errors="replace")
    return "\n".join(f"== {path}\n" + "\n".join(text.splitlines()[-lines:]) for path, text in texts.items())
