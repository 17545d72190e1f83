"""A small server over the ops, with a stand-in for the model.

The model's next token depends on a hash of all earlier tokens, which it keeps in the paged cache. A block
that is lost, shared or stale therefore changes a request's tokens.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._library import declarations
from unittests.support.op_case import as_list
from unittests.support.places import f32, flags, i32, i64, on_host, to_numpy
from unittests.support.rows import softmax

VOCAB, EOS, THINK_END = 24, 0, 1
BLOCK, LENGTH = 4, 48
HASHES = 4093
LOGITS = np.random.default_rng(0).permuted(np.tile(f32(np.arange(VOCAB)), (HASHES, 1)), axis=1)


def next_hash(state, token):
    return (state * 31 + token * 977 + 5) % HASHES


@dataclass(frozen=True)
class Request:
    prompt: tuple
    max_tokens: int
    stop_sequence: tuple = ()
    presence: float = 0
    think_limit: int = -1


def draw_requests(rng, count, plain=False):
    requests = []
    for _ in range(count):
        prompt = tuple(rng.integers(2, VOCAB, rng.integers(1, 14)).tolist())
        extras = {} if plain else {"presence": rng.choice([0, 2.5]), "think_limit": rng.choice([-1, 3])}
        tokens = alone(Request(prompt, int(rng.integers(1, 30)), **extras))
        # Half of the requests stop on a run of the tokens that they would have produced.
        start = rng.integers(len(tokens))
        sequence = tokens[start : start + rng.integers(1, 5)] if rng.random() < 0.5 else ()
        requests.append(Request(prompt, len(tokens) + int(rng.integers(2)), sequence, **extras))
    return requests


@functools.cache
def alone(request):
    """The tokens of a request that has the model to itself, without any op."""
    state, tokens, thinking = functools.reduce(next_hash, request.prompt, 0), [], request.think_limit >= 0
    while True:
        token = int((LOGITS[state] - request.presence * np.isin(np.arange(VOCAB), tokens)).argmax())
        if thinking and (len(tokens) >= request.think_limit or token in (EOS, THINK_END)):
            token, thinking = THINK_END, False
        stopped = (
            request.stop_sequence and tuple(tokens[-len(request.stop_sequence) :]) == request.stop_sequence
        )
        if token == EOS or stopped or len(tokens) + 1 >= request.max_tokens:
            return (*tokens, EOS)
        tokens.append(token)
        state = next_hash(state, token)


@dataclass
class Job:
    request: Request
    tokens: list = field(default_factory=list)
    prefilled: int = 0


class Server:
    """Keeps its state in NumPy arrays named as the ops' arguments are, and moves them for each call."""

    def __init__(self, case, slots, requests):
        self.case, self.rng, self.slots, self.requests = case, case.rng, slots, requests
        self.jobs, self.finished, self.parks = {}, [], 0
        self.state = {
            "stop_flags": flags([True] * slots),
            "is_block_step": flags([False] * slots),
            "not_need_stop": on_host([False], bool),
            "stop_nums": i64([slots]),
            "end_ids": i64([EOS]),
            "block_tables": np.full((slots, LENGTH // BLOCK + 3), -1, np.int32),
            "block_size": BLOCK,
            "stop_seqs": np.full((slots, 1, 4), -1),
            "stop_seqs_len": np.zeros((slots, 1), np.int32),
            "presence_scores": np.zeros(slots, np.float32),
        }
        self.add(
            np.int32, slots, "seq_lens_this_time seq_lens_encoder seq_lens_decoder step_seq_lens_decoder"
        )
        self.add(np.int32, slots, "max_think_lens limit_think_status")
        self.add(np.int64, slots, "step_idx max_dec_len prompt_lens next_tokens")
        self.add(np.int64, (slots, LENGTH), "input_ids pre_ids")

    def add(self, dtype, shape, names, value=0):
        self.state |= {name: np.full(shape, value, dtype) for name in names.split()}

    def __getattr__(self, name):
        return self.state[name]

    def call(self, op, form="", **given):
        """Arguments come from `given`, or else from the state. Returns the results as arrays."""
        params = declarations()["__".join(filter(None, (op.__name__, form)))]["params"]
        arguments = {
            p["name"]: given[p["name"]] if p["name"] in given else self.state[p["name"]] for p in params
        }
        tensors = self.case.tensors(arguments)
        returned = as_list(op(**tensors))
        for param in params:
            if param["written"] and arguments[param["name"]] is not None:
                arguments[param["name"]][...] = to_numpy(tensors[param["name"]])
        return [to_numpy(tensor) for tensor in returned]

    def arrivals(self):
        """Yield each free slot that gets a request, with the request."""
        for slot in np.flatnonzero(self.rng.random(self.slots) < 0.3):
            if slot not in self.jobs:
                yield slot, self.requests[self.rng.integers(len(self.requests))]

    def admit(self, slot, request):
        self.jobs[slot] = Job(request)
        self.pre_ids[slot], self.prompt_lens[slot], self.max_dec_len[slot] = (
            -1,
            len(request.prompt),
            request.max_tokens,
        )
        self.stop_seqs[slot, 0, : len(request.stop_sequence)] = request.stop_sequence
        self.stop_seqs_len[slot], self.presence_scores[slot] = len(request.stop_sequence), request.presence
        self.max_think_lens[slot] = request.think_limit

    def prefill(self, slot, size):
        job = self.jobs[slot]
        chunk = job.request.prompt[job.prefilled :][:size]
        self.input_ids[slot, : len(chunk)] = chunk
        self.seq_lens_this_time[slot] = self.seq_lens_encoder[slot] = len(chunk)
        self.seq_lens_decoder[slot] = job.prefilled
        self.stop_flags[slot] = self.step_idx[slot] = self.limit_think_status[slot] = 0
        job.prefilled += len(chunk)

    def forward(self, tokens, owners, starts):
        """Return each packed token's hash, as a hidden state of width 1."""
        index = np.arange(len(tokens)) - starts[owners]
        positions = self.seq_lens_decoder[owners] + index
        hidden = np.zeros(len(tokens), np.int64)
        for turn in range(index.max(initial=-1) + 1):
            now = index == turn
            slot, position = owners[now], positions[now]
            blocks = self.block_tables[slot, position // BLOCK]
            self.case.assertTrue((blocks >= 0).all(), "a token has no block")
            before = self.cache[self.block_tables[slot, (position - 1) // BLOCK], (position - 1) % BLOCK]
            hidden[now] = self.cache[blocks, position % BLOCK] = next_hash(
                np.where(position, before, 0), tokens[now]
            )
        return f32(hidden)[:, None]

    def sample(self):
        """The plain step from packing to stopping. Returns the tokens to report."""
        lengths, ones = self.seq_lens_this_time, np.ones(self.slots, np.float32)
        packing = {"cum_offsets": i32(np.cumsum(LENGTH - lengths)), "token_num": i64([lengths.sum()])}
        tokens, owners, starts, _ = self.call(ops.get_padding_offset, seq_len=lengths, **packing)
        (hidden,) = self.call(
            ops.rebuild_padding,
            tmp_out=self.forward(tokens, owners, starts),
            cu_seqlens_q=starts,
            seq_len_this_time=lengths,
            output_padding_offset=None,
            first_token_out=None,
            enable_logprob=False,
            max_input_length=LENGTH,
        )
        self.call(ops.set_value_by_flags_and_idx, pre_ids_all=self.pre_ids)
        (logits,) = self.call(
            ops.get_token_penalty_multi_scores,
            logits=LOGITS[i64(hidden[:, 0])],
            prompt_ids=self.input_ids,
            prompt_len=0 * self.step_idx,
            penalty_scores=ones,
            frequency_scores=0 * ones,
            temperatures=ones / 2,
            bad_tokens=i64([-1]),
            cur_len=self.step_idx,
            min_len=0 * self.step_idx,
            eos_token_id=self.end_ids,
        )
        (probs,) = self.call(ops.min_p_sampling, probs=softmax(logits), min_p=ones / 100)
        (probs,) = self.call(ops.top_k_renorm_probs, probs=probs, top_k=i64(3 * ones))
        (sampled,) = self.call(
            ops.rejection_top_p_sampling, probs=probs, top_p=ones / 1000, top_k=None, seed=-1
        )
        self.call(
            ops.limit_thinking_content_length_v1,
            next_tokens=sampled,
            eos_token_ids=self.end_ids,
            think_end_id=THINK_END,
            max_think_lens=i32(np.where(self.stop_flags, -1, self.max_think_lens)),
        )
        self.step_idx[~self.stop_flags] += 1
        self.stop_flags[self.step_idx >= self.max_dec_len] = True
        self.call(ops.set_stop_value_multi_ends, topk_ids=sampled, seq_lens=lengths, beam_search=False)
        return sampled[:, 0]

    def report(self, runs):
        """Give each job its new tokens. Returns the slots that finished."""
        done = []
        for slot, job in self.jobs.items():
            if job.prefilled == len(job.request.prompt):
                job.tokens += [token for token in runs[slot].tolist() if token >= 0]
                done += [slot] * (EOS in job.tokens)
        for slot in done:
            job = self.jobs.pop(slot)
            self.assert_tokens(job.request, tuple(job.tokens))
            self.finished.append(job.request)
        return done

    def assert_tokens(self, request, tokens):
        self.case.assertEqual(tokens, alone(request), request)

    def assert_each_block_has_one_owner(self, free, first, count):
        held = self.block_tables[self.block_tables >= first]
        np.testing.assert_array_equal(np.sort(np.concatenate([held, free])), first + np.arange(count))


class DeviceScheduled(Server):
    """V0: the host owns each prompt's blocks, and `step_paddle` hands out a pool that is far too small."""

    HOST_BLOCKS = 4

    def __init__(self, case, slots, requests):
        super().__init__(case, slots, requests)
        self.first_pooled, self.pooled = slots * self.HOST_BLOCKS, slots + 8
        self.cache = np.zeros((self.first_pooled + self.pooled, BLOCK), np.int64)
        self.add(np.int32, slots, "ori_seq_lens_encoder encoder_block_lens used_list_len")
        self.add(np.int32, slots, "step_block_list recover_block_list need_block_list", -1)
        self.add(np.int32, 1, "step_lens recover_lens need_block_len")
        self.add(np.int64, slots, "first_token_ids")
        self.state |= {
            "free_list": i32(self.first_pooled + np.arange(self.pooled)),
            "free_list_len": i32([self.pooled]),
        }

    def step(self):
        for slot, request in self.arrivals():
            self.admit(slot, request)
            self.prefill(slot, LENGTH)
            blocks = self.encoder_block_lens[slot] = -(-len(request.prompt) // BLOCK)
            self.block_tables[slot] = -1
            self.block_tables[slot, :blocks] = slot * self.HOST_BLOCKS + np.arange(blocks)
            self.ori_seq_lens_encoder[slot], self.first_token_ids[slot] = (
                len(request.prompt),
                request.prompt[0],
            )
        sampled = self.sample()
        self.call(ops.update_inputs, next_tokens=sampled)
        self.report(sampled[:, None])
        self.case.assertEqual(self.not_need_stop[0], bool(self.jobs))
        was_parked = self.is_block_step.copy()
        self.call(ops.step_paddle, encoder_decoder_block_num=0)
        self.parks += np.count_nonzero(self.is_block_step & ~was_parked)
        self.assert_each_block_has_one_owner(
            self.free_list[: self.free_list_len[0]], self.first_pooled, self.pooled
        )


class HostScheduled(Server):
    """V1: the host feeds prompts in chunks, and is often late with a slot's next block."""

    lookahead = 0

    def __init__(self, case, slots, requests):
        super().__init__(case, slots, requests)
        self.pooled = 4 * slots + 16
        self.cache = np.zeros((self.pooled, BLOCK), np.int64)
        self.free, self.promised = list(range(self.pooled)), {}

    def grow(self, slot, positions):
        table = self.block_tables[slot]
        for column in range(min(-(-positions // BLOCK), self.promised[slot])):
            if table[column] < 0:
                table[column] = self.free.pop()

    def schedule(self):
        room = self.pooled - sum(self.promised.values())
        for slot, request in self.arrivals():
            blocks = (len(request.prompt) + request.max_tokens + self.lookahead) // BLOCK + 1
            if blocks <= room:
                self.admit(slot, request)
                self.promised[slot], room = blocks, room - blocks
        timely = self.rng.random(self.slots) < 0.4
        for slot, job in self.jobs.items():
            if job.prefilled < len(job.request.prompt):
                self.prefill(slot, 5)
                self.grow(slot, job.prefilled)
            elif timely[slot]:
                self.grow(slot, job.prefilled + len(job.tokens) + self.lookahead + 1)

    def retire(self, runs):
        for slot in self.report(runs):
            self.free += [block for block in self.block_tables[slot].tolist() if block >= 0]
            self.block_tables[slot] = -1
            del self.promised[slot]
        self.assert_each_block_has_one_owner(i32(self.free), 0, self.pooled)

    def step(self):
        self.schedule()
        no_drafts = dict.fromkeys(("draft_tokens", "step_draft_tokens", "step_seq_lens_this_time"))
        self.call(ops.recover_decode_task, max_draft_tokens=0, **no_drafts)
        was_parked = self.is_block_step.copy()
        sampled = self.sample()
        self.call(ops.update_inputs_v1, topk_ids=sampled)
        self.case.assertEqual(self.not_need_stop[0], not self.stop_flags.all())
        self.parks += np.count_nonzero(self.is_block_step & ~was_parked)
        self.retire(sampled[:, None])
