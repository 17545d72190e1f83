import contextlib
import io

from fastdeploy_ops.__main__ import main
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase


class CommandCase(EngineCase):
    """Runs a command on the tiny Qwen3."""

    def setUp(self):
        super().setUp()
        self.model, self.output = tiny.write_checkpoint(self.folder / "qwen3", "qwen3"), self.folder / "out"

    def run_command(self, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
            main([*map(str, arguments), "--model", str(self.model), "--output", str(self.output)])
        return printed.getvalue()

    def assert_refused(self, pattern, *arguments):
        with self.assertRaises(SystemExit) as caught:
            self.run_command(*arguments)
        self.assertRegex(caught.exception.code, pattern)

    def write_bytes(self, name, content):
        (self.folder / name).write_bytes(content)
        return self.folder / name
