import numpy as np

from fastdeploy import RELEASE, flat, tensor
from fastdeploy.model_executor.layers.sample.sampler import penalize_rows
from fastdeploy.model_executor.models import HIDDEN, DraftModel
from fastdeploy.model_executor.ops.gpu import (
    draft_model_postprocess,
    draft_model_preprocess,
    draft_model_update,
    eagle_get_hidden_states,
)
from fastdeploy.model_executor.pre_and_post_process import pack_with_drafts, pick, rebuild_padding
from fastdeploy.worker.input_batch import new_tensors, sampling_metadata, write

if RELEASE == "2.6":
    from fastdeploy.model_executor.ops.gpu import eagle_gather_hidden_states
else:
    from fastdeploy.model_executor.ops.gpu import eagle_get_self_hidden_states

_OWN = "input_ids", "seq_lens_encoder", "seq_lens_decoder", "step_idx", "stop_flags", "mask_rollback"


class MTPProposer:
    def __init__(self, target, slots, length, guesses):
        self.target, self.length, self.substeps = target, length, guesses
        fresh = new_tensors(slots, length, guesses)
        self.state = {name: target[name] for name in fresh} | {name: fresh[name] for name in _OWN}
        self.state |= {
            "seq_lens_this_time": fresh["seq_lens_this_time_buffer"],  # All the slots, unlike the target's.
            "pre_ids": tensor(np.full((slots, length), -1)),
            "draft_tokens": fresh["step_draft_tokens"],
            "is_block_step": tensor(np.zeros((slots, 1), bool)),
            "batch_drop": tensor(np.zeros((slots, 1), bool)),
            "not_need_stop": tensor([False], on_host=RELEASE != "2.6"),
            "recompute_token_num": tensor(np.full((slots, 1), guesses - 1), "int32"),
            "first_token_hidden_states": tensor(np.full((slots, HIDDEN), -1), "float16"),
        }

    def insert(self, slot, text, start, end, step):
        write(self.state, slot, input_ids=text[start + 1 : end], pre_ids=-1, step_idx=step, stop_flags=False)
        lengths = dict.fromkeys(("seq_lens_this_time", "seq_lens_encoder"), end - start)
        write(self.state, slot, **lengths, seq_lens_decoder=start, batch_drop=False)

    def preempt(self, slot):
        write(self.state, slot, seq_lens_this_time=0, seq_lens_encoder=0, seq_lens_decoder=0, stop_flags=True)

    def _follow_target(self):
        own = pick(self.state, "draft_tokens input_ids stop this enc dec step not_need_stop")
        if RELEASE == "2.6":
            target = pick(self.target, "accept_tokens accept_num enc dec step stop max_dec_len draft_tokens")
            draft_model_preprocess(*own, self.state["pre_ids"], *target, self.substeps, False)
            return
        rollback = "mask_rollback recompute_token_num" if RELEASE == "2.5" else ""
        own += pick(self.state, f"batch_drop parked pre_ids {rollback}")
        target = pick(self.target, "accept_tokens accept_num this enc dec step stop parked draft_tokens")
        draft_model_preprocess(*own, *target, self.substeps, True, False, 1 if RELEASE == "2.3" else True)

    def _guess(self, substep):
        """Returns the hidden states that the guesses come from."""
        d = self.state
        pack_with_drafts(d, self.length)
        hidden = DraftModel.forward(d)
        if RELEASE == "2.6":
            names = "cu_seqlens_q this dec enc batch_id_per_token_output cu_seqlens_q_output"
            hidden, _ = eagle_gather_hidden_states(hidden, *pick(d, names), d["real_output_token_num"])
            logits = DraftModel.compute_logits(hidden)
        else:
            hidden = rebuild_padding(hidden, d, self.length, True, d["first_token_hidden_states"])
            logits = DraftModel.compute_logits(hidden)
            penalize_rows(logits, sampling_metadata(d), d, self.length)
        offsets = "output_cum_offsets" if RELEASE == "2.3" else "cu_seqlens_q_output"
        own = pick(d, f"draft_tokens pre_ids this enc dec step {offsets} stop not_need_stop max_dec_len eos")
        draft_model_update(
            tensor(logits.numpy().argmax(1)), *own, self.target["draft_tokens"], self.length, substep
        )
        return hidden

    def run(self, hidden):
        d = self.state
        self._follow_target()
        lengths = *pick(d, "this enc dec stop"), *pick(self.target, "accept_num this enc")
        selected = eagle_get_hidden_states(hidden, *lengths, self.substeps)
        d["target_hidden_states"] = selected[0] if RELEASE == "2.6" else selected
        for substep in range(self.substeps):
            if not flat(d["seq_lens_this_time" if RELEASE == "2.6" else "not_need_stop"]).any():
                break
            last = tensor(d["seq_lens_this_time"].numpy())
            d["target_hidden_states"] = hidden = self._guess(substep)
            if RELEASE != "2.6" and substep + 1 < self.substeps:
                d["target_hidden_states"] = eagle_get_self_hidden_states(hidden, last, *pick(d, "this step"))
        draft_model_postprocess(*pick(self.target, "draft_tokens this enc stop"))
        del d["target_hidden_states"]  # Its spare rows are uninitialised.
