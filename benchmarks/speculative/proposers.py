"""These cases time the ops of the draft model and the n-gram lookup that read much memory."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle

import fastdeploy_ops as ops
from benchmarks.speculative.step import NO_LIMIT, RUN, verifying_state
from benchmarks.step import by_name, per_slot
from benchmarks.support.case import Case, tensor
from benchmarks.support.inputs import VOCAB, probabilities
from benchmarks.support.timing import TIMER, copier, on_gpu

HIDDEN = 8192
MAX_SIZE = 5


def draft_inputs(batch: int) -> Iterator[Case]:
    """Time both forms: the padded one, and the one that waits for its row count."""
    accepted = ops.eagle_get_hidden_states
    last = ops.eagle_get_self_hidden_states
    for op, variant, slots, owned, kept, prefill in (
        (accepted, "3 of 4 rows a slot", batch, RUN, 3, 0),
        (accepted, "prefills of 32", batch, 32, 32, 32),
        (last, "16 x B slots", 16 * batch, 2, 1, 0),
    ):
        state = {
            **per_slot(slots, "seq_lens_this_time seq_lens_decoder stop_flags accept_nums", kept),
            **per_slot(slots, "last_seq_lens_this_time base_model_seq_lens_this_time", owned),
            **per_slot(slots, "seq_lens_encoder base_model_seq_lens_encoder", prefill),
            **per_slot(slots, "step_idx", 9, "int64"),
            "input": tensor(np.resize(probabilities("flat", 1), (slots * owned, HIDDEN)), "bfloat16"),
            "actual_draft_token_num": 0,
        }
        size = 2 * slots * kept * HIDDEN
        for form in ("padded", ""):
            case = by_name(op, f"{variant}, {form or 'exact'}", state, form)
            case.bytes_moved = 2 * size
            case.rivals = {"copy": copier(size)}
            case.capturable = bool(form)
            yield case


@functools.cache
def plain_scan() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("plain_scan.cc")
        library = f"{folder}/plain_scan.so"
        subprocess.run(
            [os.environ.get("CXX", "c++"), "-O3", "-shared", "-fPIC", source, "-o", library], check=True
        )
        return ctypes.CDLL(library)


def _scan(rows: paddle.Tensor, *sizes: ctypes.c_int64) -> None:
    plain_scan().plain_scan(ctypes.c_void_p(rows.data_ptr()), *sizes)


def lookups(batch: int) -> Iterator[Case]:
    """Some histories have no match. Others repeat one token, so that every column nearly matches."""
    os.environ["INFER_WITH_REFERENCE_TOKENUM_THRESHOLD"] = os.environ["SPEC_TOKENUM_THRESHOLD"] = str(
        NO_LIMIT
    )
    for op, length, repeats in (
        (ops.ngram_match, 512, False),
        (ops.hybrid_mtp_ngram, 512, False),
        (ops.ngram_match, 8192, False),
        (ops.ngram_match, 8192, True),
        (ops.ngram_match, 32_768, False),
    ):
        history = np.random.default_rng(0).integers(1 if repeats else VOCAB, size=(batch, length + 1))
        history[:, -MAX_SIZE if repeats else -1] = VOCAB
        state = verifying_state(batch) | {
            **per_slot(batch, "seq_lens_this_time", 1),
            **per_slot(batch, "input_ids_len", 0, "int64"),
            **per_slot(batch, "step_idx", length, "int64"),
            "pre_ids": tensor(history, "int64"),
        }
        variant = f"{length} tokens of history, {'repetitive' if repeats else 'no match'}"
        case = by_name(op, variant, state, max_ngram_size=MAX_SIZE, min_ngram_size=2)
        case.bytes_moved, case.cold = history.nbytes, [state["pre_ids"]]
        if not on_gpu():
            sizes = map(ctypes.c_int64, (*history.shape, length, MAX_SIZE))
            scan = functools.partial(_scan, state["pre_ids"], *sizes)
            case.rivals["plain scan"] = TIMER.with_cold([scan], case.cold, history.nbytes)
        yield case


GROUPS = (draft_inputs, lookups)
