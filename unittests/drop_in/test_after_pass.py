"""These tests cover what takes the place of Paddle's calls after a forward pass."""

import sys
from collections import defaultdict
from types import ModuleType, SimpleNamespace

import numpy as np
import paddle

from fastdeploy_ops._drop_in import report
from fastdeploy_ops._drop_in.model.trials import numbers_of
from fastdeploy_ops._upstream.modules import POST_PROCESS_MODULE
from unittests.drop_in.fake import decoder
from unittests.drop_in.test_layers import TakeoverCase

VOCAB, PADDED_VOCAB = 70, 72


class ColumnParallelLinear(paddle.nn.Layer):
    def __init__(self, rng):
        super().__init__()
        self.weight = decoder.LinearBase(rng, "columns", decoder.WIDTH, PADDED_VOCAB).weight
        self.linear = lambda x, weight, bias, name=None: decoder.rounded(numbers_of(x) @ numbers_of(weight))

    def forward(self, x):
        return self.linear(x, self.weight, None, name=None)


class Model(paddle.nn.Layer):
    ori_vocab_size, padding = VOCAB, -np.inf

    def __init__(self, rng):
        super().__init__()
        self.lm_head = paddle.nn.Sequential(("linear", ColumnParallelLinear(rng)))

    def compute_logits(self, hidden_states, forward_meta=None):
        logits = np.float32(numbers_of(self.lm_head(hidden_states)))
        logits[:, self.ori_vocab_size :] = self.padding
        return paddle.to_tensor(logits)


class TestLogits(TakeoverCase):
    def logits(self, rows, padding=-np.inf):
        """Return ours, and FastDeploy's."""
        self.know(Model.compute_logits)
        models = [Model(np.random.default_rng(0)) for _ in range(2)]
        for model in models:
            model.padding = padding
        self.takeover().after_loading(models[0])
        x = decoder.rounded(self.rng.standard_normal((rows, decoder.WIDTH)))
        return [model.compute_logits(x, None).numpy() for model in models]

    def test_the_head_serves_few_rows_on_a_gpu_and_the_padding_is_masked(self):
        for rows in (1, 32, 33):
            np.testing.assert_allclose(*self.logits(rows), 0.01, 1e-3)
        tallies = report.report.tallies
        self.assertEqual(tallies["compute_logits"].served, 3)
        self.assertEqual(tallies["Linear"].served if "Linear" in tallies else 0, 2 * self.on_gpu)

    def test_another_mask_fails_the_trial(self):
        with self.assertLogs(report.log):
            np.testing.assert_allclose(*self.logits(3, -1e4), 0.01, 1e-3)
        self.assertEqual(report.report.tallies["compute_logits"].delegated, {"failed its trial": 1})


def post_process_normal(sampled, state, shared, metadata, block_size, think_end, is_decoder, entropy, replay):
    ops, tokens = sys.modules[POST_PROCESS_MODULE], sampled.sampled_token_ids
    if think_end > 0:
        limits = [
            shared[name] for name in ("max_think_lens", "max_reply_lens", "step_idx", "limit_think_status")
        ]
        others = [shared[name] for name in ("stop_flags", "eos_token_id", "inject_token_ids")]
        ops.limit_thinking_content_length(tokens, *limits, *others, think_end, is_decoder)
    counts = state.step_idx.numpy() + ~state.stop_flags.numpy()
    stops = state.stop_flags.numpy() | (counts >= state.max_dec_len.numpy() + ops.leeway)
    state.step_idx.copy_(paddle.to_tensor(counts), False)
    state.stop_flags.copy_(paddle.to_tensor(stops), False)
    first = state.stop_flags, state.seq_lens_this_time, state.eos_token_id, state.next_tokens, state.pre_ids
    ops.set_stop_value_multi_ends(
        tokens, *first, state.step_idx, state.stop_token_ids, state.stop_seqs_len, state.min_tokens, False
    )
    lengths = state.seq_lens_this_time, state.seq_lens_encoder, state.seq_lens_decoder
    lengths += shared["step_seq_lens_decoder"], shared["prompt_lens"]
    last = state.input_ids, shared["block_tables"], state.next_tokens, state.is_block_step, block_size
    ops.update_inputs_v1(state.stop_flags, state.not_need_stop_device, *lengths, tokens, *last)


class TestPostProcess(TakeoverCase):
    def processed(self, leeway=0, entropy=False):
        """Return the ops that were called, and the slots' counts and flags."""
        module, calls = ModuleType(POST_PROCESS_MODULE), []
        envs = SimpleNamespace(ENABLE_V1_KVCACHE_SCHEDULER=1)
        vars(module).update(post_process_normal=post_process_normal, leeway=leeway, envs=envs)
        for op in ("limit_thinking_content_length", "set_stop_value_multi_ends", "update_inputs_v1"):
            setattr(module, op, lambda *_, op=op: calls.append(op))
        sys.modules[POST_PROCESS_MODULE] = module
        self.know(post_process_normal)
        for _ in range(2):
            self.takeover().after_loading(paddle.nn.Layer())
        state = SimpleNamespace(**{name: name for name in post_process_normal.__code__.co_names})
        state.step_idx, state.max_dec_len = (
            self.tensor(np.int64([[1], [2], [2]])),
            self.tensor(np.full((3, 1), 3)),
        )
        state.stop_flags = self.tensor(np.array([[False], [False], [True]]))
        sampled = SimpleNamespace(sampled_token_ids="tokens")
        module.post_process_normal(sampled, state, defaultdict(object), None, 64, -1, False, entropy, None)
        self.assertEqual(calls, ["set_stop_value_multi_ends", "update_inputs_v1"])
        self.tally = report.report.tallies["post_process_normal"]
        return state.step_idx.numpy().ravel().tolist(), state.stop_flags.numpy().ravel().tolist()

    def test_ours_counts_the_step_between_the_same_ops(self):
        self.assertEqual(self.processed(), ([2, 3, 2], [False, True, True]))
        self.assertEqual(self.tally.served, 1)

    def test_another_limit_fails_the_trial(self):
        with self.assertLogs(report.log):
            self.assertEqual(self.processed(leeway=1), ([2, 3, 2], [False, False, True]))
        self.assertEqual(self.tally.delegated, {"failed its trial": 1})

    def test_entropy_is_left_to_fastdeploy(self):
        self.processed(entropy=True)
        self.assertEqual(self.tally.served, 0)
