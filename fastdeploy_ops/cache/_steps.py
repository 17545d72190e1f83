"""A step of a paged cache: its slots grow, its layers attend, and 4-bit slots pack their newest tokens."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._library import library
from fastdeploy_ops._transfers import Download, Mirror, empty
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.cache._ledger import FULL_RESIDUAL, Ledger, Tokens
from fastdeploy_ops.cache._pool import Pool

_PACKED_NAMES = ("packed_codes", "packed_ranges", "packed_tables", "packed_lens")
# The rows of the numbers that a step uploads.
_STARTS, _COUNTS, _LENGTHS, _MISSING, _PACKED_LENGTHS, _TO_PACK = _ROWS = range(6)


def named_packed(packed: tuple[Tensor, ...]) -> dict[str, Any]:
    return dict(zip(_PACKED_NAMES, packed, strict=True))


class Step(NamedTuple):
    layers: range
    tokens: int
    longest: int  # The most tokens of one slot.
    reads_packed: bool
    has_packed_tokens: bool  # A slot that grows has some from earlier steps.
    starts: Tensor


class Steps:
    def __init__(self, plain: Pool, packed: Pool | None) -> None:
        self._plain, self._packed = plain, packed
        layers, heads = plain.ledger.heads_shape
        self._layers, self._slots = layers, len(plain.ledger.lengths)
        self.is_quantized = np.full(self._slots, packed is not None)
        self.current: Step | None = None
        self.latest_counts = np.zeros(self._slots, np.int64)  # Of the last step that gave the slot tokens.

        place = plain.tensors[0].place
        self._numbers = Mirror((len(_ROWS), self._slots + 1), np.int32, place)
        self._rows = [self._numbers.tensor[row] for row in _ROWS]
        self._starts = {self._slots: self._rows[_STARTS]}
        self._missing, self._missing_on_host = self._rows[_MISSING][:1], Download(np.int32)
        self._to_pack = empty([layers, self._slots, heads], self._missing.dtype, place)
        self._to_pack_by_layer = [self._to_pack[layer] for layer in range(layers if packed else 0)]

    @contextlib.contextmanager
    def step(
        self, counts: Ints, layer: int | None = None, slots: int | None = None, surplus: Tensor | None = None
    ) -> Iterator[Step]:
        """If only the first `slots` have tokens, the ops can skip the others.

        `surplus` has each slot's rejected guesses that the ledger still counts. Such a slot must not pack.
        """
        ledger = self._plain.ledger
        layers = range(self._layers) if layer is None else range(layer, layer + 1)
        # A graph of a cache that is all 4-bit must suit every step.
        reads_packed = bool(self.is_quantized @ counts or self.is_quantized.all())
        to_pack = self._tokens_to_pack(counts, layers) if reads_packed else {}
        self._grow(counts, layer, to_pack)
        try:
            self._publish(counts, to_pack, reads_packed, surplus)
            tokens = self._numbers.array.item(_STARTS, -1)
            has_packed_tokens = reads_packed and self._has_packed_tokens(counts, layer)
            self.current = Step(
                layers, tokens, int(counts.max()), reads_packed, has_packed_tokens, self._starts_of(slots)
            )
            yield self.current
            # This waits for the work before the step, and not for the step's own.
            if missing := self._missing_on_host.wait().item():
                raise RuntimeError(
                    f"PagedCache.step: expected a block for every token, got {missing:,} missing blocks in "
                    "the device's tables. Something other than the cache has written to them."
                )
        except BaseException:
            self._undo(counts, layers, to_pack)
            raise
        finally:
            self.current = None
        np.copyto(self.latest_counts, counts, where=counts > 0)
        for slot, packed in to_pack.items():
            self._packed_ledger.grow(slot, packed)
            ledger.truncate(slot, ledger.head_lengths(slot) - packed, transient=True)

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        starts_early: bool = False,
        **norms: Any,
    ) -> Tensor:
        """`norms` are keywords of `rope_and_cache`."""
        assert self.current
        _, _, longest, reads_packed, has_packed_tokens, starts = self.current
        plain = self._plain.layers[layer]
        q = ops.rope_and_cache(
            q,
            k,
            v,
            positions,
            cos,
            sin,
            starts,
            *plain,
            interleaved=interleaved,
            starts_early=starts_early,
            **norms,
        )
        if not self._packed or not reads_packed:
            return ops.paged_attention(q, starts, *plain, max_query_len=longest, starts_early=starts_early)
        packed = self._packed.layers[layer]
        # Hopper's fast prefill reads no packed tokens, and a prompt has none. A graph must suit any step.
        keywords = named_packed(packed) if has_packed_tokens or library().is_capturing(q) else {}
        out = ops.paged_attention(
            q, starts, *plain, **keywords, max_query_len=longest, starts_early=starts_early
        )
        ops.quantize_cache(*plain[:3], self._to_pack_by_layer[layer], *packed)
        return out

    def _has_packed_tokens(self, counts: Ints, layer: int | None) -> bool:
        ledger = self._packed_ledger
        if layer is None:
            return bool(ledger.lengths @ counts)
        return any(max(ledger.layer_lengths(slot, layer)) for slot in np.flatnonzero(counts).tolist())

    def _tokens_to_pack(self, counts: Ints, layers: range) -> dict[int, Ints]:
        """For the slots that this step quantises: those that prefill, and those with a full residual."""
        plain, packed, to_pack = self._plain.ledger, self._packed_ledger, {}
        is_settled = (packed.lengths > 0) & (plain.lengths < FULL_RESIDUAL) & (len(layers) == self._layers)
        for slot in np.flatnonzero(self.is_quantized & (counts > 0) & ~is_settled).tolist():
            residuals = plain.head_lengths(slot)
            residual = residuals[layers].max()
            if residual >= FULL_RESIDUAL or residual + packed.head_lengths(slot)[layers].max() == 0:
                to_pack[slot] = (residuals + counts[slot]) * self._in(layers)
        return to_pack

    def _grow(self, counts: Ints, layer: int | None, to_pack: dict[int, Ints]) -> None:
        ledger, added = self._plain.ledger, dict[int, Tokens]()
        for slot in np.flatnonzero(counts > (ledger.slack if layer is None else 0)).tolist():
            count = counts.item(slot)
            added[slot] = count if layer is None else count * self._in(range(layer, layer + 1))
        if to_pack:
            self._packed_ledger.require(to_pack)
        if added:
            ledger.require(added, transient=to_pack)
        for slot, tokens in added.items():
            ledger.reserve(slot, tokens, transient=slot in to_pack)
            if not isinstance(tokens, int):
                ledger.grow(slot, tokens)
        if layer is None:
            ledger.advance(counts)
        # The packed lengths stay as they are until the step ends.
        for slot, tokens in to_pack.items():
            self._packed_ledger.reserve(slot, tokens)

    def _publish(
        self, counts: Ints, to_pack: dict[int, Ints], reads_packed: bool, surplus: Tensor | None
    ) -> None:
        numbers, rows, plain = self._numbers.array, self._rows, self._plain
        numbers[_STARTS, 1:], numbers[_COUNTS, :-1] = counts.cumsum(), counts
        numbers[_LENGTHS, :-1] = plain.ledger.lengths
        packed = self._packed if reads_packed else None
        if packed:
            numbers[_PACKED_LENGTHS, :-1], numbers[_TO_PACK] = packed.ledger.lengths, 0
            numbers[_TO_PACK, list(to_pack)] = plain.ledger.lengths[list(to_pack)]
        self._numbers.upload()
        plain.publish()
        plain.set_lens(rows[_LENGTHS], rows[_COUNTS], self._missing, surplus)
        if packed:
            ops.set_cache_lens(self._to_pack, rows[_TO_PACK], plain.shortfalls.tensor)
            packed.publish()
            packed.set_lens(rows[_PACKED_LENGTHS], None, self._missing)
        self._missing_on_host.start(self._missing)

    def _undo(self, counts: Ints, layers: range, to_pack: dict[int, Ints]) -> None:
        ledger = self._plain.ledger
        for slot in np.flatnonzero(counts).tolist():
            ledger.truncate(slot, ledger.head_lengths(slot) - counts[slot] * self._in(layers), transient=True)
        for slot, tokens in to_pack.items():
            before = self._packed_ledger.head_lengths(slot)
            self._packed_ledger.grow(slot, tokens)
            self._packed_ledger.truncate(slot, before)

    @property
    def _packed_ledger(self) -> Ledger:
        assert self._packed
        return self._packed.ledger

    def _starts_of(self, slots: int | None) -> Tensor:
        slots = min(slots or self._slots, self._slots)
        if slots not in self._starts:
            self._starts[slots] = self._rows[_STARTS][: slots + 1]
        return self._starts[slots]

    def _in(self, layers: range) -> Ints:
        """1 for each head of these layers, and 0 for the others."""
        marks = np.zeros(self._plain.ledger.heads_shape, np.int64)
        marks[layers] = 1
        return marks
