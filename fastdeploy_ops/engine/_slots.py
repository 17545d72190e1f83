"""The running requests' state, in the tensors that FastDeploy keeps it in, and the ops that advance it."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype

from fastdeploy_ops import _ops as ops
from fastdeploy_ops.engine._models.layers import Rows
from fastdeploy_ops.engine._request import FILTERS, Request

_LONGEST_NGRAM = 5


class Accepted(NamedTuple):
    tokens: list[int]
    stopped: bool
    invalid: bool


def _fill(tensor: Tensor, slot: int, values: Any) -> None:
    """Set the slot's entry, or the start of its row and -1 after that."""
    row = np.full(tensor.shape[1:], -1).astype(convert_dtype(tensor.dtype))
    row[tuple(map(slice, np.shape(values)))] = values
    # A copy into a view needs none of Paddle's kernels, and an assignment would.
    tensor[slot : slot + 1].copy_(paddle.to_tensor(row[None]), True)  # type: ignore[call-arg]


class Slots:
    def __init__(self, slots: int, requests: Sequence[Request], guesses: int, ends: list[int]) -> None:
        def each(dtype: Any, *shape: int, value: int = 0) -> Tensor:
            return paddle.to_tensor(np.full([slots, *shape], value, dtype))

        stops = [request.stop_tokens for request in requests]
        most_stops = max(map(len, stops))
        self.guesses, self.ends = guesses, paddle.to_tensor(ends, "int64")
        self.input_ids = each("int64", max(len(request.prompt) for request in requests))
        self.pre_ids = each("int64", max(request.limit for request in requests) + 2)
        self.drafts = each("int64", guesses + 1)
        self.stop_seqs = each("int64", most_stops, max((len(seq) for own in stops for seq in own), default=0))
        self.stop_seqs_len = each("int32", most_stops)
        self.this_time, self.encoder, self.decoder, self.draft_num = (each("int32") for _ in range(4))
        self.prompt_lens, self.step_idx, self.max_dec_len, self.seeds = (each("int64") for _ in range(4))
        self.stop_flags, self.parked = each("bool", value=True), each("bool")
        self.filters: dict[str, Any] = {name: each(dtype) for name, dtype in FILTERS.items()}
        self.rollback, self.has_work = each("int32"), paddle.to_tensor([True])
        self.slot_count = paddle.to_tensor([slots], "int64")

    def admit(self, slot: int, request: Request) -> None:
        sampling, length = request.sampling, len(request.prompt)
        for tensor, values in (
            (self.input_ids, request.prompt),
            (self.pre_ids, -1),
            (self.prompt_lens, length),
            (self.this_time, length),
            (self.encoder, length),
            (self.draft_num, self.guesses),
            (self.step_idx, 0),
            # The ops put an end token at `max_dec_len`, so that is one past the last wanted token.
            (self.max_dec_len, request.limit + 1),
            (self.seeds, secrets.randbits(63) if sampling.seed is None else sampling.seed),
            (self.stop_flags, False),
            *((tensor, getattr(sampling, name)) for name, tensor in self.filters.items()),
        ):
            _fill(tensor, slot, values)
        if self.stop_seqs.shape[1]:
            _fill(self.stop_seqs_len, slot, list(map(len, request.stop_tokens)))
            for i, sequence in enumerate(request.stop_tokens):
                _fill(self.stop_seqs[slot], i, sequence)

    def clear(self, slot: int) -> None:
        for tensor, value in ((self.stop_flags, True), (self.this_time, 0), (self.decoder, 0)):
            _fill(tensor, slot, value)

    def pack(self, total: int) -> tuple[Tensor, Rows, Tensor]:
        """Return the step's tokens, what picks the rows that need logits, and each slot's first such row."""
        lengths = self.this_time, self.decoder, self.encoder
        tokens, _, starts, _, first_rows, *_ = ops.speculate_pre_process(
            total, self.input_ids, self.this_time, self.drafts, self.encoder, self.decoder
        )
        width = self.guesses + 1
        rows = ops.speculate_get_seq_lens_output(self.this_time, self.encoder, self.decoder)
        skipped = paddle.to_tensor(np.cumsum(width - rows.numpy(), dtype=np.int32))
        offsets, _ = ops.speculate_get_output_padding_offset(skipped, first_rows[-1:], rows, width)

        def wanted(hidden: Tensor) -> Tensor:
            return ops.rebuild_padding(hidden, starts, *lengths, offsets, None, width, False)

        return tokens, wanted, first_rows

    def accept(self, logits: Tensor, first_rows: Tensor) -> list[Accepted]:
        """Draw each slot's tokens, up to the first wrong guess, and record them."""
        steps, flags = self.step_idx, self.stop_flags
        tokens, counts, invalid = ops.verify_tokens(
            logits, self.drafts, first_rows, self.seeds, steps, steps, flags, self.max_dec_len, self.ends,
            history=self.pre_ids, prompt_ids=self.input_ids, **self.filters,
        )  # fmt: skip
        if self.stop_seqs.shape[1]:
            # With flags of its own, the op also finds a sequence that precedes an end token in the run.
            running = paddle.to_tensor(np.zeros(flags.shape, bool))
            ops.speculate_set_stop_value_multi_seqs(
                tokens, counts, self.pre_ids, steps, running, self.this_time,
                self.stop_seqs, self.stop_seqs_len, self.ends,
            )  # fmt: skip
        outcome = zip(*(x.tolist() for x in (tokens, counts, flags, invalid)), strict=True)
        ops.speculate_update(
            self.encoder, self.decoder, self.has_work, self.drafts, self.draft_num, tokens, counts, flags,
            self.this_time, self.parked, self.slot_count, self.rollback,
        )  # fmt: skip
        ops.speculate_set_value_by_flags_and_idx(
            self.pre_ids, tokens, counts, flags, self.this_time, self.encoder, self.decoder, steps
        )
        return [Accepted(run[:count], stopped, bad) for run, count, stopped, bad in outcome]

    def propose(self) -> None:
        """Give each running slot its next token, and any guesses from an earlier n-gram."""
        ops.ngram_match(
            self.input_ids, self.prompt_lens, self.pre_ids, self.step_idx, self.draft_num, self.drafts,
            self.this_time, self.encoder, self.decoder, self.max_dec_len, _LONGEST_NGRAM, self.guesses,
        )  # fmt: skip
