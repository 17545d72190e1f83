import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import paddle

from fastdeploy_ops import BuildError
from fastdeploy_ops._build import cache, objects, sources, stamp
from fastdeploy_ops._build.flags import compile_command
from fastdeploy_ops._build.library import LIBRARY_NAME, build_library
from fastdeploy_ops._build.seal import is_intact, seal
from fastdeploy_ops._build.sources import SOURCE_ROOT
from fastdeploy_ops._build.target import Target, parse_architectures
from fastdeploy_ops._build.work_area import WORK_PREFIX, open_work_area
from fastdeploy_ops._library import library
from unittests.support.processes import ROOT, ProcessCase


class BuildCase(ProcessCase):
    def compiler(self, version="1.0", action='echo "error: out of luck"; exit 1'):
        """A compiler that gives its version, and does `action` for anything else."""
        script = f"""\
            #!/bin/sh
            case $1 in
                --version) echo {version};;
                *) {action};;
            esac
        """
        path = self.write(f"{version}/g++", script)
        path.chmod(0o755)
        return str(path)


class TestCache(BuildCase):
    def setUp(self):
        super().setUp()
        self.builds = 0
        self.target = Target(self.compiler())
        for patch in (
            mock.patch.dict(os.environ, FASTDEPLOY_OPS_CACHE=str(self.folder / "cache")),
            mock.patch.object(cache, "build_library", self.pretend_to_compile),
        ):
            patch.start()
            self.addCleanup(patch.stop)

    def pretend_to_compile(self, target, sources, objects, path):
        self.builds += 1
        time.sleep(0.05)
        path.write_bytes(b"machine code")
        seal(path)

    def test_racing_callers_build_once(self):
        with ThreadPoolExecutor(4) as pool:
            paths = set(pool.map(cache.cached_library, [self.target] * 4))
        self.assertEqual((len(paths), self.builds), (1, 1))

    def test_damage_heals(self):
        path = cache.cached_library(self.target)
        whole = path.read_bytes()
        for builds, damaged in enumerate((whole[:7], b"\0" + whole[1:], whole[:-1], b""), 2):
            path.write_bytes(damaged)
            self.assertEqual(cache.cached_library(self.target).read_bytes(), whole)
            self.assertEqual(self.builds, builds)

    def test_interrupted_build_heals(self):
        def interrupt(target, sources, objects, path):
            (path.parent / f"{WORK_PREFIX}left").mkdir()
            raise KeyboardInterrupt

        with mock.patch.object(cache, "build_library", interrupt), self.assertRaises(KeyboardInterrupt):
            cache.cached_library(self.target)
        path = cache.cached_library(self.target)
        self.assertTrue(is_intact(path))
        self.assertEqual(list(path.parent.glob(f"{WORK_PREFIX}*")), [])

    def test_each_ingredient_is_in_the_key(self):
        cxx = self.target.cxx
        targets = (
            self.target,
            Target(self.compiler("2.0")),
            Target(cxx, cxx, ("80",)),
            Target(cxx, cxx, ("90",)),
        )
        paths = {cache.cached_library(target) for target in targets}
        with mock.patch.object(paddle, "__version__", "9.9"):
            paths.add(cache.cached_library(self.target))
        with mock.patch.object(stamp, "all_files", return_value=stamp.all_files()[1:]):
            paths.add(cache.cached_library(self.target))
        with mock.patch.dict(os.environ, CXXFLAGS="-g"):
            paths.add(cache.cached_library(self.target))
        self.assertEqual(len(paths), 7)

    def test_unusable_folder_is_named(self):
        self.write("cache", "a file in the way")
        with self.assertRaisesRegex(BuildError, "FASTDEPLOY_OPS_CACHE"):
            cache.cached_library(self.target)


class TestObjects(BuildCase):
    def setUp(self):
        super().setUp()
        self.root = Path(shutil.copytree(SOURCE_ROOT, self.folder / "custom_ops"))
        self.objects = self.folder / "objects"
        self.objects.mkdir()
        for patch in (
            mock.patch.object(module, "SOURCE_ROOT", self.root) for module in (sources, objects, stamp)
        ):
            patch.start()
            self.addCleanup(patch.stop)
        # It notes the source, and copies that to the object.
        action = f"shift $(($# - 3)); echo $1 >>{self.folder}/compiled; cp $1 $3"
        self.target = Target(self.compiler(action=action), self.compiler("2.0", action), ("90",))

    def compiled(self, target=None):
        record, target = self.write("compiled", ""), target or self.target
        with open_work_area(self.folder) as area:
            objects.compile_missing(
                target, objects.plan_units(target, sources.compiled_files(), self.objects), area
            )
        return sorted(str(Path(line).relative_to(self.root)) for line in record.read_text().split())

    def edit(self, name):
        with (self.root / name).open("a") as file:
            file.write("// An edit.\n")

    def test_only_what_changed_is_compiled(self):
        self.assertEqual(len(self.compiled()), len(sources.compiled_files()))
        self.assertEqual(self.compiled(), [])
        self.edit("sampling/gumbel_max.cuh")
        self.assertEqual(self.compiled(), ["sampling/seeded_gpu.cu"])
        self.edit("model/norm.h")
        self.assertEqual(self.compiled(), ["model/linear.cu", "model/norm.cu", "quantization/norm_quant.cu"])
        next(self.objects.glob("model-rows-*")).write_bytes(bytes(100))
        self.assertEqual(self.compiled(), ["model/rows.cu"])

    def test_builds_share_what_their_differences_do_not_reach(self):
        self.compiled()
        with mock.patch.object(paddle, "__version__", "9.9"):
            self.assertEqual({Path(name).parent.name for name in self.compiled()}, {"binding"})
        older = Target(self.target.cxx, self.target.nvcc, ("80",))
        self.assertEqual({Path(name).suffix for name in self.compiled(older)}, {".cu"})

    def test_an_edit_during_the_build_is_not_cached(self):
        target = Target(self.compiler("3.0", "shift $(($# - 3)); cp $1 $3; echo >>$1"))
        self.assertRaisesRegex(BuildError, "changed during the build", self.compiled, target)
        self.assertEqual(list(self.objects.iterdir()), [])

    def test_flags_go_by_folder(self):
        def flags(name):
            return set(compile_command(Target("g++", "nvcc", ("80", "90")), SOURCE_ROOT / name))

        portable = {"-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"}
        self.assertLess(
            portable | {"--fmad=false", "-gencode=arch=compute_90,code=sm_90a"}, flags("sampling/a.cu")
        )
        self.assertLess(
            portable | {"--fmad=true", "-gencode=arch=compute_90a,code=sm_90a"}, flags("attention/a.cu")
        )
        self.assertIn("-ffp-contract=off", flags("sampling/a.cc"))


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


class TestCompilers(BuildCase):
    def wait_until(self, holds):
        deadline = time.monotonic() + 60
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)

    def test_a_killed_build_leaves_no_compiler_running(self):
        for ending in (signal.SIGKILL, signal.SIGINT):
            pids = self.write("pids", "")
            # As with nvcc, the work happens in a child of the compiler.
            compiler = self.compiler(action=f"sleep 300 & echo $$ $! >>{pids}; wait")
            variables = {"CXX": compiler, "FASTDEPLOY_OPS_CACHE": str(self.folder), "MAX_JOBS": "2"}
            command = [sys.executable, ROOT / "setup_ops.py"]
            with subprocess.Popen(
                command,
                env=self.environment(**variables),
                stderr=subprocess.DEVNULL,
                preexec_fn=lambda: signal.signal(
                    signal.SIGINT, signal.SIG_DFL
                ),  # A background job ignores it.
            ) as build:
                self.wait_until(lambda pids=pids: len(pids.read_text().split()) == 4)
                build.send_signal(ending)
                build.wait(60)
            self.wait_until(lambda pids=pids: not any(map(is_running, pids.read_text().split())))

    def test_missing_compiler_gives_one_message(self):
        variables = {"CXX": "no-such-compiler", "FASTDEPLOY_OPS_LIBRARY": ""}
        output = self.python("-m", "fastdeploy_ops", "demo", status=1, **variables)
        self.assertEqual(output.count("needs a C++17 compiler, and 'no-such-compiler' was not found"), 1)
        self.assertNotIn("Traceback", output)

    def test_failed_compile_shows_the_error_and_keeps_the_log(self):
        with self.assertRaisesRegex(BuildError, r"(?s)error: out of luck.*out/ops\.log"):
            build_library(
                Target(self.compiler()), sources.compiled_files(), self.folder, self.folder / "out/ops.so"
            )
        self.assertEqual([path.name for path in (self.folder / "out").iterdir()], ["ops.log"])

    def test_architecture_lists(self):
        for text in ("[80, 90]", "80,90", '["80","90"]', " 80 90\n", "80;90"):
            self.assertEqual(parse_architectures(text), ["80", "90"])
        self.assertEqual(parse_architectures("[90a, 100]"), ["90a", "100"])
        for text in ("9.0", "hopper", "[70]"):
            with self.assertRaisesRegex(BuildError, "FD_BUILDING_ARCS"):
                parse_architectures(text)


class TestPrebuilt(BuildCase):
    def test_a_zeroed_stretch_gives_one_message(self):
        image = bytearray(Path(library().__file__).read_bytes())
        image[1024 : len(image) // 4] = bytes(len(image) // 4 - 1024)
        (self.folder / LIBRARY_NAME).write_bytes(image)
        output = self.python(
            "-m", "fastdeploy_ops", "demo", status=1, FASTDEPLOY_OPS_LIBRARY=str(self.folder)
        )
        self.assertIn("is damaged", output)
        self.assertNotIn("Traceback", output)

    def test_needs_no_compiler(self):
        self.assertIn(
            "ok", self.python("-m", "fastdeploy_ops", "demo", "--vocab", "99", CXX="no-such-compiler")
        )

    def test_misfits_are_refused_before_loading(self):
        image, path = Path(library().__file__).read_bytes(), self.folder / "copy.so"
        with self.assertRaisesRegex(BuildError, "Cannot read"):
            stamp.check_stamp(path)
        zeroed = (
            image[:at] + bytes(4096) + image[at + 4096 :] for at in range(0, len(image), len(image) // 9)
        )
        for damaged in (b"", b"text", image[:-100], *(own for own in zeroed if own != image)):
            path.write_bytes(damaged)
            with self.assertRaisesRegex(BuildError, "damaged"):
                stamp.check_stamp(path)
        path.write_bytes(image)
        stamp.check_stamp(path)
        with mock.patch.object(paddle, "__version__", "9.9"), self.assertRaisesRegex(BuildError, "has 9.9"):
            stamp.check_stamp(path)
