"""Each quantisation serves in fused layers, and NumPy judges the tokens and logprobs on the same codes."""

from safetensors.numpy import load_file, save_file

from unittests.real_fastdeploy import models
from unittests.real_fastdeploy.checkouts import CheckoutCase
from unittests.real_fastdeploy.quantized_models import quantized
from unittests.real_fastdeploy.sandbox import new_folder
from unittests.real_fastdeploy.servers import Run, Server

SCENARIOS = "greedy logprobs chunk_logprobs"


class TestQuantized(CheckoutCase):
    releases = "2.5", "2.6"

    def served(self, model, quantization, ranks=1, **variables):
        options = {"quantization": quantization, "tensor_parallel_size": ranks, "enable_logprob": True}
        variables = {"FASTDEPLOY_OPS_DTYPE": "float16"} | variables
        server = Server(quantization, quantized(model, quantization), SCENARIOS, options, variables)
        run = server.start(self.checkout)
        self.assertEqual([fault for name in SCENARIOS.split() for fault in server.faults(run, name)], [])
        for process in run.processes():
            self.assertEqual([op for op, entry in process["ops"].items() if entry["passed_back"]], [])
        return run

    def assert_fused(self, run, ranks=1):
        entries = [process["ops"].get("DecoderLayer", {}) for process in run.processes()]
        serving = [(entry["delegated"], entry["left_alone"]) for entry in entries if entry.get("served")]
        self.assertEqual([any(reasons) for reasons in serving], [False] * ranks, entries)
        self.assertTrue(run.total("compute_logits") and run.total("post_process_normal"))

    def test_wint8_dense_with_biases(self):
        self.assert_fused(self.served(models.QWEN2, "wint8"))

    def test_wint8_experts_on_two_ranks(self):
        self.assert_fused(self.served(models.PREDICTABLE_ERNIE, "wint8", 2), 2)

    def test_wint4_shared_experts(self):
        self.assert_fused(self.served(models.PREDICTABLE_ERNIE, "wint4"))

    def test_wint4_experts_on_two_ranks(self):
        self.assert_fused(self.served(models.MOE, "wint4", 2), 2)

    def test_block_wise_fp8_experts(self):
        self.assert_fused(self.served(models.MOE, "block_wise_fp8"))

    def test_block_wise_fp8_experts_on_two_ranks(self):
        self.assert_fused(self.served(models.PREDICTABLE_ERNIE, "block_wise_fp8", 2), 2)

    def test_wfp8afp8_experts(self):
        self.assert_fused(self.served(models.PREDICTABLE_ERNIE, "wfp8afp8"))

    def test_wfp8afp8_experts_on_two_ranks(self):
        self.assert_fused(self.served(models.MOE, "wfp8afp8", 2), 2)

    def test_excluded_layers_run_op_for_op(self):
        run = self.served(models.MOE, "wint4", FASTDEPLOY_OPS_EXCLUDE="DecoderLayer")
        self.assertEqual(run.total("DecoderLayer"), 0)
        self.assertTrue(run.total("Linear") and run.total("moe_expert_ffn"))

    def test_weights_packed_for_machete_have_their_own_load_cache(self):
        variables = {"FASTDEPLOY_OPS_TEST_MACHETE": "1", "FD_ENABLE_MODEL_LOAD_CACHE": "1"}
        first = self.served(models.DENSE, "wint4", **variables)
        self.assert_fused(first)
        folder = first.folder / "model"
        self.assertEqual([path.name for path in folder.glob(".cache*")], [".cache-fastdeploy-ops"])
        # Only the cache has the right weights from here on.
        weights = load_file(folder / "model.safetensors")
        save_file({name: -weight for name, weight in weights.items()}, folder / "model.safetensors")
        variables["FASTDEPLOY_OPS_DTYPE"] = "float16"
        second = Run(self.checkout, new_folder("load_cache"), first.plan, variables)
        self.assertEqual(
            *([reply["tokens"] for _, reply in run.exchanges("greedy")] for run in (first, second))
        )
