"""Each source is compiled once for its contents, headers, compiler, flags and environment."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import paddle
from tqdm import tqdm

from fastdeploy_ops._build.environment import compiler_settings
from fastdeploy_ops._build.flags import compile_command, uses_paddle
from fastdeploy_ops._build.seal import is_intact, seal
from fastdeploy_ops._build.sources import SOURCE_ROOT, with_includes
from fastdeploy_ops._build.stamp import expected_stamp
from fastdeploy_ops._build.target import Target, version_of
from fastdeploy_ops._build.work_area import WorkArea
from fastdeploy_ops._errors import BuildError

_MOST_DEFAULT_JOBS = 16
# These files have large kernels, and compile side by side. For the others, reading the headers takes most of
# the time, so those of a folder are compiled as one.
_LARGE_FILES = ("_gpu.cu", "_sm90.cu", "_kernels.cu")


@dataclass(frozen=True)
class Unit:
    sources: list[Path]
    command: list[str]
    object: Path
    texts: list[bytes]  # These are the sources and the headers of ours that they reach.


def plan_units(target: Target, sources: Sequence[Path], folder: Path) -> list[Unit]:
    """Only the binding depends on Paddle and Python, so builds for several share all other objects."""
    versions = {compiler: version_of(compiler) for compiler in target.compilers}
    stamp = expected_stamp()
    units = []
    for name, group in _grouped(sources):
        command = compile_command(target, group[0])
        texts = _read_texts(group)
        tools = [versions[target.cxx], versions[command[0]]]
        if uses_paddle(group[0]):
            tools += [stamp["Paddle"], stamp["Python"]]
        settings = compiler_settings(with_nvcc=command[0] == target.nvcc)
        tools += [f"{variable}={value}" for variable, value in settings.items()]
        key = hashlib.sha256(repr((name, command, tools, texts)).encode()).hexdigest()[:24]
        units.append(Unit(group, command, folder / f"{name}-{key}.o", texts))
    return units


def _grouped(sources: Sequence[Path]) -> list[tuple[str, list[Path]]]:
    groups = defaultdict(list)
    for source in sources:
        is_small = source.suffix == ".cu" and not source.name.endswith(_LARGE_FILES)
        groups[source.parent, "small" if is_small else source.stem].append(source)
    return [(f"{folder.name}-{name}", group) for (folder, name), group in groups.items()]


def compile_missing(target: Target, units: Sequence[Unit], area: WorkArea) -> None:
    # The largest start first, so that no core is left alone with one at the end.
    missing = [unit for unit in units if not is_intact(unit.object)]
    missing.sort(key=lambda unit: sum(map(len, unit.texts)), reverse=True)
    if not missing:
        return
    pool = ThreadPoolExecutor(_jobs())
    try:
        compiles = [pool.submit(_compile, unit, area) for unit in missing]
        title = f"fastdeploy-ops: compiling for {target}, Paddle {paddle.__version__}"
        for finished in tqdm(as_completed(compiles), title, len(missing), unit="unit"):
            finished.result()
    finally:
        # After a failure or an interrupt, closing the work area kills the compilers that still run.
        pool.shutdown(wait=False, cancel_futures=True)


def _compile(unit: Unit, area: WorkArea) -> None:
    fresh = area.folder / unit.object.name
    merged = fresh.with_suffix(unit.sources[0].suffix)
    names = (os.path.relpath(source, SOURCE_ROOT) for source in unit.sources)
    merged.write_text("".join(f'#include "{name}"\n' for name in names))
    area.run(
        [*unit.command, "-c", area.plain_path / merged.name, "-o", area.plain_path / fresh.name], SOURCE_ROOT
    )
    # The object would otherwise be kept under the key of other contents.
    if _read_texts(unit.sources) != unit.texts:
        raise BuildError(
            f"A source in {unit.sources[0].parent} or a header changed during the build. Run it again."
        )
    seal(fresh)
    fresh.replace(unit.object)


def _read_texts(sources: Sequence[Path]) -> list[bytes]:
    return [path.read_bytes() for path in with_includes(*sources)]


def _jobs() -> int:
    given = os.environ.get("MAX_JOBS", "").strip()
    if not given:
        return min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_JOBS)
    if not given.isdecimal() or int(given) < 1:
        raise BuildError(f"MAX_JOBS: expected a positive integer, got {given!r}.")
    return int(given)
