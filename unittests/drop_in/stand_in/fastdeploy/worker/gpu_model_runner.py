from types import SimpleNamespace

import numpy as np

from fastdeploy import RELEASE, assign, flat, tensor
from fastdeploy.model_executor import pre_and_post_process as pp
from fastdeploy.model_executor.layers import attention
from fastdeploy.model_executor.layers.sample.sampler import Sampler, SpeculativeSampler
from fastdeploy.model_executor.models import Llama, Model
from fastdeploy.model_executor.ops.gpu import (
    get_output,
    recover_decode_task,
    set_value_by_flags_and_idx,
    speculate_get_output,
    speculate_schedule_cache,
    step_system_cache,
)
from fastdeploy.model_executor.pre_and_post_process import pick
from fastdeploy.spec_decode.mtp import MTPProposer
from fastdeploy.spec_decode.ngram import NgramProposer
from fastdeploy.worker.input_batch import (
    BLOCK,
    CHUNK,
    InputBatch,
    new_tensors,
    sampling_metadata,
    write,
    write_settings,
)


class FDConfig:
    def __init__(self):
        self.model_config = SimpleNamespace(enable_entropy=False)
        self.speculative_config = SimpleNamespace(verify_window=2, max_candidate_len=5)


class GPUModelRunner:
    def __init__(self, method, slots=6, length=64, weights=None):
        """With the engine's `weights`, it serves that model in place of the toy."""
        self.block, self.chunk = (attention.BLOCK, 8 * CHUNK) if weights else (BLOCK, CHUNK)
        self.slots, self.length, self.guesses = slots, length, 0 if method == "plain" else 2
        self.fd_config = FDConfig()
        self.sampler = (SpeculativeSampler if self.guesses else Sampler)(self.fd_config)
        self.tensors = new_tensors(slots, length, self.guesses, self.block, self.chunk)
        self.share_inputs = self.tensors if RELEASE == "2.3" else InputBatch(self.tensors)
        self.model = Llama(weights, slots, length, self.guesses) if weights else Model(slots, length)
        proposer = {"mtp": MTPProposer, "ngram": NgramProposer}.get(method)
        self.proposer = proposer and proposer(self.share_inputs, slots, length, self.guesses)

    def use_slots(self, count):
        self.share_inputs["seq_lens_this_time"] = self.share_inputs["seq_lens_this_time_buffer"][:count]

    def give_blocks(self, slot, count):
        write(self.share_inputs, slot, block_tables=-1)
        width = self.share_inputs["block_tables"].shape[1]
        write(self.share_inputs, slot, block_tables=[slot * width + i for i in range(min(count, width))])

    def prefill(self, slot, request, start, end):
        state, text = self.share_inputs, request.prompt + request.output
        step = len(request.output) if end == len(text) else 0
        if RELEASE == "2.6":
            write(state, slot, token_ids_all=-1)
            write(state, slot, token_ids_all=request.prompt)
        else:
            write(state, slot, prompt_ids=request.prompt, pre_ids=-1)
        write(state, slot, input_ids=text[start:end], prompt_lens=len(text), step_idx=step)
        write(state, slot, seq_lens_this_time_buffer=end - start, seq_lens_encoder=end - start)
        write(
            state,
            slot,
            seq_lens_decoder=start,
            step_seq_lens_decoder=0,
            stop_flags=False,
            is_block_step=False,
        )
        write_settings(state, slot, request)
        if self.proposer:
            self.proposer.insert(slot, text, start, end, step)

    def preempt(self, slot):
        lengths = dict.fromkeys(("seq_lens_this_time_buffer", "seq_lens_encoder", "seq_lens_decoder"), 0)
        write(self.share_inputs, slot, **lengths, block_tables=-1, stop_flags=True, is_block_step=False)
        if self.proposer:
            self.proposer.preempt(slot)

    def warm_up(self, request):
        """It passes the lengths whole, and resets nothing afterwards."""
        for slot in range(self.slots):
            self.prefill(slot, request, 0, len(request.prompt))
            self.give_blocks(slot, 8)
        if RELEASE != "2.6":
            assign(self.share_inputs["prompt_lens"], 0)
        self.use_slots(self.slots)
        while flat(self.share_inputs["seq_lens_this_time"]).any():
            self._run_model(is_warm_up=True)
            if RELEASE != "2.6":
                step_system_cache(self.share_inputs)

    def _run_model(self, is_warm_up=False):
        state = self.share_inputs
        if self.guesses:
            pp.pack_with_drafts(state, self.length)
        else:
            pp.pack(state, surplus=int(flat(state["is_block_step"]).sum()))
        output = self.model.forward(state)
        logits = self.model.compute_logits(pp.rebuild_padding(output, state, self.length, self.guesses > 0))
        increment = 4 * (self.guesses + 1)
        if self.guesses:
            counts = (logits.shape[0], increment) if RELEASE == "2.6" else ()
            accepts_all = is_warm_up and isinstance(self.proposer, MTPProposer)
            self.sampler(
                logits, sampling_metadata(state), self.length, state, *counts, accept_all_drafts=accepts_all
            )
            pp.post_process_runs(state, sends=not is_warm_up)
            self.proposer.run(output)
        else:
            names = (
                "token_ids_all input_ids this enc dec prompt_lens"
                if RELEASE == "2.6"
                else "pre_ids input_ids this enc dec"
            )
            set_value_by_flags_and_idx(*pick(state, f"{names} step stop"))
            tokens = self.sampler(logits, sampling_metadata(state), []).sampled_token_ids
            pp.post_process(tokens, state, sends=not is_warm_up)
        if not (self.guesses and RELEASE == "2.6"):
            assign(state["infer_seed"], state["infer_seed"].numpy() + increment)

    def execute_model(self):
        """Returns each slot's new tokens."""
        state = self.share_inputs
        saved = (
            pick(state, "draft_tokens step_draft_tokens step_seq_lens_this_time")
            if self.guesses
            else [None] * 3
        )
        lengths = pick(state, "stop this enc dec step_seq_lens_decoder block_tables parked")
        recover_decode_task(*lengths, *saved, self.block, self.guesses)
        if self.guesses and not flat(state["seq_lens_this_time"]).any():
            return []
        self._run_model()
        if not self.guesses:
            get_output(message := tensor(np.zeros((514, 1), np.int64), on_host=True), 0, True)
            return [[token] * (token >= 0) for token in flat(message)[2:][: flat(message)[1]].tolist()]
        names = """draft_tokens block_tables stop prompt_lens this enc dec step_seq_lens_decoder
            step_draft_tokens step_seq_lens_this_time accept_num accept_tokens parked"""
        flag = state["not_need_stop_device" if RELEASE == "2.6" else "not_need_stop"]
        speculate_schedule_cache(*pick(state, names), flag, *pp.stop_nums(state), self.block, self.guesses)
        speculate_get_output(message := tensor(np.zeros(1794, np.int64), on_host=True), 0, True, False)
        counts, runs = flat(message)[2:][: self.slots], flat(message)[258:].reshape(-1, 6)
        return [run[:count].tolist() for run, count in zip(runs, counts, strict=False)]
