"""The runner's persistent tensors."""

from types import SimpleNamespace

import numpy as np

from fastdeploy import RELEASE, flat, put, tensor
from fastdeploy.model_executor.models import END, VOCAB

BLOCK, CHUNK, THINK_END = 4, 6, 11
GREEDY_TOP_P = 1e-5


class InputBatch:
    """It has no `get` and no `keys`."""

    def __init__(self, tensors):
        self.__dict__ = tensors

    def __getitem__(self, name):
        return self.__dict__[name]

    def __setitem__(self, name, value):
        self.__dict__[name] = value


def new_tensors(slots, length, guesses, block=BLOCK, chunk=CHUNK):
    column, width = (slots, 1), guesses + 1
    lengths = (slots,) if RELEASE == "2.6" else column
    layout = {
        "input_ids": (-1, "int64", (slots, chunk if RELEASE == "2.6" else length)),
        "token_ids_all" if RELEASE == "2.6" else "prompt_ids pre_ids": (-1, "int64", (slots, length)),
        "seq_lens_this_time_buffer seq_lens_encoder seq_lens_decoder": (0, "int32", lengths),
        "step_seq_lens_decoder step_seq_lens_this_time mask_rollback": (0, "int32", column),
        "reasoning_status limit_think_status": (0, "int32", column),
        "step_idx prompt_lens top_k infer_seed": (0, "int64", column),
        "next_tokens": (-1, "int64", column),
        "min_dec_len": (1, "int64", column),
        "max_dec_len": (length, "int64", column),
        "stop_flags": (True, "bool", column),
        "is_block_step": (False, "bool", (slots,)),
        "top_p": (GREEDY_TOP_P, "float32", column),
        "temperature penalty_score": (1, "float32", column),
        "frequency_score presence_score min_p": (0, "float32", column),
        "eos_token_id": (END, "int64", (2, 1)),
        "bad_tokens": (-1, "int64", (slots, VOCAB)),
        "bad_tokens_len": (1, "int64", (slots,)),
        "stop_seqs": (-1, "int64", (slots, 2, 3)),
        "stop_seqs_len": (0, "int32", (slots, 2)),
        "block_tables": (-1, "int32", (slots, length // block + 2)),
        "max_think_lens max_reply_lens": (-1, "int32", column),
        "inject_token_ids": ([[12], [THINK_END]], "int64", (2, 1)),
        "not_need_stop not_need_stop_device": (False, "bool", (1,)),
        "stop_nums": (slots, "int64", (1,)),
        "preempted_idx": (0, "int32", column),
        "draft_tokens accept_tokens": (0, "int64", (slots, width)),
        "step_draft_tokens": (-1, "int64", (slots, width)),
        "accept_num": (0, "int32", (slots,)),
        "actual_draft_token_num": (guesses, "int32", (slots,)),
    }
    on_host = {"not_need_stop", "preempted_idx", "" if RELEASE == "2.6" else "infer_seed"}
    return {"block_size": block} | {
        name: tensor(np.full(shape, value), dtype, name in on_host)
        for names, (value, dtype, shape) in layout.items()
        for name in names.split()
    }


def write(state, slot, **values):
    """A list overwrites only the start of its row, which leaves an earlier request's tail."""
    for name, value in values.items():
        put(state[name], (slot, slice(len(value))) if isinstance(value, list) else slot, value)


def write_settings(state, slot, request):
    write(state, slot, **request.settings, reasoning_status=0, limit_think_status=0)
    write(state, slot, bad_tokens=request.bad_tokens or [-1], bad_tokens_len=len(request.bad_tokens) or 1)
    if RELEASE == "2.3":  # It has no lengths, and so clears the row.
        put(state["bad_tokens"], (slot, slice(len(request.bad_tokens), None)), -1)
    put(state["stop_seqs"], (slot, 0, slice(len(request.stop_sequence))), request.stop_sequence)
    write(state, slot, stop_seqs_len=[len(request.stop_sequence), 0])


def sampling_metadata(state):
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
    if RELEASE == "2.6":
        names["token_ids_all"] = "token_ids_all"
    else:
        names |= {"pre_token_ids": "pre_ids", "prompt_ids": "prompt_ids"}
    fields = {field: state[name] for field, name in names.items()}
    if RELEASE == "2.3":
        fields["bad_words_token_ids"] = state["bad_tokens"][:, : int(flat(state["bad_tokens_len"]).max())]
    else:
        fields["bad_words_token_len"] = state["bad_tokens_len"]
    return SimpleNamespace(**fields, max_num_logprobs=None, enable_early_stop=False, logits_processors=None)
