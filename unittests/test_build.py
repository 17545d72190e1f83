import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import paddle

from fastdeploy_ops import BuildError
from fastdeploy_ops._build import cache, stamp
from fastdeploy_ops._build.compile import WORK_PREFIX, compile_library
from fastdeploy_ops._build.target import Target, parse_architectures
from fastdeploy_ops._library import library
from unittests.processes import ProcessCase


class BuildCase(ProcessCase):
    def compiler(self, version="1.0"):
        """A compiler that gives its version and fails at everything else."""
        script = f"""\
            #!/bin/sh
            case $1 in
                --version) echo {version};;
                -dump*) echo 12.2.0;;
                *) echo "error: out of luck"; exit 1;;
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
            mock.patch.object(cache, "compile_library", self.pretend_to_compile),
        ):
            patch.start()
            self.addCleanup(patch.stop)

    def pretend_to_compile(self, target, path):
        self.builds += 1
        time.sleep(0.05)
        path.write_bytes(b"machine code")

    def test_racing_callers_build_once(self):
        with ThreadPoolExecutor(4) as pool:
            paths = set(pool.map(cache.cached_library, [self.target] * 4))
        self.assertEqual((len(paths), self.builds), (1, 1))

    def test_damage_heals(self):
        path = cache.cached_library(self.target)
        checksum = path.with_suffix(".sha256")
        damages = (
            lambda: path.write_bytes(b"machine"),
            path.unlink,
            checksum.unlink,
            lambda: checksum.write_bytes(b"\xff"),
        )
        for builds, damage in enumerate(damages, 2):
            damage()
            self.assertEqual(cache.cached_library(self.target).read_bytes(), b"machine code")
            self.assertEqual(self.builds, builds)

    def test_interrupted_build_heals(self):
        def interrupt(target, path):
            (path.parent / f"{WORK_PREFIX}left").mkdir()
            raise KeyboardInterrupt

        with mock.patch.object(cache, "compile_library", interrupt), self.assertRaises(KeyboardInterrupt):
            cache.cached_library(self.target)
        path = cache.cached_library(self.target)
        self.assertEqual(path.read_bytes(), b"machine code")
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
        self.assertEqual(len(paths), 6)

    def test_unusable_folder_is_named(self):
        self.write("cache", "a file in the way")
        with self.assertRaisesRegex(BuildError, "FASTDEPLOY_OPS_CACHE"):
            cache.cached_library(self.target)


class TestCompilers(BuildCase):
    def test_missing_compiler_gives_one_message(self):
        variables = {"CXX": "no-such-compiler", "FASTDEPLOY_OPS_LIBRARY": ""}
        output = self.python("-m", "fastdeploy_ops", "demo", status=1, **variables)
        self.assertEqual(output.count("needs a C++17 compiler, and 'no-such-compiler' was not found"), 1)
        self.assertNotIn("Traceback", output)

    def test_failed_compile_shows_the_error_and_keeps_the_log(self):
        with self.assertRaisesRegex(BuildError, r"(?s)error: out of luck.*out/ops\.log"):
            compile_library(Target(self.compiler()), self.folder / "out/ops.so")
        self.assertEqual([path.name for path in (self.folder / "out").iterdir()], ["ops.log"])

    def test_architecture_lists(self):
        for text in ("[80, 90]", "80,90", '["80","90"]', " 80 90\n", "80;90"):
            self.assertEqual(parse_architectures(text), ["80", "90"])
        self.assertEqual(parse_architectures("[90a, 100]"), ["90a", "100"])
        for text in ("9.0", "hopper", "[70]"):
            with self.assertRaisesRegex(BuildError, "FD_BUILDING_ARCS"):
                parse_architectures(text)


class TestPrebuilt(BuildCase):
    def test_needs_no_compiler(self):
        self.assertIn(
            "ok", self.python("-m", "fastdeploy_ops", "demo", "--vocab", "99", CXX="no-such-compiler")
        )

    def test_misfits_are_refused_before_loading(self):
        image, path = Path(library().__file__).read_bytes(), self.folder / "copy.so"
        with self.assertRaisesRegex(BuildError, "Cannot read"):
            stamp.check_stamp(path)
        for damaged in (b"", b"text", image[:-100]):
            path.write_bytes(damaged)
            with self.assertRaisesRegex(BuildError, "damaged"):
                stamp.check_stamp(path)
        path.write_bytes(image)
        stamp.check_stamp(path)
        with mock.patch.object(paddle, "__version__", "9.9"), self.assertRaisesRegex(BuildError, "has 9.9"):
            stamp.check_stamp(path)
