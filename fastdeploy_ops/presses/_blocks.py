"""Presses that take the tokens in runs: a block at a time, or whole chunks."""

from dataclasses import dataclass

import numpy as np
import paddle

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array, where
from fastdeploy_ops._checks import refuse
from fastdeploy_ops._ops import internal
from fastdeploy_ops.cache._blocks import Ints, blocks_for
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._ends import ends_first
from fastdeploy_ops.presses._heads import Marks
from fastdeploy_ops.presses._keys import KeyDiffPress, KnormPress
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._scorer import ScorerPress
from fastdeploy_ops.presses._wrappers import Wrapper, even_parts, retargeted


@dataclass
class BlockPress(Wrapper):
    """Each run of `block_size` tokens competes with the survivors of those before it.

    By default that happens after the prefill, as in kvpress. With `blockwise_prefill` it happens after each
    block's attention, so later blocks see only survivors, and a head holds at most its budget and one block.
    """

    block_size: int = settings.integer(128, 1)
    blockwise_prefill: bool = settings.flag(False)

    def prefill_limit(self, tokens: int) -> int | None:
        if (
            not self.blockwise_prefill
            or not self.press._ratio_of(tokens)
            or tokens <= self.press._shortest[0]
        ):
            return None
        return self._kept(tokens) + self.block_size

    def after_prefill(self, layer: Layer) -> None:
        if not self.blockwise_prefill:
            return super().after_prefill(layer)
        if self.prefill_limit(layer.span):
            self._compete(layer, self._kept(layer.span), least=1)

    def _after_chunk(self, layer: Layer) -> None:
        if not self.blockwise_prefill:
            return
        if not (self.token_budget or layer.context.prompt_tokens):
            refuse("Context", "prompt_tokens", "the prefill's length, which a blockwise ratio needs", None)
        if self.prefill_limit(tokens := layer.context.prompt_tokens or 2**30):
            self._compete(layer, self._kept(tokens), least=self.block_size)

    def _check(self, context: Context, tokens: int) -> None:
        if self.blockwise_prefill and self._any("_reads_every_input"):
            refuse(
                type(self).__name__, "press", "a scorer that needs no inputs of evicted tokens", self.press
            )
        super()._check(context, tokens)

    def _inputs_read(self, context: Context) -> int | None:
        return 0 if self.blockwise_prefill or self.press.newest_inputs(context) == 0 else None

    def newest_inputs(self, context: Context) -> int | None:
        wanted = super().newest_inputs(context)
        # Memory must not follow the prompt, so a scorer gets at most a block's inputs.
        return self.block_size if self.blockwise_prefill and wanted is None else wanted

    def _kept(self, tokens: int) -> int:
        return int(self.press._kept_of(np.array(tokens)))

    @property
    def _is_keydiff(self) -> bool:
        """One op runs all rounds of KeyDiff, unless a user has replaced its scores."""
        score = getattr(self.press.score, "__func__", None)
        return type(self.press) is KeyDiffPress and score is ScorerPress.score

    def _cut(self, layer: Layer) -> None:
        # A norm does not depend on the other tokens, so one round gives the same survivors.
        if type(self.press) is KnormPress:
            return self.press._cut(layer)
        counts = self.press._kept_of(layer.lengths)
        if self._is_keydiff:
            return layer.evict(Marks(self._keydiff_survivors(layer, counts), counts))
        keep = Array.full((layer.kv_heads, layer.length), False, layer.context.place, paddle.bool)
        for heads, part in even_parts(layer):
            keep[heads, : part.length] = self._survivors(part, self._kept(part.length))
        layer.evict(Marks(keep, counts))

    def _keydiff_survivors(self, layer: Layer, counts: Ints) -> Array:
        """The marks are [H, T]."""
        keep = internal.keydiff_rounds(
            **layer._arguments,
            counts=layer._per_head(counts),
            most_kept=int(counts.max()),
            block_size=self.block_size,
            rounds=blocks_for(int((layer.lengths - counts).max()), self.block_size),
            unscored=layer._unscored_flags(),
        )
        return layer._from_op(keep)

    def _survivors(self, layer: Layer, kept: int) -> Array:
        """The marks are [H, T]. The cache changes only at the end, so a 4-bit one is read once."""
        press, context = retargeted(self.press, token_budget=kept), layer.context
        keep = Array.full((layer.kv_heads, layer.length), True, context.place, paddle.bool)
        width = min(kept + self.block_size, layer.length)
        rivals = Array.full((layer.kv_heads, width), context._places(width), context.place, paddle.int32)
        for start in range(kept, layer.length, self.block_size):
            end = min(start + self.block_size, layer.length)
            part = layer._picked(rivals, end)
            survives = part.best(press._scores(part), kept).tensor()
            width = kept + min(self.block_size, layer.length - end)
            rivals = Array.of(internal.advance_rivals(rivals.tensor(), survives, keep.tensor(), end, width))
        return keep

    def _compete(self, layer: Layer, kept: int, least: int) -> None:
        """It evicts until fewer than `least` tokens have yet to compete."""
        press = retargeted(self.press, token_budget=kept)
        while layer.length >= kept + least:
            # The op pays when it saves the compactions between several rounds.
            if self._is_keydiff and layer.length >= kept + self.block_size + least:
                waiting = (layer.length - kept) % least
                rivals = layer._view(layer.heads, layer._starts, layer.length - waiting)
                marks = self._keydiff_survivors(rivals, np.full_like(rivals.lengths, kept))
            else:
                rivals = layer._view(layer.heads, layer._starts, min(kept + self.block_size, layer.length))
                marks = rivals.best(press._scores(rivals), kept)
            layer.evict(Marks(marks, layer.lengths - rivals.length + kept))


@dataclass
class ChunkKVPress(Wrapper):
    """All heads keep the same whole runs of `chunk_length` tokens, those with the best mean score."""

    chunk_length: int = settings.integer(20, 1)

    def _cut(self, layer: Layer) -> None:
        tokens, size, context = layer.length, self.chunk_length, layer.context
        if tokens < size:
            return self.press._cut(layer)
        scores, chunks = self.press._scores(layer), -(-tokens // size)
        if not layer._is_even:
            scores = where(layer._exists(), scores, 0)
        sizes = (tokens - context._places(chunks) * size).at_most(size)
        means = scores.sum(0).padded(0, chunks * size).split_axis(0, size).sum(1) / sizes
        kept = self.token_budget // size if self.token_budget else int(chunks * (1 - self.compression_ratio))
        if ends := self.press._protected(layer.lengths):
            # The mean of a short last chunk rounds differently from that of the others.
            means = ends_first(context, means[None], ends.sinks // size, chunks, [chunks], tolerance=1e-4)
        counts = (context._array([[count]], np.int32).source for count in (chunks, max(kept, 1)))
        best = Array.of(
            ops.select_per_head(means.tensor(1, 1, chunks), *counts, unscored=layer._unscored_flags())
        )
        keep = Array.full((layer.kv_heads, chunks, size), best[0, :, :, None], context.place, paddle.bool)
        layer.evict(keep.reshape(layer.kv_heads, -1)[:, :tokens])
