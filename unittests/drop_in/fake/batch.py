"""FastDeploy's runner gives its samplers this state, with each release's names, shapes and places."""

from types import SimpleNamespace

import numpy as np

from unittests.drop_in.fake.tensors import assign, flat, tensor

END = 2


class InputBatch:
    """From 2.5 the state is such an object. It has no `get` and no `keys`."""

    def __init__(self, tensors):
        self.__dict__ = tensors

    def __getitem__(self, name):
        return self.__dict__[name]

    def __setitem__(self, name, value):
        self.__dict__[name] = value


class FDConfig:
    def __init__(self):
        self.model_config = SimpleNamespace(enable_entropy=False)
        self.speculative_config = SimpleNamespace(verify_window=2, max_candidate_len=5)


def new_state(release, slots, length, vocab, guesses=0, rows_per_slot=1):
    """Every slot decodes, and samples without a filter or a penalty."""
    column, width = (slots, 1), guesses + 1
    lengths = (slots,) if release == "2.6" else column
    layout = {
        "input_ids": (-1, "int64", (slots, length)),
        "token_ids_all" if release == "2.6" else "prompt_ids pre_ids": (-1, "int64", (slots, length)),
        "seq_lens_this_time": (rows_per_slot, "int32", lengths),
        "seq_lens_encoder seq_lens_decoder": (0, "int32", lengths),
        "step_seq_lens_decoder reasoning_status limit_think_status": (0, "int32", column),
        "prompt_lens top_k infer_seed": (0, "int64", column),
        "step_idx min_dec_len": (1, "int64", column),
        "next_tokens": (-1, "int64", column),
        "max_dec_len": (length, "int64", column),
        "stop_flags": (False, "bool", column),
        "is_block_step": (False, "bool", (slots,)),
        "top_p temperature penalty_score": (1, "float32", column),
        "frequency_score presence_score min_p": (0, "float32", column),
        "eos_token_id": (END, "int64", (2, 1)),
        "bad_tokens": (-1, "int64", (slots, vocab)),
        "bad_tokens_len": (1, "int64", (slots,)),
        "draft_tokens accept_tokens": (0, "int64", (slots, width)),
        "cu_batch_token_offset": (0, "int32", (slots + 1,)),
        "reasoning_allowed_tokens": (7, "int64", (1,)),
        "enable_thinking": (True, "bool", column),
        "accept_num": (0, "int32", (slots,)),
        "actual_draft_token_num": (guesses, "int32", (slots,)),
    }
    state = {
        name: tensor(np.full(shape, value), dtype, name == "infer_seed" and release != "2.6")
        for names, (value, dtype, shape) in layout.items()
        for name in names.split()
    }
    slot_of_row = np.arange(slots).repeat(rows_per_slot)
    if release in ("2.3", "2.4"):
        state["output_padding_offset"] = tensor(slot_of_row * (length - rows_per_slot), "int32")
        state["output_cum_offsets"] = tensor(np.arange(slots) * (length - rows_per_slot), "int32")
        return state
    state["batch_id_per_token_output"] = tensor(slot_of_row, "int32")
    state["cu_seqlens_q_output"] = tensor(np.arange(slots + 1) * rows_per_slot, "int32")
    return InputBatch(state)


def fill(state, **contents):
    for name, values in contents.items():
        assign(state[name], values)


def sampling_metadata(release, state):
    names = {
        "seed": "infer_seed",
        "repetition_penalties": "penalty_score",
        "frequency_penalties": "frequency_score",
        "presence_penalties": "presence_score",
        "min_dec_lens": "min_dec_len",
        "eos_token_ids": "eos_token_id",
        "bad_words_token_ids": "bad_tokens",
    }
    names |= {name: name for name in ("temperature", "top_p", "top_k", "min_p", "step_idx", "prompt_lens")}
    names["stop_flags"] = "stop_flags"
    if release == "2.6":
        names["token_ids_all"] = "token_ids_all"
    else:
        names |= {"pre_token_ids": "pre_ids", "prompt_ids": "prompt_ids"}
    fields = {field: state[name] for field, name in names.items()}
    if release in ("2.3", "2.4"):
        fields["bad_words_token_ids"] = state["bad_tokens"][:, : int(flat(state["bad_tokens_len"]).max())]
    else:
        fields["bad_words_token_len"] = state["bad_tokens_len"]
    fields |= {"share_inputs": state, "top_k_list": flat(state["top_k"]).tolist()}
    return SimpleNamespace(**fields, max_num_logprobs=None, enable_early_stop=False, logits_processors=None)
