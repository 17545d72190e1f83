from fastdeploy_ops._paddle_kernels import has_paddle_kernels
from fastdeploy_ops.engine import LLM
from unittests.support.places import PlaceCase
from unittests.support.processes import ROOT, ProcessCase
from unittests.support.tiny_models import write_checkpoint

FIXTURES = ROOT / "unittests/fixtures"


class EngineCase(PlaceCase, ProcessCase):
    """The CPU computes in float32, as the references do. On a GPU, the tiny models run in float16."""

    cards = ()

    @property
    def near_tie(self):
        """Of two logits that are closer than this, rounding may make either the larger."""
        return 0.04 if self.on_gpu else 0

    def load(self, folder, **options):
        return LLM(folder, **{"dtype": "float16" if self.on_gpu else None} | options)

    def tiny(self, name="qwen3", changes=None, **options):
        return self.load(write_checkpoint(self.folder / name, name, changes), **options)

    def runnable(self, presses):
        has_kernels = has_paddle_kernels(self.device())
        return [press for press in presses if has_kernels or not press._any("_uses_paddle_kernels")]

    def assert_reply(self, text, expected):
        """The text may leave the NumPy model's reply only at a near-tie."""
        if min(expected.margins) >= self.near_tie:
            self.assertEqual(text, expected.text)
        else:
            start = expected.text_before(self.near_tie)
            self.assertEqual(text[: len(start)], start)
