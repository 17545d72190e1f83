"""FastDeploy's samplers under the swap, called as its runner calls them."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
from fastdeploy_ops._drop_in.upstream import SAMPLERS_MODULE

import fastdeploy_ops as ops
from fastdeploy_ops._drop_in.after_import import after_import
from unittests.drop_in.stand_in_case import StandInCase
from unittests.support import seeded_reference
from unittests.support.places import f32, gpu_only, i32, i64, offsets
from unittests.support.streams import delayed_stream

SLOTS, VOCAB = 6, 40


class SamplerCase(StandInCase):
    def make(self, method="plain", **contents):
        """A runner whose slots all decode."""
        self.fastdeploy = importlib.import_module("fastdeploy")
        self.runner = self.worker().gpu_model_runner.GPUModelRunner(method)
        self.state = self.runner.share_inputs
        self.runner.use_slots(SLOTS)
        self.state["cu_seqlens_q_output"] = self.tensor(offsets([2] * SLOTS))
        self.state["batch_id_per_token_output"] = self.tensor(i32(np.arange(SLOTS).repeat(2)))
        self.set(**{"stop_flags": False, "top_p": 1, "step_idx": 1, "seq_lens_this_time": 2} | contents)
        self.metadata = self.worker().input_batch.sampling_metadata(self.state)

    def set(self, **contents):
        for name, values in contents.items():
            self.fastdeploy.assign(self.state[name], values)

    def sample(self, logits):
        return self.runner.sampler(self.tensor(logits), self.metadata)

    def verify(self, logits, **keywords):
        output = self.runner.sampler(self.tensor(logits), self.metadata, 64, self.state, **keywords)
        self.assertIs(output.sampled_token_ids, self.state["accept_tokens"])
        return output.token_num_per_batch.numpy()

    def logits(self, rows=SLOTS):
        return self.rng.standard_normal((rows, VOCAB), np.float32)


class TestSamplers(SamplerCase):
    def test_each_request_has_its_own_seed_and_top_k(self):
        seeds, top_k, logits = self.rng.integers(2**62, size=SLOTS), i64([0, 2, 3, 0, 5, 1]), self.logits()
        expected = seeded_reference.sample_tokens(logits, seeds, i64([1] * SLOTS), top_k=top_k)[0][:, None]
        for release in ("2.3", "2.5", "2.6"):
            self.start(release)
            self.make(infer_seed=seeds[:, None], top_k=top_k[:, None])
            np.testing.assert_array_equal(
                self.sample(logits).sampled_token_ids.numpy(), expected, strict=True
            )

    def test_masks_processors_and_logprobs_also_when_the_call_is_passed_back(self):
        def favour_three(logits):
            return self.tensor(logits.numpy() + f32(np.arange(VOCAB) == 3))

        logits = np.zeros((2, VOCAB), np.float32)
        logits[:, 4], logits[:, 5] = [0.5, 1.5], 9
        for is_refused in (False, True):
            self.start("2.5")
            self.make(top_p=0)
            self.runner.sampler.guided_decoding.allowed = np.arange(VOCAB) != 5
            self.metadata.max_num_logprobs = 1
            self.metadata.logits_processors = [SimpleNamespace(apply=favour_three)]
            self.metadata.seed = None if is_refused else self.metadata.seed
            output = self.sample(logits)
            self.assertEqual(output.logprobs_tensors.logprob_token_ids.numpy().tolist(), [[3, 4], [4, 4]])
            self.assertEqual(ops.swap_report()["Sampler"]["passed_back"], is_refused)

    def test_calls_that_need_fastdeploys_own_method(self):
        for reason, change in {
            "early stop": lambda: mock.patch.object(self.metadata, "enable_early_stop", True),
            "sampling mask": lambda: mock.patch.object(
                self.metadata, "keep_sampling_mask", True, create=True
            ),
            "entropy": lambda: mock.patch.object(self.runner.fd_config.model_config, "enable_entropy", True),
            "FD_SAMPLING_CLASS": lambda: mock.patch.dict("os.environ", FD_SAMPLING_CLASS="air"),
            "FD_DETERMINISTIC_LOG_MODE": lambda: mock.patch.dict("os.environ", FD_DETERMINISTIC_LOG_MODE="1"),
            "processed logprobs": lambda: mock.patch.object(self.metadata, "max_num_logprobs", 0),
        }.items():
            self.start("2.5", STRICT="1")
            self.make()
            self.runner.sampler.logprobs_mode = "processed_logprobs"
            with change():
                self.sample(self.logits())
            self.sample(self.logits())
            own = ops.swap_report()["Sampler"]
            self.assertEqual((own["delegated"], own["served"]), ({reason: 1}, 1))

    def test_the_default_rule_accepts_any_candidate_and_the_exact_one_only_its_draw(self):
        logits = np.full((2 * SLOTS, VOCAB), -20, np.float32)
        logits[:, 5], logits[:, 6] = 5, 0
        for is_exact, expected in (("0", [2, 2, 2, 2, 1, 1]), ("1", [1] * SLOTS)):
            self.start("2.5", EXACT_VERIFY=is_exact)
            self.make(
                "mtp",
                draft_tokens=6,
                top_k=i64([[0]] * 5 + [[1]]),
                reasoning_status=i32([[0]] * 4 + [[1], [0]]),
            )
            self.assertEqual(self.verify(logits).tolist(), expected)
        self.assertEqual(self.verify(logits, accept_all_drafts=True)[0], 2)
        self.assertEqual(ops.swap_report()["SpeculativeSampler"]["served"], 1)

    def test_samplers_that_exist_before_the_hook(self):
        self.install("2.5")
        sampler = importlib.import_module(SAMPLERS_MODULE).Sampler()
        self.make()
        self.runner.sampler = sampler
        self.sample(self.logits())
        self.assertEqual(ops.swap_report()["Sampler"]["served"], 1)

    def test_a_method_with_other_parameters_is_left_alone(self):
        self.install("2.5", EXCLUDE="SpeculativeSampler.forward_cuda")
        sampler = importlib.import_module(SAMPLERS_MODULE).Sampler
        sampler.forward_cuda = theirs = lambda self, logits, sampling_metadata, mask=None: None
        self.run_hook()
        self.assertIs(sampler.forward_cuda, theirs)
        self.assertEqual(ops.swap_report()["SpeculativeSampler"]["left_alone"], "excluded")

    def test_a_half_imported_module_is_patched_when_its_import_ends(self):
        self.install("2.5")
        self.write("half.py", "import sys; sys.modules['hook'](); late = 1")
        seen = []
        with mock.patch.dict(
            sys.modules, hook=lambda: after_import("half", lambda half: seen.append(half.late))
        ):
            importlib.import_module("half")
        self.assertEqual(seen, [1])

    @gpu_only
    def test_no_call_waits_for_the_gpu(self):
        for method in ("plain", "mtp"):
            self.start("2.5", STRICT="1")
            self.make(method)
            logits = self.tensor(self.logits(SLOTS if method == "plain" else 2 * SLOTS))
            arguments = logits, self.metadata, *(() if method == "plain" else (64, self.state))
            self.runner.sampler(*arguments)
            with delayed_stream(seconds=0.5):
                self.runner.sampler(*arguments)
                self.assertFalse(paddle.device.current_stream().query())
