"""What is known of FastDeploy's ops. It comes from reading its sources."""

from dataclasses import dataclass

OPS_MODULE = "fastdeploy.model_executor.ops.gpu"


@dataclass(frozen=True)
class Upstream:
    """One of the ops that we replace.

    Attributes:
        changed_later: Some release after 2.3 gave a call another meaning, and it is not confirmed which.
        unsupported_later: We have no form for that meaning.
        uncompared: Why shadow mode cannot run both ops.
        difference: Where our result differs on input that a server can produce.
    """

    changed_later: bool = False
    unsupported_later: bool = False
    uncompared: str = ""
    difference: str = ""


_SAME = Upstream()
_QUEUE = Upstream(changed_later=True, unsupported_later=True, uncompared="queue")
_SPILL = "writes past a row are dropped"
_BLOCKS = "block ids are handed out in slot order"
_BANNED = "each slot has its own row of bad_tokens"

OPS = {
    "draft_model_postprocess": _SAME,
    "draft_model_preprocess": Upstream(difference=_SPILL),
    "draft_model_set_value_by_flags": Upstream(difference=_SPILL),
    "draft_model_update": Upstream(
        changed_later=True, difference="a slot never reads or writes its neighbour's row"
    ),
    "eagle_get_hidden_states": Upstream(changed_later=True, difference="rows that do not exist are -1"),
    "eagle_get_self_hidden_states": Upstream(changed_later=True, difference="rows that do not exist are -1"),
    "get_output": _QUEUE,
    "get_output_dynamic": _QUEUE,
    "get_padding_offset": Upstream(difference="offsets come from seq_len"),
    "get_position_ids_and_mask_encoder_batch": Upstream(changed_later=True, difference=_SPILL),
    "get_token_penalty_multi_scores": Upstream(difference=_BANNED),
    "hybrid_mtp_ngram": Upstream(changed_later=True, difference=_SPILL),
    "limit_thinking_content_length_v1": _SAME,
    "limit_thinking_content_length_v2": _SAME,
    "min_p_sampling": _SAME,
    "mtp_step_paddle": Upstream(difference=_BLOCKS),
    "ngram_match": Upstream(changed_later=True, unsupported_later=True, difference=_SPILL),
    "rebuild_padding": Upstream(difference="no first token is read from row -1"),
    "recover_decode_task": Upstream(difference="a column past the block table is no block"),
    "rejection_top_p_sampling": Upstream(uncompared="random"),
    "save_output": _QUEUE,
    "save_output_dynamic": _QUEUE,
    "set_stop_value_multi_ends": Upstream(
        difference="stop sequences work in every slot, and end tokens without them"
    ),
    "set_value_by_flags_and_idx": Upstream(changed_later=True, unsupported_later=True, difference=_SPILL),
    "speculate_clear_accept_nums": _SAME,
    "speculate_get_logits": _SAME,
    "speculate_get_output": _QUEUE,
    "speculate_get_output_dynamic": _QUEUE,
    "speculate_get_output_padding_offset": _SAME,
    "speculate_get_padding_offset": _SAME,
    "speculate_get_seq_lens_output": _SAME,
    "speculate_get_target_logits": Upstream(difference="a slot never overwrites its neighbour's rows"),
    "speculate_get_token_penalty_multi_scores": Upstream(
        difference=f"{_BANNED}, and every history entry counts"
    ),
    "speculate_insert_first_token": Upstream(difference="a slot never overwrites its neighbour's tokens"),
    "speculate_limit_thinking_content_length_v1": Upstream(changed_later=True),
    "speculate_limit_thinking_content_length_v2": _SAME,
    "speculate_pre_process": Upstream(changed_later=True, difference="results without tokens are zeros"),
    "speculate_save_output": _QUEUE,
    "speculate_save_output_dynamic": _QUEUE,
    "speculate_schedule_cache": Upstream(changed_later=True),
    "speculate_set_stop_value_multi_seqs": Upstream(difference="the earliest of several hits wins"),
    "speculate_set_value_by_flags_and_idx": Upstream(difference=_SPILL),
    "speculate_update": Upstream(
        changed_later=True, difference="drafts are left alone if no token is accepted"
    ),
    "speculate_update_v3": Upstream(difference="drafts are left alone if no token is accepted"),
    "speculate_verify": Upstream(changed_later=True, uncompared="random"),
    "step_paddle": Upstream(difference=f"{_BLOCKS}, and no resume is lost"),
    "top_k_renorm_probs": Upstream(difference="a row is divided by its sum even if nothing is cut"),
    "top_p_candidates": Upstream(
        changed_later=True, difference="ties go to the lowest token, and a length is never 0"
    ),
    "unified_update_model_status": Upstream(changed_later=True, unsupported_later=True),
    "update_inputs": Upstream(changed_later=True),
    "update_inputs_v1": Upstream(changed_later=True, difference="a column past the block table is no block"),
    "verify_draft_tokens": Upstream(changed_later=True, uncompared="random"),
}

SAMPLER_NOTE = (
    "FastDeploy calls rejection_top_p_sampling only with FD_SAMPLING_CLASS=rejection, "
    "and never calls sample_tokens."
)
