"""The parameter names under which FastDeploy registers its ops: the inputs, and then the attributes.

They are kept apart from our own argument names, which follow the order of the call.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Signature:
    """A list of names, given as the changes from those of our form.

    Attributes:
        renamed: FastDeploy's name for each of ours that differs.
        is_confirmed: It was read in a registration. Otherwise only its length and its signs are relied on.
        moved: Registered names that come in another order than the call's, as (name, the name it follows).
    """

    renamed: tuple[tuple[str, str], ...] = ()
    is_confirmed: bool = True
    moved: tuple[tuple[str, str], ...] = ()

    def names(self, ours: list[str]) -> list[str]:
        names = [dict(self.renamed).get(name, name) for name in ours]
        for name, previous in self.moved:
            names.remove(name)
            names.insert(names.index(previous) + 1, name)
        return names


_AS_OURS = (Signature(),)
_STOP_FLAGS_LATE = (("stop_flags", "seq_lens_decoder"),)
_PENALTY_2_6 = ("bad_tokens_len", "bad_tokens_lens"), ("cur_len", "cur_dec_lens"), ("min_len", "min_dec_lens")
_VERIFY = Signature(moved=_STOP_FLAGS_LATE)
UNCONFIRMED = (Signature(is_confirmed=False),)

# By the form's entry point. Our own names are always accepted, and any other form is UNCONFIRMED.
SIGNATURES = {
    "append_attention": _AS_OURS,
    "append_attention_with_output": _AS_OURS,
    "build_sampling_params": (Signature((("cu_seqlens_q_output", "cur_seq_lens_q_output"),)),),
    "draft_model_preprocess__from_target": _AS_OURS,
    "draft_model_preprocess__recompute": _AS_OURS,
    "draft_model_update": _AS_OURS,
    "draft_model_update__first_rows": _AS_OURS,
    "draft_model_update__never_stops": _AS_OURS,
    "eagle_gather_hidden_states": _AS_OURS,
    "eagle_get_hidden_states": _AS_OURS,
    "eagle_get_hidden_states__padded": _AS_OURS,
    "eagle_get_self_hidden_states": _AS_OURS,
    "eagle_get_self_hidden_states__padded": _AS_OURS,
    "get_padding_offset__sync_free": _AS_OURS,
    "get_token_penalty_multi_scores__token_ids_all": (Signature(_PENALTY_2_6),),
    "get_token_penalty_multi_scores__up_to_cur_len": (Signature(_PENALTY_2_6),),
    "limit_thinking_content_length": _AS_OURS,
    "min_p_sampling": _AS_OURS,
    "recover_decode_task": _AS_OURS,
    "rejection_top_p_sampling": _AS_OURS,
    "set_stop_value_multi_ends__token_ids_all": _AS_OURS,
    "set_value_by_flags_and_idx": _AS_OURS,
    "set_value_by_flags_and_idx__step_zero": _AS_OURS,
    "speculate_get_seq_lens_output": _AS_OURS,
    "speculate_get_token_penalty_multi_scores__token_ids_all": _AS_OURS,
    "speculate_limit_thinking_content_length": _AS_OURS,
    "speculate_limit_thinking_content_length__before_update": _AS_OURS,
    "speculate_pre_process": (Signature(moved=(("cpu_token_num", "seq_lens_decoder"),)),),
    "speculate_set_stop_value_multi_seqs__min_tokens": _AS_OURS,
    "speculate_verify": (_VERIFY,),
    "speculate_verify__first_rows": (
        _VERIFY,
        Signature((("cu_seqlens_q_output", "output_cum_offsets"),), moved=_STOP_FLAGS_LATE),
    ),
    "speculate_verify__no_accept_all": (_VERIFY,),
    "speculate_verify__no_samples": (_VERIFY,),
    "speculate_verify__reasoning": (_VERIFY,),
    "top_k_renorm_probs": _AS_OURS,
    "top_p_candidates": _AS_OURS,
    "top_p_candidates__slot_ids": _AS_OURS,
    "unified_update_model_status": _AS_OURS,
    "update_inputs_v1__no_stop_nums": _AS_OURS,
    "update_inputs_v1__reports_stopped_chunks": _AS_OURS,
    "verify_draft_tokens": _AS_OURS,
}

# Names whose presence tells the forms of an op apart. `token_ids_all` does so for every op.
SIGNS = {
    "rebuild_padding": ("max_input_length",),
    "speculate_get_token_penalty_multi_scores": ("output_padding_offset",),
    "speculate_update": ("mask_rollback",),
}
