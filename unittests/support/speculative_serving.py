"""The small server of serving.py, with a speculative step under greedy verification."""

import dataclasses
import functools

import numpy as np

import fastdeploy_ops as ops
from unittests.support.places import flags, i32, i64, on_host
from unittests.support.rows import softmax
from unittests.support.serving import (
    HASHES,
    LENGTH,
    LOGITS,
    THINK_END,
    VOCAB,
    HostScheduled,
    Server,
    alone,
    next_hash,
)

# The draft model's token for each hash. One in five is not the target's.
GUESSES = (LOGITS.argmax(1) + (np.arange(HASHES) % 5 == 0)) % VOCAB


def without_stop_sequence(request):
    return dataclasses.replace(request, stop_sequence=())


def as_hidden(hashes):
    """Float16 rows that carry the hashes in their bits."""
    return hashes.astype(np.uint16).view(np.float16).reshape(-1, 1)


def pack(model):
    """Return the step's tokens, their slots, each slot's start and the map of rows. Both models use it."""
    lengths = model.seq_lens_this_time
    padding = {"cum_offsets": i32(np.cumsum(LENGTH - lengths)), "token_num": i64([lengths.sum()])}
    tokens, owners, starts, _ = model.call(ops.speculate_get_padding_offset, seq_len=lengths, **padding)
    (rows,) = model.call(ops.speculate_get_seq_lens_output)
    by_row, by_slot = model.call(
        ops.speculate_get_output_padding_offset,
        output_cum_offsets_tmp=i32(np.cumsum(LENGTH - rows)),
        out_token_num=i64([rows.sum()]),
        seq_lens_output=rows,
    )
    model.state |= {"output_padding_offset": by_row, "output_cum_offsets": by_slot}
    return tokens, owners, starts


def judging_rows(model, hidden, starts):
    lengths = {"cu_seqlens_q": starts, "seq_len_this_time": model.seq_lens_this_time}
    no_logprobs = {"first_token_out": None, "enable_logprob": False}
    (rows,) = model.call(
        ops.rebuild_padding, tmp_out=hidden, max_input_length=LENGTH, **lengths, **no_logprobs
    )
    return rows


class Speculative(HostScheduled):
    """Its proposer is the n-gram lookup, in the prompt and a flawed copy of the answer."""

    def __init__(self, case, slots, requests, guesses):
        super().__init__(case, slots, requests)
        case.set_environment(
            SPECULATE_VERIFY_USE_TOPK="1", INFER_WITH_REFERENCE_TOKENUM_THRESHOLD=str(3 * slots)
        )
        self.guesses, self.lookahead = guesses, 2 * guesses + 2
        self.run_lengths, self.splits = set(), set()
        self.add(np.int64, (slots, guesses + 1), "draft_tokens step_draft_tokens accept_tokens")
        self.add(np.int32, slots, "accept_num step_seq_lens_this_time mask_rollback reasoning_status")
        self.add(np.int32, slots, "actual_draft_token_nums", guesses)
        self.add(np.int64, (slots, LENGTH), "corpus")
        self.add(np.int64, slots, "input_ids_len min_len bad_tokens_len")
        self.add(np.float32, slots, "penalty_scores temperatures top_p topp", 1)
        self.state |= {
            "max_seq_len": LENGTH,
            "max_draft_tokens": guesses,
            "max_ngram_size": 3,
            "verify_window": 2,
        }
        self.state |= dict.fromkeys(("end_tokens", "eos_token_id", "eos_token_ids"), self.end_ids)
        self.state |= dict.fromkeys(("enable_topp", "benchmark_mode", "accept_all_drafts"), False)

    def admit(self, slot, request):
        super().admit(slot, request)
        answer = i64(alone(without_stop_sequence(request)))
        text = [*request.prompt, *((answer + (self.rng.random(len(answer)) < 0.15)) % VOCAB)]
        self.corpus[slot, : len(text)], self.input_ids_len[slot] = text, len(text)

    def assert_tokens(self, request, tokens):
        # A run that reaches an end token or the length limit is not searched for stop sequences.
        if 0 < len(tokens) - len(alone(request)) <= self.guesses:
            request = without_stop_sequence(request)
        super().assert_tokens(request, tokens)

    def penalized(self, hidden, form=""):
        logits = LOGITS[hidden.view(np.uint16)[:, 0]]
        settings = {"frequency_scores": 0 * self.top_p, "bad_tokens": i64([-1]), "cur_len": self.step_idx}
        self.call(ops.speculate_get_token_penalty_multi_scores, form, logits=logits, **settings)
        return logits

    def verify_candidates(self, logits, candidates_form="", verify_form=""):
        scores, tokens, lengths = self.call(
            ops.top_p_candidates, candidates_form, probs=softmax(logits), candidates_len=3
        )
        rows = {"verify_scores": scores, "verify_tokens": tokens, "actual_candidate_len": lengths}
        self.call(ops.speculate_verify, verify_form, sampled_token_ids=tokens[:, 0], **rows)

    def verify(self):
        tokens, owners, starts = pack(self)
        self.hidden = as_hidden(self.forward(tokens, owners, starts))
        self.verify_candidates(self.penalized(judging_rows(self, self.hidden, starts)))

    def cut_runs(self):
        self.call(
            ops.speculate_limit_thinking_content_length_v1,
            next_tokens=self.accept_tokens,
            think_end_id=THINK_END,
        )
        was_stopped = self.stop_flags.copy()
        self.call(ops.speculate_set_stop_value_multi_seqs, seq_lens=self.seq_lens_this_time)
        for slot in np.flatnonzero(self.stop_flags & ~was_stopped):
            length = self.stop_seqs_len[slot, 0]
            self.splits.add((length, min(self.accept_num[slot] - 1, length)))

    def commit(self):
        """Return each slot's new tokens."""
        self.cut_runs()
        self.call(ops.speculate_update)
        runs = self.runs()
        self.call(ops.speculate_set_value_by_flags_and_idx, pre_ids_all=self.pre_ids)
        return runs

    def runs(self):
        self.run_lengths |= set(self.accept_num.tolist())
        return np.where(np.arange(self.guesses + 1) < self.accept_num[:, None], self.accept_tokens, -1)

    def propose(self):
        self.call(ops.ngram_match, input_ids=self.corpus, draft_token_num=self.actual_draft_token_nums)

    def step(self):
        self.schedule()
        self.call(ops.recover_decode_task)
        was_parked = self.is_block_step.copy()
        self.verify()
        self.retire(self.commit())
        self.propose()
        self.call(ops.speculate_schedule_cache)
        self.case.assertEqual(self.not_need_stop[0], not self.stop_flags.all())
        self.parks += np.count_nonzero(self.is_block_step & ~was_parked)


class SyncFree(Speculative):
    """The forms that a CUDA graph can capture, with the logits padded to B * D rows."""

    def __init__(self, case, *arguments):
        super().__init__(case, *arguments)
        case.addCleanup(ops.set_upstream_version, ops.set_upstream_version("2.6"))

    def logits(self):
        lengths = self.seq_lens_this_time
        padded = int(lengths.sum()) + 3
        tokens, owners, starts, _, first_rows, slots, count = self.call(
            ops.speculate_pre_process, cpu_token_num=padded, seq_len=lengths
        )
        self.state |= {"cu_seqlens_q_output": first_rows, "batch_id_per_token_output": slots}
        hidden = as_hidden(self.forward(tokens[: starts[-1]], owners[: starts[-1]], starts))
        rows = np.arange(len(slots))
        positions = starts[slots + 1] - first_rows[slots + 1] + rows
        hidden = np.pad(hidden[positions[: count[0]]], ((0, len(rows) - count[0]), (0, 0)))
        return self.penalized(hidden, "bad_tokens_len")

    def verify(self):
        self.verify_candidates(self.logits(), "slot_ids", "first_rows")


class Unified(SyncFree):
    """`verify_draft_tokens` and `unified_update_model_status`."""

    def outputs(self):
        names = "step_input_ids", "step_output_ids", "step_output_len"
        return dict(zip(names, (self.draft_tokens, self.accept_tokens, self.accept_num), strict=True))

    def verify(self):
        targets = self.logits().argmax(1)
        unused = dict.fromkeys(("candidate_ids", "candidate_scores", "candidate_lens"))
        mode = {"verify_strategy": 1, "reject_all": False, "accept_all": False}
        self.call(ops.verify_draft_tokens, target_tokens=targets, **unused, **mode, **self.outputs())

    def commit(self):
        # A prompt length of 1 gives the history that the other ops read.
        history = {"token_ids_all": self.pre_ids, "prompt_lens": np.ones(self.slots, np.int64)}
        marks = {"has_running_seqs": flags([False]), "is_paused": self.is_block_step}
        self.call(ops.unified_update_model_status, **history, **marks, **self.outputs())
        self.cut_runs()
        self.seq_lens_decoder[self.stop_flags] = 0
        return self.runs()


class DraftModel(Server):
    """It keeps no cache, so its guesses are right only if each token meets the right hidden state."""

    def __init__(self, target, substeps):
        super().__init__(target.case, target.slots, [])
        self.add(np.int64, target.draft_tokens.shape, "draft_tokens")
        self.add(bool, self.slots, "batch_drop")
        self.state |= {f"base_model_{name}": value for name, value in target.state.items()}
        self.state |= {
            name: target.state[name] for name in ("accept_tokens", "accept_num", "max_dec_len", "max_seq_len")
        }
        self.state |= {"num_model_step": substeps, "not_need_stop": on_host([False], bool)}

    def start_chunk(self, slot, chunk, cached):
        self.input_ids[slot, : len(chunk) - 1] = chunk[1:]
        self.seq_lens_encoder[slot], self.seq_lens_decoder[slot], self.step_idx[slot] = len(chunk), cached, 0

    def follow(self, target_hidden):
        mode = {"truncate_first_token": True, "splitwise_prefill": False, "kvcache_scheduler_v1": True}
        self.call(ops.draft_model_preprocess, **mode)
        counts = {"accept_nums": self.accept_num, "actual_draft_token_num": 0}
        return self.call(ops.eagle_get_hidden_states, input=target_hidden, **counts)[0]

    def guess(self, hidden, substep):
        """Return the next substep's hidden states."""
        fed = self.seq_lens_this_time.copy()
        tokens, _, starts = pack(self)
        hashes = next_hash(i64(hidden.view(np.uint16)[:, 0]), tokens)
        rows = judging_rows(self, as_hidden(hashes), starts)
        self.call(ops.draft_model_update, inter_next_tokens=GUESSES[rows.view(np.uint16)], substep=substep)
        return self.call(ops.eagle_get_self_hidden_states, input=rows, last_seq_lens_this_time=fed)[0]


class Mtp(Speculative):
    """With more guesses than substeps, the lookup adds the rest."""

    def __init__(self, case, slots, requests, guesses, substeps):
        super().__init__(case, slots, requests, guesses)
        self.draft = DraftModel(self, substeps)

    def prefill(self, slot, size):
        super().prefill(slot, size)
        self.draft.start_chunk(
            slot, self.input_ids[slot, : self.seq_lens_encoder[slot]], self.seq_lens_decoder[slot]
        )

    def propose(self):
        draft = self.draft
        hidden = draft.follow(self.hidden)
        # FastDeploy restarts a stopped draft slot too far back, which can leave it looking like a prefill.
        is_sound = (draft.seq_lens_encoder > 0) | (draft.seq_lens_decoder > 0)
        for substep in range(draft.num_model_step):
            if draft.not_need_stop[0]:
                hidden = draft.guess(hidden, substep)
        draft.call(ops.draft_model_postprocess)
        for slot, job in self.jobs.items():
            if job.tokens and is_sound[slot] and not draft.stop_flags[slot]:
                state = functools.reduce(next_hash, [*job.request.prompt, *job.tokens], 0)
                self.case.assertEqual(self.draft_tokens[slot, 1], GUESSES[state])
        if self.guesses > draft.num_model_step:
            state = {name: draft.state[name] for name in ("pre_ids", "step_idx", "seq_lens_decoder")}
            lookup = {
                "input_ids": self.corpus,
                "draft_token_num": self.actual_draft_token_nums,
                "min_ngram_size": 2,
            }
            self.call(ops.hybrid_mtp_ngram, **state, **lookup)
