"""Fresh interpreters that use the library this process has already built."""

import functools
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

import fastdeploy_ops
from fastdeploy_ops._build.cache import CachedBuild
from fastdeploy_ops._build.target import find_target
from fastdeploy_ops._library import library_path

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def whole_library():
    """With one file, a test's processes start sooner and need no compiler."""
    return library_path() if os.environ.get("FASTDEPLOY_OPS_LIBRARY") else CachedBuild(find_target()).whole()


class ProcessCase(unittest.TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def environment(self, **variables):
        paths = [str(Path(fastdeploy_ops.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "FASTDEPLOY_OPS_LIBRARY": str(whole_library()),
            **variables,
        }

    def python(self, *words, status=0, **variables):
        """Return the run's stdout and stderr together."""
        result = subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=self.folder,
            env=self.environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        self.assertEqual(result.returncode, status, result.stdout)
        return result.stdout

    def launch(self, *words, **variables):
        """Run a program as two ranks on the CPU. The launcher wants a device name for each."""
        with socket.create_server(("127.0.0.1", 0)) as unused:
            master = f"127.0.0.1:{unused.getsockname()[1]}"
        options = "--nproc_per_node", 2, "--master", master, "--host", "127.0.0.1", "--log_dir", "logs"
        return self.python(
            "-m", "paddle.distributed.launch", *options, *words, CUDA_VISIBLE_DEVICES="-1,-1", **variables
        )

    def run_examples(self, with_engine):
        """Run the docs' Python examples that need the engine, or else the others, as one program."""
        pages = [page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
        examples = re.findall(r"(?s)```python\n(.*?)```", "".join(pages))
        chosen = [code for code in examples if bool(re.search(r"\bllm\b", code)) == with_engine]
        self.assertTrue(chosen)
        self.python(self.write("examples.py", "\n".join(chosen)))
