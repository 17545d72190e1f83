import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import paddle

from fastdeploy_ops import BuildError
from fastdeploy_ops._build import cache, objects, sources, stamp
from fastdeploy_ops._build.flags import compile_command, uses_paddle
from fastdeploy_ops._build.library import LIBRARY_NAME, build_library, file_name
from fastdeploy_ops._build.parts import CORE, families_of_ops, sources_of, with_needs
from fastdeploy_ops._build.seal import is_intact, seal
from fastdeploy_ops._build.sources import SOURCE_ROOT
from fastdeploy_ops._build.target import Target, find_target, parse_architectures
from fastdeploy_ops._build.work_area import WORK_PREFIX, open_work_area
from fastdeploy_ops._drop_in import prebuild
from fastdeploy_ops._library import declarations
from unittests.support.processes import ROOT, ProcessCase, whole_library

NVCC_VARIABLES = "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN", "PTXAS_FLAGS"
CXX_VARIABLES = "CPATH", "CPLUS_INCLUDE_PATH", "COMPILER_PATH"
LINK_VARIABLES = "LDFLAGS", "LIBRARY_PATH", "LD_RUN_PATH"


def cached_core(target):
    return cache.CachedBuild(target).parts([CORE])[0]


class BuildCase(ProcessCase):
    @contextlib.contextmanager
    def shell(self, **variables):
        """Act as a user whose current folder is the test's, and who has set these variables."""
        before = Path.cwd()
        os.chdir(self.folder)
        try:
            with mock.patch.dict(os.environ, variables):
                yield
        finally:
            os.chdir(before)

    def compiler(self, version="1.0", action='echo "error: out of luck"; exit 1'):
        """Write a compiler that gives its version, and does `action` for anything else."""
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
            mock.patch.object(cache, "build_parts", self.pretend_to_compile),
        ):
            patch.start()
            self.addCleanup(patch.stop)

    def pretend_to_compile(self, target, names, objects, folder):
        self.builds += len(names)
        time.sleep(0.05)
        for path in (folder / file_name(name) for name in names):
            path.write_bytes(b"machine code")
            seal(path)

    def test_only_the_missing_parts_are_built(self):
        build = cache.CachedBuild(self.target)
        build.parts(with_needs("sampling"))
        self.assertEqual(self.builds, 3)
        build.parts(with_needs("speculative"))
        self.assertEqual(self.builds, 4)

    def test_racing_callers_build_once(self):
        with ThreadPoolExecutor(4) as pool:
            paths = set(pool.map(cached_core, [self.target] * 4))
        self.assertEqual((len(paths), self.builds), (1, 1))

    def test_damage_heals(self):
        path = cached_core(self.target)
        whole = path.read_bytes()
        for builds, damaged in enumerate((whole[:7], b"\0" + whole[1:], whole[:-1], b""), 2):
            path.write_bytes(damaged)
            self.assertEqual(cached_core(self.target).read_bytes(), whole)
            self.assertEqual(self.builds, builds)

    def test_interrupted_build_heals(self):
        def interrupt(target, names, objects, folder):
            (folder / f"{WORK_PREFIX}left").mkdir()
            raise KeyboardInterrupt

        with mock.patch.object(cache, "build_parts", interrupt), self.assertRaises(KeyboardInterrupt):
            cached_core(self.target)
        path = cached_core(self.target)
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
        paths = {cached_core(target) for target in targets}
        with mock.patch.object(paddle, "__version__", "9.9"):
            paths.add(cached_core(self.target))
        with mock.patch.object(stamp, "all_files", return_value=stamp.all_files()[1:]):
            paths.add(cached_core(self.target))
        with mock.patch.dict(os.environ, CXXFLAGS="-g"):
            paths.add(cached_core(self.target))
        paths.add(cached_core(Target(shutil.copy(cxx, self.folder / "wrapper"))))
        self.assertEqual(len(paths), 8)

    def test_the_tools_variables_are_in_the_key(self):
        target = Target(self.target.cxx, self.compiler("2.0"), ("90",))
        names = *NVCC_VARIABLES, *CXX_VARIABLES, *LINK_VARIABLES
        paths = set()
        for name in names:
            for value in ("one", "other"):
                with self.shell(**{name: value}):
                    paths.add(cached_core(target))
        self.assertEqual(len(paths - {cached_core(target)}), 2 * len(names))

    def test_the_folder_is_absolute(self):
        for variables, expected in (
            ({"XDG_CACHE_HOME": "my cache"}, "my cache/fastdeploy-ops"),
            ({"XDG_CACHE_HOME": "~/xdg"}, "home/xdg/fastdeploy-ops"),
            ({"XDG_CACHE_HOME": " "}, "home/.cache/fastdeploy-ops"),
            ({"XDG_CACHE_HOME": "", "HOME": "relative"}, "relative/.cache/fastdeploy-ops"),
            ({"FASTDEPLOY_OPS_CACHE": "./ops"}, "ops"),
        ):
            with self.shell(**{"HOME": f"{self.folder}/home", "FASTDEPLOY_OPS_CACHE": ""} | variables):
                self.assertEqual(cache.cache_root(), self.folder / expected)
        with self.shell(FASTDEPLOY_OPS_CACHE="~no-such-user/ops"):
            self.assertRaisesRegex(BuildError, "FASTDEPLOY_OPS_CACHE: .*no-such-user", cache.cache_root)

    def test_unusable_folder_is_named(self):
        self.write("cache", "a file in the way")
        with self.assertRaisesRegex(BuildError, "FASTDEPLOY_OPS_CACHE"):
            cached_core(self.target)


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
        # It notes the unit's sources, and copies their list to the object.
        action = f"shift $(($# - 3)); cat $1 >>{self.folder}/compiled; cp $1 $3"
        self.target = Target(self.compiler(action=action), self.compiler("2.0", action), ("90",))

    def compiled(self, target=None):
        record, target = self.write("compiled", ""), target or self.target
        with open_work_area(self.folder) as area:
            objects.compile_missing(
                target, objects.plan_units(target, sources.compiled_files(), self.objects), area
            )
        return sorted(re.findall(r'"(.*)"', record.read_text()))

    def edit(self, name):
        with (self.root / name).open("a") as file:
            file.write("// An edit.\n")

    def test_only_what_changed_is_compiled(self):
        self.assertEqual(len(self.compiled()), len(sources.compiled_files()))
        self.assertEqual(self.compiled(), [])
        self.edit("sampling/gumbel_max.cuh")
        self.assertEqual(self.compiled(), ["sampling/seeded_gpu.cu"])
        self.edit("model/norm.h")
        self.assertEqual(
            {Path(name).parent.name for name in self.compiled()}, {"gemm", "model", "quantization", "routing"}
        )
        next(self.objects.glob("gemm-int4_kernels-*")).write_bytes(bytes(100))
        self.assertEqual(self.compiled(), ["gemm/int4_kernels.cu"])

    def test_the_small_files_of_a_folder_are_one_unit(self):
        files = [
            self.root / "gemm" / name for name in ("gemm.cu", "int4_kernels.cu", "linear.cu", "rows_host.cc")
        ]
        units = objects.plan_units(self.target, files, self.objects)
        self.assertEqual([unit.sources for unit in units], [files[::2], files[1:2], files[3:]])

    def test_builds_share_what_their_differences_do_not_reach(self):
        self.compiled()
        with mock.patch.object(paddle, "__version__", "9.9"):
            self.assertEqual({Path(name).parent.name for name in self.compiled()}, {"binding"})
        older = Target(self.target.cxx, self.target.nvcc, ("80",))
        self.assertEqual({Path(name).suffix for name in self.compiled(older)}, {".cu"})

    def test_a_variable_changes_the_keys_of_the_objects_that_it_reaches(self):
        files = [self.root / "binding/module.cc", self.root / "model/norm.cu"]

        def keys(**variables):
            with self.shell(**variables):
                return [unit.object for unit in objects.plan_units(self.target, files, self.objects)]

        for names, expected in (
            (NVCC_VARIABLES, [False, True]),
            (CXX_VARIABLES, [True, True]),
            (LINK_VARIABLES, [False, False]),
        ):
            for name in names:
                pairs = zip(keys(**{name: "one"}), keys(**{name: "other"}), strict=True)
                self.assertEqual([one != other for one, other in pairs], expected, name)
        self.assertEqual(keys(CPATH="include:"), keys(CPATH=f"{self.folder}/include"))
        self.assertEqual(keys(CPATH=":", NVCC_APPEND_FLAGS=" "), keys(CPATH="", NVCC_APPEND_FLAGS=""))

    def test_an_edit_during_the_build_is_not_cached(self):
        target = Target(self.compiler("3.0", "shift $(($# - 3)); cp $1 $3; echo >>runtime/types.h"))
        self.assertRaisesRegex(BuildError, "changed during the build", self.compiled, target)
        self.assertEqual(list(self.objects.iterdir()), [])

    def test_flags_go_by_folder_and_headers(self):
        def flags(name):
            return set(compile_command(Target("g++", "nvcc", ("80", "90")), self.root / name))

        portable = {"-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"}
        self.assertLess(
            portable | {"--fmad=false", "-gencode=arch=compute_90,code=sm_90a"}, flags("sampling/seeded.cu")
        )
        self.assertLess(
            portable | {"--fmad=true", "-gencode=arch=compute_90a,code=sm_90a"}, flags("gemm/int4_kernels.cu")
        )
        self.assertIn("-gencode=arch=compute_90,code=sm_90a", flags("gemm/gemm.cu"))
        self.assertIn("-ffp-contract=off", flags("sampling/seeded_host.cc"))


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
        with self.assertRaisesRegex(BuildError, r"(?s)error: out of luck.*out/fastdeploy_ops_native\.log"):
            build_library(
                Target(self.compiler()), sources.compiled_files(), self.folder, self.folder / "out/ops.so"
            )
        self.assertEqual(
            [path.name for path in (self.folder / "out").iterdir()], ["fastdeploy_ops_native.log"]
        )

    def test_architecture_lists(self):
        for text in ("[80, 90]", "80,90", '["80","90"]', " 80 90\n", "80;90"):
            self.assertEqual(parse_architectures(text), ["80", "90"])
        self.assertEqual(parse_architectures("[90a, 100]"), ["90a", "100"])
        for text in ("9.0", "hopper", "[70]"):
            with self.assertRaisesRegex(BuildError, "FD_BUILDING_ARCS"):
                parse_architectures(text)


class TestOddPaths(BuildCase):
    """The real tools build one small source."""

    def setUp(self):
        super().setUp()
        self.write("my headers/answer.h", "#define ANSWER 42\n")
        self.source = self.write("model/small.cu", "#include <answer.h>\nint Answer() { return ANSWER; }\n")
        (self.folder / "my tools").mkdir()
        (self.folder / "my tools/g++").symlink_to(find_target().cxx)
        self.variables = {
            "FASTDEPLOY_OPS_CACHE": "",
            "XDG_CACHE_HOME": 'my cache, "$x"',
            "CXX": "my tools/g++",
            "CPATH": "my headers:",
            "TMPDIR": "missing",
            "LDSHARED": "",
        }

    def test_a_library_links(self):
        with self.shell(**self.variables), mock.patch.object(cache, "compiled_files", lambda: [self.source]):
            built = cache.CachedBuild(Target(find_target().cxx)).whole()
        self.assertTrue(is_intact(built))
        self.assertEqual(built.parents[3], self.folder / self.variables["XDG_CACHE_HOME"])

    @unittest.skipUnless(shutil.which("nvcc"), "there is no nvcc")
    def test_nvcc_compiles(self):
        with self.shell(FD_BUILDING_ARCS="80"):
            (self.folder / "my cuda").symlink_to(find_target(force_cuda=True).cuda_home)
        with self.shell(**self.variables, FD_BUILDING_ARCS="80", CUDA_HOME="my cuda"):
            target, folder = find_target(force_cuda=True), cache.objects_folder()
            folder.mkdir(parents=True)
            [unit] = objects.plan_units(target, [self.source], folder)
            with open_work_area(folder) as area:
                objects.compile_missing(target, [unit], area)
        self.assertTrue(is_intact(unit.object))

    def test_an_open_quote_in_the_flags_is_named(self):
        with self.shell(CXXFLAGS="-I'my headers"), self.assertRaisesRegex(BuildError, "CXXFLAGS: expected"):
            compile_command(Target("g++"), self.source)


class TestParts(BuildCase):
    @unittest.skipUnless(shutil.which("nvcc"), "there is no nvcc")
    def test_no_name_means_two_things(self):
        """The linker would silently take one for the other, in a library that has both families."""
        headers = [path for path in sources.all_files() if path.suffix in (".h", ".cuh")]
        text = "".join(f'#include "{path}"\n' for path in headers if not uses_paddle(path))
        with self.shell(FD_BUILDING_ARCS="90"):
            command = compile_command(find_target(force_cuda=True), source := self.write("all.cu", text))
        command += ["-c", source, "-o", self.folder / "all.o"]
        result = subprocess.run(command, cwd=SOURCE_ROOT, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_the_sources_name_each_ops_family(self):
        self.assertEqual(
            families_of_ops(), {form["name"]: form["family"] for form in declarations().values()}
        )

    def test_a_part_needs_those_whose_headers_it_reaches(self):
        self.assertEqual(with_needs("routing"), (CORE, "model", "routing"))
        self.assertEqual(with_needs("gemm/int4"), (CORE, "model", "quantization", "gemm", "gemm/int4"))

    def test_a_call_builds_and_loads_only_its_family(self):
        """The cache has been moved, too. Its objects spare the test the compiler."""
        whole_library()
        program = """
            import re, paddle, fastdeploy_ops as ops
            paddle.set_device("cpu")
            print(ops.gated_silu(paddle.to_tensor([[0.0, 50.0, 3.0, 2.0]])).tolist())
            print(sorted(set(re.findall(r"fastdeploy_ops_(\\w+)\\.so", open("/proc/self/maps").read()))))
        """
        folder = self.folder / "cache"
        folder.mkdir()
        (folder / "objects").symlink_to(cache.objects_folder())
        for place in (folder, self.folder / "moved"):
            folder = folder.rename(place)
            output = self.python(
                self.write("call.py", program), FASTDEPLOY_OPS_LIBRARY="", FASTDEPLOY_OPS_CACHE=str(folder)
            )
            self.assertIn("[[0.0, 100.0]]\n['model', 'native']\n", output)
            self.assertEqual(len(list(folder.glob("paddle-*/*.so"))), 2)

    def test_later_families_and_static_graphs_print_nothing(self):
        declarations()
        program = """
            import paddle, fastdeploy_ops as ops
            paddle.set_device("cpu")
            x = paddle.to_tensor([[0.0, 50.0, 3.0, 2.0]])
            ops.gated_silu(x), ops.fused_linear(x, x)
            def gate(x):
                return ops.gated_silu(x)
            def square(x):
                return ops.fused_linear(x, x)
            for function in (gate, square):
                print(paddle.jit.to_static(function, full_graph=True)(x).tolist())
        """
        output = self.python(self.write("calls.py", program), FASTDEPLOY_OPS_LIBRARY="")
        self.assertIn("[[0.0, 100.0]]\n[[2513.0]]", output)
        self.assertNotIn("registered", output)

    def test_the_plugin_knows_the_formats_of_a_configuration(self):
        def formats(name, model=None, backend="", **fields):
            quantization = name and SimpleNamespace(name=lambda: name, **fields)
            with mock.patch.dict("os.environ", FD_ATTENTION_BACKEND=backend):
                return prebuild.formats_of(SimpleNamespace(quant_config=quantization, model_config=model))

        mixed = {"dense_quant_type": "wint8", "moe_quant_type": "wint4", "kv_cache_quant_type": "int8"}
        cache_alone = dict.fromkeys(mixed) | {"kv_cache_quant_type": "block_wise_fp8"}
        found = [
            (formats(None), {"gemm/columns"}),
            (formats(None, SimpleNamespace(vision_config={})), {"gemm/columns", "attention/ragged"}),
            (formats(None, backend="MLA_ATTN"), {"gemm/columns", "attention/ragged", "attention/latent"}),
            (formats("wint8"), {"gemm/int8", "gemm/columns"}),
            (formats("w4a8"), {"gemm/columns"}),
            (formats("block_wise_fp8"), {"gemm/fp8", "gemm/columns"}),
            (
                formats("mix_quant", **mixed),
                {"gemm/int8", "gemm/int4", "gemm/columns", "attention/integer_cache"},
            ),
            (formats("mix_quant", **cache_alone), {"gemm/columns", "attention/fp8_cache"}),
        ]
        for got, expected in found:
            self.assertEqual(got, expected | {"gemm/chain"})
            self.assertTrue(all(map(sources_of, got)))

    def test_a_runner_gets_its_formats_before_its_model(self):
        events = []

        class GPUModelRunner:
            fd_config = SimpleNamespace(quant_config=SimpleNamespace(name=lambda: "wint4"), model_config=None)

            def load_model(self):
                events.append("model")

        prebuild.load_formats_with_model(SimpleNamespace(GPUModelRunner=GPUModelRunner))
        with mock.patch.object(prebuild, "load_formats", events.append):
            GPUModelRunner().load_model()
        self.assertEqual(events, [{"gemm/int4", "gemm/columns", "gemm/chain"}, "model"])


class TestPrebuilt(BuildCase):
    def test_a_zeroed_stretch_gives_one_message(self):
        image = bytearray(whole_library().read_bytes())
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
        image, path = whole_library().read_bytes(), self.folder / "copy.so"
        with self.assertRaisesRegex(BuildError, "Cannot read"):
            stamp.check_stamp(path)
        zeroed = (
            image[:at] + bytes(4096) + image[at + 4096 :] for at in range(0, len(image), len(image) // 9)
        )
        for damaged in (b"", b"text", image[:-100], *(copy for copy in zeroed if copy != image)):
            path.write_bytes(damaged)
            with self.assertRaisesRegex(BuildError, "damaged"):
                stamp.check_stamp(path)
        path.write_bytes(image)
        stamp.check_stamp(path)
        with mock.patch.object(paddle, "__version__", "9.9"), self.assertRaisesRegex(BuildError, "has 9.9"):
            stamp.check_stamp(path)
