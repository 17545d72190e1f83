"""One run of Paddle's extension builder. It patches setuptools, so it gets a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import paddle
from tqdm import tqdm

from fastdeploy_ops._build.recipe import LIBRARY_NAME, MODULE_NAME, write_recipe
from fastdeploy_ops._build.target import Target
from fastdeploy_ops._errors import BuildError

WORK_PREFIX = ".building-"
_SETUP = Path(__file__).with_name("paddle_setup.py")


def compile_library(target: Target, library: Path) -> None:
    """Build `library`, which appears whole or not at all."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=WORK_PREFIX, dir=library.parent, ignore_cleanup_errors=True) as name:
        work = Path(name)
        recipe = write_recipe(target, work)
        recipe.nvcc_flags.append(f"-ccbin={target.cxx}")
        settings = {**asdict(recipe), "name": MODULE_NAME, "has_cuda": bool(target.nvcc)}
        (work / "recipe.json").write_text(json.dumps(settings))
        shutil.copyfile(_SETUP, work / "setup.py")

        log = library.with_suffix(".log")
        built = work / "out" / LIBRARY_NAME
        if _run_setup(target, work, log, len(recipe.sources)) != 0 or not built.exists():
            lines = log.read_text(errors="replace").splitlines()
            errors = [line for line in lines if "error" in line.lower() and len(line) < 400] or lines[-10:]
            details = "\n".join(errors[:10])
            raise BuildError(f"Compiling fastdeploy-ops for {target} failed:\n{details}\nThe full log is {log}.")
        built.replace(library)
        log.unlink()


def _run_setup(target: Target, work: Path, log: Path, units: int) -> int:
    environment = {**os.environ, "CC": target.cxx, "CXX": target.cxx, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("PADDLE_CUDA_ARCH_LIST", None)
    if target.nvcc:
        environment["CUDA_HOME"] = str(target.cuda_home)
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", "out", "--build-temp", "out"]
    title = f"fastdeploy-ops: compiling for {target}, Paddle {paddle.__version__}"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=work, env=environment, stdout=output, stderr=output) as process,
        tqdm(desc=title, total=units, unit="file") as progress,
    ):
        while True:
            try:
                status = process.wait(timeout=0.5)
            except subprocess.TimeoutExpired:
                progress.update(sum(1 for _ in work.rglob("*.o")) - progress.n)
                continue
            if status == 0:
                progress.update(units - progress.n)
            return status
