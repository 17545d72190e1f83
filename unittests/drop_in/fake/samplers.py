"""This module fakes FastDeploy's two samplers, with each release's parameters and calls of the ops."""

import enum

import numpy as np
import paddle
from fastdeploy import RELEASE
from fastdeploy.worker.output import LogprobsTensors, SamplerOutput

from unittests.drop_in.fake.tensors import assign, flat, tensor
from unittests.support.seeded_reference import pack_mask

IS_BEFORE_2_5 = RELEASE in ("2.3", "2.4")
VerifyStrategy = enum.IntEnum("VerifyStrategy", "TOPP GREEDY TARGET_MATCH", start=0)


def _log_softmax(logits):
    shifted = logits.numpy().astype(np.float64) - logits.numpy().max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _softmax(logits):
    return tensor(np.exp(_log_softmax(logits)), "float32")


def _scores(m):
    return (
        m.repetition_penalties,
        m.frequency_penalties,
        m.presence_penalties,
        m.temperature,
        m.bad_words_token_ids,
    )


def _penalize(logits, m):
    from fastdeploy.model_executor.ops.gpu import get_token_penalty_multi_scores as op

    limits = m.step_idx, m.min_dec_lens, m.eos_token_ids
    if RELEASE == "2.6":
        return op(m.token_ids_all, logits, *_scores(m), m.bad_words_token_len, m.prompt_lens, *limits)
    lengths = (m.bad_words_token_len,) if RELEASE == "2.5" else ()
    return op(m.pre_token_ids, m.prompt_ids, m.prompt_lens, logits, *_scores(m), *lengths, *limits)


def _row_map(state):
    if IS_BEFORE_2_5:
        return state["output_padding_offset"], state["output_cum_offsets"]
    return state["batch_id_per_token_output"], state["cu_seqlens_q_output"]


def penalize_rows(logits, m, state, length):
    from fastdeploy.model_executor.ops.gpu import speculate_get_token_penalty_multi_scores as op

    history = (m.token_ids_all, m.prompt_lens) if RELEASE == "2.6" else (m.pre_token_ids,)
    lengths = () if IS_BEFORE_2_5 else (m.bad_words_token_len,)
    limits = m.step_idx, m.min_dec_lens, m.eos_token_ids
    op(
        *history,
        logits,
        *_scores(m),
        *lengths,
        *limits,
        state["seq_lens_this_time"],
        *_row_map(state),
        length,
    )


def _draw(probs, top_p, top_k):
    from fastdeploy.model_executor.ops.gpu import rejection_top_p_sampling, top_k_renorm_probs

    return rejection_top_p_sampling(top_k_renorm_probs(probs, top_k), top_p, None, -1)


def _compute_sampling_mask(probs, top_p, top_k=None, top_k_list=None):
    """The fake knows only top-k, and has each release's results."""
    order = np.argsort(-probs.numpy(), axis=1)
    is_kept = np.arange(order.shape[1]) < np.where(top_k.numpy() > 0, top_k.numpy(), order.shape[1])
    logz = np.log((np.take_along_axis(probs.numpy(), order, 1) * is_kept).sum(1))
    if RELEASE == "2.6":
        return tensor(order), tensor(is_kept), tensor(logz), len(order)
    return [tokens[kept] for tokens, kept in zip(order, is_kept, strict=True)], logz


def reasoning_phase_token_constraint(logits, *others):
    """Every slot enters its next phase. In phase 2 its first row has only the allowed tokens."""
    allowed, status, _, first_rows = others[-7:-3]
    assign(status, status.numpy() + 1)
    values = logits.numpy()
    for row in flat(first_rows)[:-1][flat(status) == 2]:
        values[row, ~np.isin(np.arange(values.shape[1]), flat(allowed))] = -1e10
    assign(logits, values)


def _gather_logprobs(logprobs, count, token_ids):
    values = logprobs.numpy()
    ids = np.column_stack([flat(token_ids), np.argsort(-values, axis=1)[:, :count]])
    chosen = np.take_along_axis(values, ids, 1)
    ranks = (values >= chosen[:, :1]).sum(1)
    return LogprobsTensors(*(tensor(array, on_host=True) for array in (ids, chosen, ranks)))


class GuidedDecoding:
    allowed, masked_slots = True, (0, 1, 2)

    def apply_token_mask(self, logits, slots):
        """2.3 is told which slots to skip. In the later releases, `masked_slots` have a grammar."""
        from fastdeploy.model_executor.guided_decoding.xgrammar_backend import apply_token_mask

        if self.allowed is True:
            return logits
        if RELEASE == "2.3":
            masked = [slot for slot in range(len(logits)) if slot not in slots]
        else:
            masked = self.masked_slots
        words = pack_mask(np.tile(self.allowed, (max(masked) + 1, 1)))
        return apply_token_mask(logits, tensor(words, on_host=True), indices=masked, is_cuda_platform=True)


class Sampler(paddle.nn.Layer):
    def __init__(self, fd_config=None, logprobs_mode="raw_logprobs"):
        super().__init__()
        self.forward = self.forward_cuda
        self.guided_decoding = GuidedDecoding()
        self.logprobs_mode = logprobs_mode

    def compute_logprobs(self, logits, sampling_metadata):
        return tensor(_log_softmax(logits), "float32")

    def gather_logprobs(self, logprobs, num_logprobs, token_ids):
        return _gather_logprobs(logprobs, num_logprobs, token_ids)

    if RELEASE == "2.3":

        def forward_cuda(self, logits, sampling_metadata, skip_idx_list=()):
            return self._sample(logits, sampling_metadata, skip_idx_list)

    else:

        def forward_cuda(self, logits, sampling_metadata, p_done_idxs=()):
            return self._sample(logits, sampling_metadata, p_done_idxs)

    def _sample(self, logits, sampling_metadata, p_done_idxs):
        from fastdeploy.model_executor.ops.gpu import min_p_sampling

        m, count = sampling_metadata, sampling_metadata.max_num_logprobs
        logits = self.guided_decoding.apply_token_mask(logits, p_done_idxs)
        values = self.compute_logprobs(logits, m) if count is not None else None
        for processor in m.logits_processors or ():
            logits = processor.apply(logits)
        logits = _penalize(logits, m)
        if count is not None and self.logprobs_mode == "processed_logprobs":
            values = self.compute_logprobs(logits, m)
        tokens = _draw(min_p_sampling(_softmax(logits), m.min_p), m.top_p, m.top_k)
        return SamplerOutput(
            tokens, None if count is None else self.gather_logprobs(values, count, token_ids=tokens)
        )


class SpeculativeSampler(paddle.nn.Layer):
    def __init__(self, fd_config):
        super().__init__()
        self.forward = self.forward_cuda
        self.speculative_verify_window = fd_config.speculative_config.verify_window
        self.speculative_max_candidate_len = fd_config.speculative_config.max_candidate_len
        self.speculative_benchmark_mode = self.enf_gen_phase_tag = False
        self.logprobs_mode, self.think_end_id, self.line_break_id = "raw_logprobs", 3, 4
        if RELEASE == "2.6":
            self.spec_method, self.verify_strategy = "mtp", VerifyStrategy.TARGET_MATCH

    def compute_logprobs(self, logits, sampling_metadata, *real_bsz):
        """Each release has its way to know the rows."""
        state = sampling_metadata.share_inputs
        if RELEASE == "2.6":
            assert len(logits) == real_bsz[0] * state["accept_tokens"].shape[1]
        else:
            assert len(logits) == flat(state["batch_token_num" if RELEASE == "2.3" else "accept_num"]).sum()
        with np.errstate(all="ignore"):  # The padding of 2.6 is uninitialised.
            return tensor(_log_softmax(logits), "float32")

    def gather_logprobs(self, logprobs, num_logprobs, token_ids):
        return _gather_logprobs(logprobs, num_logprobs, token_ids)

    def _candidates(self, probs, m, s, length):
        from fastdeploy.model_executor.ops.gpu import top_p_candidates

        return top_p_candidates(probs, m.top_p, _row_map(s)[0], self.speculative_max_candidate_len, length)

    if RELEASE == "2.6":

        def forward_cuda(
            self,
            logits,
            sampling_metadata,
            max_model_len,
            share_inputs,
            token_num_output_cpu,
            increment_value,
            accept_all_drafts=False,
            reject_all_drafts=False,
            real_bsz=0,
        ):
            from fastdeploy.model_executor.ops.gpu import build_sampling_params, verify_draft_tokens

            m, s = sampling_metadata, share_inputs
            penalize_rows(logits, m, s, max_model_len)
            probs, targets, scores, ids, lengths = _softmax(logits), None, None, None, None
            if self.verify_strategy == 0:
                scores, ids, lengths = self._candidates(probs, m, s, max_model_len)
            elif self.verify_strategy == 1:
                targets = tensor(probs.numpy().argmax(1))
            else:
                rows = s["seq_lens_this_time"], s["cu_seqlens_q_output"], token_num_output_cpu
                targets = _draw(
                    probs, *build_sampling_params(m.top_p, m.top_k, m.seed, *rows, increment_value)[:2]
                )
            verify_draft_tokens(
                s["accept_tokens"], s["accept_num"], s["draft_tokens"], targets, ids, scores, lengths,
                m.top_p, s["stop_flags"], s["seq_lens_encoder"], s["seq_lens_this_time"], m.eos_token_ids,
                s["is_block_step"], s["cu_seqlens_q_output"], s["reasoning_status"], s["max_dec_len"],
                s["step_idx"], max_model_len, self.speculative_verify_window, self.verify_strategy.value,
                reject_all_drafts, accept_all_drafts,
            )  # fmt: skip
            return SamplerOutput(s["accept_tokens"], None, s["accept_num"])

    else:

        def forward_cuda(
            self,
            logits,
            sampling_metadata,
            max_model_len,
            share_inputs,
            accept_all_drafts=False,
            reject_all_drafts=False,
        ):
            from fastdeploy.model_executor.ops.gpu import speculate_verify

            m, s = sampling_metadata, share_inputs
            penalize_rows(logits, m, s, max_model_len)
            probs, slots = _softmax(logits), flat(_row_map(s)[0])
            if IS_BEFORE_2_5:
                slots = (np.arange(len(slots)) + slots) // max_model_len
            sampled = _draw(probs, tensor(m.top_p.numpy()[slots]), tensor(m.top_k.numpy()[slots]))
            scores, ids, lengths = self._candidates(probs, m, s, max_model_len)
            speculate_verify(
                *[sampled] * (RELEASE != "2.3"),
                s["accept_tokens"], s["accept_num"], s["step_idx"], s["stop_flags"],
                s["seq_lens_encoder"], s["seq_lens_decoder"], s["draft_tokens"], s["seq_lens_this_time"],
                ids, scores, s["max_dec_len"], m.eos_token_ids, s["is_block_step"], _row_map(s)[1], lengths,
                s["actual_draft_token_num"], m.top_p, *[s["reasoning_status"]] if RELEASE == "2.5" else [],
                max_model_len, self.speculative_verify_window, True, reject_all_drafts, accept_all_drafts,
            )  # fmt: skip
            return SamplerOutput(s["accept_tokens"], None, s["accept_num"])


def speculate_insert_first_token(*arguments):
    from fastdeploy.model_executor.ops.gpu import speculate_insert_first_token as op

    op(*arguments)


class MTPSampler(paddle.nn.Layer):
    def __init__(self, fd_config):
        super().__init__()
        self.forward = self.forward_cuda
        self.logprobs_mode, self.enable_draft_logprob = "raw_logprobs", True

    def forward_cuda(self, logits, sampling_metadata, max_model_len, share_inputs):
        return tensor(logits.numpy().argmax(1)), SamplerOutput(None, None)
