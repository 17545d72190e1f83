"""Each slot's tokens and settings on the device, and the draws that extend them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._ops import internal
from fastdeploy_ops._ops.sampling import VerifyResult
from fastdeploy_ops._transfers import Mirror, write_row
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.cache._elastic import FIRST_LENGTH
from fastdeploy_ops.engine._sampling import FLOAT_RANGES
from fastdeploy_ops.engine._scheduler.plan import Admit, Batch

# The rows of the integers: those that a step sets, and then those that stay with a sequence.
_ROWS = range(9)
_FIRST_COLUMNS, _LENGTHS, _DRAWN, _UNSETTLED, _BANNED_LENS, _SHIFTS, _SEEDS, _TOP_K, _PROMPT_LENS = _ROWS


class Features(NamedTuple):
    """The most that any sequence of a batch has of each. What none has costs the step nothing."""

    masks: int
    penalties: int
    bans: int
    biases: int
    logprob_columns: int  # The drawn token's, and the likeliest ones'.
    guesses: int


class Prepared(NamedTuple):
    features: Features
    positions: int  # A bound on those of the batch.
    surplus: Tensor | None  # Each slot's rejected guesses that the host still counts.


class Sampler:
    """The tensors have an entry or a row for each slot.

    Attributes:
        generation: It changes when one of them moves.
        history: The tokens, and after a draft's pass its guesses too.
        first_columns: Where the batch's tokens start in it.
        lengths: Where they end, without guesses. `advance` and `guess` add to them.
        rejected: How many guesses the latest `advance` has found to be wrong.
    """

    def __init__(self, slots: int, vocab: int, place: Any) -> None:
        self._slots, self._vocab, self._place = slots, vocab, place
        self.generation = 0
        self._features = np.zeros((len(Features._fields) - 1, slots), np.int64)
        self._min_tokens, self._lasting_bans, self._end_bans = np.zeros((3, slots), np.int64)
        self._integers = Mirror((len(_ROWS), slots), np.int64, place)
        self._floats = Mirror((len(FLOAT_RANGES), slots), np.float32, place)
        self._rows = [self._integers.tensor[row] for row in _ROWS]
        self.first_columns, self.lengths = self._rows[_FIRST_COLUMNS], self._rows[_LENGTHS]
        self.rejected = paddle.to_tensor(np.zeros(slots, np.int64), place=place)
        self._float_rows = {name: self._floats.tensor[row] for row, name in enumerate(FLOAT_RANGES)}
        self._are_floats_stale = self._are_drafts_stale = False
        self.history = paddle.to_tensor(np.full((slots, FIRST_LENGTH), -1), place=place)
        self._no_drafts = paddle.to_tensor(np.full((slots, 1), -1), place=place)
        self._drafts, self._banned, self._bias_ids = (
            Mirror((slots, 1), np.int64, place, -1) for _ in range(3)
        )
        self._bias_values = Mirror((slots, 1), np.float32, place)

    def admit(self, admission: Admit) -> None:
        slot, setup, sampling = admission.slot, admission.setup, admission.setup.sampling
        # An MTP layer reads one token past a context, which must not be an earlier request's.
        self._reserve_history(len(admission.tokens) + 1)
        write_row(self.history, slot, np.array([*admission.tokens, -1], np.int64))
        self._integers.array[_SHIFTS:, slot] = 0, setup.seed, sampling.top_k, admission.prompt_length
        self._floats.array[:, slot] = [getattr(sampling, name) for name in FLOAT_RANGES]
        self._are_floats_stale = True

        # A mask bans the end tokens itself, since it knows when nothing else is allowed.
        ends = list(setup.end_tokens) if sampling.min_tokens and not setup.is_masked else []
        # Every slot's row is as wide as the longest, so repeats must not count.
        lasting = set(sampling.banned_tokens)
        banned, biases = [*lasting, *ends], sampling.logit_bias or {}
        self._min_tokens[slot], self._lasting_bans[slot] = sampling.min_tokens, len(lasting)
        self._end_bans[slot] = len(ends)
        if banned:
            self._banned = self._with_row(self._banned, slot, banned, -1)
        if biases or self._bias_ids.array[slot, 0] >= 0:
            self._bias_ids = self._with_row(self._bias_ids, slot, list(biases), -1)
            self._bias_values = self._with_row(self._bias_values, slot, list(biases.values()), 0)
        self._drafts = self._widened(self._drafts, 1 + setup.most_guesses, -1)
        logprobs = 0 if sampling.logprobs is None else 1 + min(sampling.logprobs, self._vocab)
        uses = setup.is_masked, sampling.has_penalties, banned, biases
        self._features[:, slot] = (*map(bool, uses), logprobs)

    def shift_positions(self, slot: int, shift: int) -> None:
        self._integers.array[_SHIFTS, slot] = shift

    def set_guesses(self, slot: int, guesses: list[int]) -> None:
        self._drafts.array[slot, 1 : 1 + len(guesses)] = guesses
        self._are_drafts_stale = True

    @property
    def guesses(self) -> Tensor:
        """They come after column 0."""
        return self._drafts.tensor

    def prepare(self, batch: Batch, slots: Ints, unsettled: dict[int, int]) -> Prepared:
        """Upload a batch's numbers, and take from them the guesses that the step before has rejected."""
        features = Features._make([*self._features.take(slots, 1).max(1).tolist(), bool(batch.guesses)])
        numbers = self._integers.array
        numbers[_LENGTHS][slots] = lengths = np.array(batch.lengths)
        numbers[_FIRST_COLUMNS][slots] = lengths - 1 if batch.first_columns is None else batch.first_columns
        drawn = np.subtract(numbers[_LENGTHS], numbers[_PROMPT_LENS], out=numbers[_DRAWN])
        if features.bans:
            numbers[_BANNED_LENS] = self._lasting_bans + self._end_bans * (drawn < self._min_tokens)
        numbers[_UNSETTLED] = 0
        numbers[_UNSETTLED, list(unsettled)] = list(unsettled.values())
        self._integers.upload()
        surplus = None
        if unsettled:
            counters = self._integers.tensor[:_UNSETTLED]
            surplus = internal.settle_guesses(counters, self._rows[_UNSETTLED], self.rejected)
        if self._are_floats_stale:
            self._floats.upload()
            self._are_floats_stale = False
        if batch.guesses and self._are_drafts_stale:
            self._drafts.upload()
            self._are_drafts_stale = False
        # There is room for the guesses that are verified, and for those that a draft then makes.
        columns = lengths.max().item() + 2 * self._drafts.array.shape[1]
        self._reserve_history(columns)
        return Prepared(features, columns + max(numbers[_SHIFTS].max().item(), 0), surplus)

    def gather(self, starts: Tensor, rows: int) -> list[Tensor]:
        """Return a batch's tokens and their positions."""
        lengths, first_columns, shifts = (self._rows[row] for row in (_LENGTHS, _FIRST_COLUMNS, _SHIFTS))
        return ops.gather_step_tokens(
            self.history, lengths, self._drafts.tensor, starts, first_columns, shifts, rows
        )

    def draw(
        self, logits: Tensor, first_rows: Tensor, features: Features, masks: Tensor | None = None
    ) -> VerifyResult:
        """Draw each slot's tokens, up to the first wrong guess or the first row without a usable logit."""
        rows, floats = self._rows, self._float_rows
        options: dict[str, Any] = {name: floats[name] for name in ("temperature", "top_p", "min_p")}
        if features.penalties:
            options = floats | {"history": self.history, "prompt_ids": self.history}
            options |= {"history_lens": rows[_DRAWN]}
            options |= dict.fromkeys(("history_starts", "prompt_lens"), rows[_PROMPT_LENS])
        if features.bans:
            options |= {"banned_tokens": self._banned.tensor, "banned_lens": rows[_BANNED_LENS]}
        if features.biases:
            options |= {"bias_ids": self._bias_ids.tensor, "bias_values": self._bias_values.tensor}
        if features.logprob_columns:
            options |= {"return_logprob": True, "num_logprobs": features.logprob_columns - 1}
        drafts = self._drafts.tensor if features.guesses else self._no_drafts
        result: VerifyResult = ops.verify_tokens(
            logits, drafts, first_rows, rows[_SEEDS], rows[_DRAWN],
            top_k=rows[_TOP_K], allowed_mask=masks, **options,
        )  # fmt: skip
        ops.append_step_tokens(self.history, rows[_LENGTHS], result.accept_tokens)
        return result

    def advance(self, result: VerifyResult, first_rows: Tensor) -> None:
        """Count the tokens that `draw` has given, so that a draft can go on from them."""
        self._count(result, first_rows, rejected=self.rejected)

    def guess(self, logits: Tensor, first_rows: Tensor, features: Features, number: int) -> None:
        """Draw a guess from a draft's logits, for each slot that has a row. The first has the number 1."""
        result = self.draw(logits, first_rows, features._replace(logprob_columns=0, guesses=0))
        self._count(result, first_rows, draft_tokens=self._drafts.tensor, guess=number)

    def _count(self, result: VerifyResult, first_rows: Tensor, **targets: Any) -> None:
        counters = self.lengths, self._rows[_DRAWN]
        internal.advance_slots(result.accept_tokens, result.accept_num, first_rows, *counters, **targets)

    def _reserve_history(self, columns: int) -> None:
        if columns > (width := self.history.shape[1]):
            wider = np.pad(self.history.numpy(), [(0, 0), (0, 2 * columns - width)])
            self.history = paddle.to_tensor(wider, place=self._place)
            self.generation += 1

    def _widened(self, mirror: Mirror, columns: int, fill: int) -> Mirror:
        old = mirror.array
        if columns <= old.shape[1]:
            return mirror
        wider = Mirror((self._slots, columns), old.dtype, self._place, fill)
        wider.array[:, : old.shape[1]] = old
        wider.upload()
        self.generation += 1
        return wider

    def _with_row(self, mirror: Mirror, slot: int, values: Sequence[float], fill: int) -> Mirror:
        mirror = self._widened(mirror, 1 << max(len(values) - 1, 0).bit_length(), fill)
        mirror.array[slot] = [*values, *[fill] * (mirror.array.shape[1] - len(values))]
        mirror.upload(slot, slot + 1)
        return mirror
