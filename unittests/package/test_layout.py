"""Which folder may include or import which."""

import ast
import collections
import graphlib
import unittest
from pathlib import Path

import fastdeploy_ops
from fastdeploy_ops._build.sources import all_files, direct_includes
from fastdeploy_ops._library import declarations
from unittests.support.processes import ROOT

BASE = {"runtime", "primitives"}
# What each folder of custom_ops may include, besides itself.
INCLUDES = {
    "runtime": set(),
    "binding": {"runtime"},
    "primitives": {"runtime"},
    "arrays": BASE,
    "step": BASE,
    "speculative": BASE | {"step"},
    "sampling": BASE | {"step"},
    "kv_cache": BASE,
    "attention": BASE | {"kv_cache"},
    "compression": BASE | {"kv_cache", "attention"},
    "model": BASE,
    "vision": BASE,
    "quantization": BASE | {"model"},
    "gemm": BASE | {"model", "quantization"},
    "routing": BASE | {"model"},
    "experts": BASE | {"gemm", "routing"},
}
FAMILIES = INCLUDES.keys() - BASE - {"binding", "arrays"}
# A part of the package imports only those before it.
IMPORT_ORDER = """
    _errors _checks _text_files _paddle_kernels _build _library _transfers _host_ops _dispatch _upstream
    _forms _ops _weight_only _arrays cache presses _drop_in __init__ engine _needle needle _commands __main__
""".split()  # noqa: SIM905
PACKAGE = Path(fastdeploy_ops.__file__).parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, part, *_ = f"{prefix}{alias.name}.".split(".")
                if top == "fastdeploy_ops":
                    yield part if part in IMPORT_ORDER else "__init__"


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fastdeploy_ops"):
            for alias in node.names:
                inner = PACKAGE.parent.joinpath(*node.module.split("."), alias.name)
                is_module = inner.is_dir() or inner.with_suffix(".py").exists()
                yield f"{node.module}.{alias.name}" if is_module else node.module


class TestLayout(unittest.TestCase):
    def test_includes_follow_the_order(self):
        self.assertEqual({path.parent.name for path in all_files()}, INCLUDES.keys())
        for path in all_files():
            folder = path.parent.name
            included = {header.parent.name for header in direct_includes(path)}
            self.assertLessEqual(included, INCLUDES[folder] | {folder}, path)

    def test_only_the_binding_includes_paddle(self):
        users = {path.parent.name for path in all_files() if '#include "paddle/' in path.read_text()}
        self.assertEqual(users, {"binding"})

    def test_imports_follow_the_order(self):
        for path in PACKAGE.rglob("*.py"):
            own = IMPORT_ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
            for part in imported_parts(path):
                self.assertLessEqual(IMPORT_ORDER.index(part), own, f"{path} imports {part}")

    def test_no_modules_import_each_other_in_a_circle(self):
        """Imports for types and inside functions count too, and so do circles among the engine's folders."""
        modules, folders = collections.defaultdict(set), collections.defaultdict(set)
        for path in (
            path for part in ("cache", "presses", "engine") for path in (PACKAGE / part).rglob("*.py")
        ):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
            for imported in imported_modules(path):
                modules[name].add(imported)
                importer, target = (one.split(".")[:3] for one in (name, imported))
                if importer != target and importer[1] == "engine":
                    folders[tuple(importer)].add(tuple(target))
        for graph in (modules, folders):
            self.assertGreater(len([*graphlib.TopologicalSorter(graph).static_order()]), 10)
        scheduler = {
            part[-1] for part in folders["fastdeploy_ops", "engine", "_scheduler"] if part[1] != "cache"
        }
        self.assertEqual(scheduler, {"_outputs", "_sampling"})
        self.assertNotIn(("fastdeploy_ops", "presses"), folders["fastdeploy_ops", "engine", "_runner"])

    def test_each_family_has_its_place_everywhere(self):
        self.assertEqual({form["family"] for form in declarations().values()}, FAMILIES)
        for family in {form["family"] for form in declarations().values() if not form["internal"]}:
            for place in (f"fastdeploy_ops/_ops/{family}.py", f"docs/ops/{family}.md"):
                self.assertTrue((ROOT / place).exists(), place)
        for family in FAMILIES:
            self.assertTrue((ROOT / "unittests" / family).exists(), family)
            self.assertTrue(any((ROOT / "benchmarks").glob(f"{family}*")), family)
