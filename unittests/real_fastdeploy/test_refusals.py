"""A configuration that needs the extension stops the start, with its name."""

from unittests.real_fastdeploy import models
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.family_models import ERNIE_VL
from unittests.real_fastdeploy.servers import NGRAM, Server

_MIXED = {"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type": "w4a8"}


class TestRefusals(CheckoutCase):
    releases = ("2.6",)

    def test_no_worker_starts(self):
        ranks = Server("refused", ERNIE_VL, "short", {"tensor_parallel_size": 2}).start(self.checkout)
        self.assertIn("1, for ERNIE-VL on the CPU", (ranks.folder / "output.txt").read_text())
        for expected, options, variables in (
            ("cannot serve w4a8 weights", {"quantization": _MIXED}, {}),
            ("cannot serve sparse attention", {}, {"FD_ATTENTION_BACKEND": "PLAS_ATTN"}),
            ("cannot serve disaggregation", {"splitwise_role": "prefill", "router": "127.0.0.1:8190"}, {}),
            (
                "cannot serve the old scheduler",
                NGRAM.options | {"num_gpu_blocks_override": 40},
                {"ENABLE_V1_KVCACHE_SCHEDULER": "0"},
            ),
            ("'enable_expert_parallel'", {"enable_expert_parallel": True}, {}),
        ):
            with self.subTest(expected):
                run = Server("refused", models.MOE, "short", options, variables).start(self.checkout)
                self.assertIn(expected, (run.folder / "output.txt").read_text())
                self.assertFalse((run.folder / "log/workerlog.0").exists())
