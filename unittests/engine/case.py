import paddle

from fastdeploy_ops.engine import LLM
from unittests.engine.tiny_models import write_checkpoint
from unittests.processes import ROOT, ProcessCase

FIXTURES = ROOT / "unittests/fixtures"


class EngineCase(ProcessCase):
    """Runs on the CPU, where the fixtures' float32 applies."""

    @classmethod
    def setUpClass(cls):
        cls.addClassCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device("cpu")

    def tiny(self, name="qwen3", **options):
        return LLM(write_checkpoint(self.folder / name, name), **options)
