"""The model's forward passes over the cache."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._transfers import Mirror, uploaded
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.cache._elastic import FIRST_LENGTH, ElasticCache
from fastdeploy_ops.engine._models.layers import ResidualStream, Rows, all_rows
from fastdeploy_ops.engine._models.rope import Rope
from fastdeploy_ops.engine._models.transformer import Attend, Model
from fastdeploy_ops.engine._runner.graphs import padded_rows
from fastdeploy_ops.engine._runner.observers import LayerInputs

# Given each slot's first row and the number of rows, it returns the rows' tokens and positions.
Gather = Callable[[Tensor, int], Sequence[Tensor]]


class Watch(NamedTuple):
    """A pass with a watch shows each layer's inputs, after its attention.

    Attributes:
        rows: For each slot, of how many of its newest tokens.
        by_layer: Each layer is a step of its own, so that `see` can shrink it before the next one grows.
    """

    rows: Mapping[int, int]
    see: Callable[[int, LayerInputs], None]
    by_layer: bool


class Angles:
    """RoPE's cosines and sines. `positions` is the tables' length, and changes when they move."""

    def __init__(self, rope: Rope, place: Any) -> None:
        self._rope, self._place, self.positions = rope, place, 0
        self.reserve(FIRST_LENGTH // 2)

    def reserve(self, positions: int) -> None:
        if positions > self.positions:
            cos, sin = self._rope.tables(2 * positions)
            self.tables = paddle.to_tensor(cos, place=self._place), paddle.to_tensor(sin, place=self._place)
            self.positions = 2 * positions


class Forward:
    """A model, its cache and RoPE's tables."""

    def __init__(self, model: Model, cache: ElasticCache) -> None:
        self.model, self.cache = model, cache
        self.place, self.slots = model.embeddings.place, len(cache.steps.is_quantized)
        self._wanted = Mirror((1,), np.int64, self.place)
        self.angles = Angles(model.config.rope, self.place)

    def decode(self, tokens: Tensor, positions: Tensor) -> ResidualStream:
        """Return every row of the last layer. It must be called inside a step of the cache."""
        return self.model.hidden_states(tokens, functools.partial(self._attend, positions), all_rows)

    def picker(self, wanted: list[int]) -> Rows:
        """Return a function that takes these rows. It lasts until the next call."""
        if len(wanted) > len(self._wanted.array):
            self._wanted = Mirror((2 * len(wanted),), np.int64, self.place)
        self._wanted.array[: len(wanted)] = wanted
        self._wanted.upload(0, len(wanted))
        return functools.partial(ops.embedding_lookup, self._wanted.tensor[: len(wanted)])

    def hidden_states(
        self, counts: Ints, gather: Gather, pick: Rows, watch: Watch | None, surplus: Tensor | None
    ) -> ResidualStream:
        """Feed each slot its count of tokens, and return the rows that `pick` takes from the last layer."""
        if watch and watch.by_layer:
            starts = np.cumsum([0, *counts], dtype=np.int32)
            tokens, positions = gather(uploaded(starts, self.place), starts.item(-1))
            return self.model.hidden_states(tokens, self._attend_watched(counts, positions, watch), pick)
        used_slots = padded_rows(np.flatnonzero(counts).item(-1) + 1)
        with self.cache.steps.step(counts, slots=used_slots, surplus=surplus) as step:
            tokens, positions = gather(step.starts, step.tokens)
            if watch:
                return self.model.hidden_states(tokens, self._attend_watched(counts, positions, watch), pick)
            return self.model.hidden_states(tokens, functools.partial(self._attend, positions), pick)

    def run_aside(self, slot: int, tokens: Sequence[int], position: int, watch: Watch, model: Model) -> None:
        """Feed one slot some tokens that are not its sequence's, perhaps through an adapted model."""
        counts = np.zeros(self.slots, np.int64)
        counts[slot] = len(tokens)
        self.angles.reserve(position + len(tokens))
        ids, positions = (
            uploaded(np.array(values, np.int64), self.place)
            for values in (tokens, range(position, position + len(tokens)))
        )
        model.hidden_states(ids, self._attend_watched(counts, positions, watch), lambda rows: rows[-1:])

    def _attend(self, positions: Tensor, layer: int, _: object, qkv: Tensor) -> Tensor:
        # The step's positions, tables and lengths were written before its embeddings.
        return self._cache_and_attend(positions, layer, qkv, starts_early=True)

    def _cache_and_attend(self, positions: Tensor, index: int, qkv: Tensor, starts_early: bool) -> Tensor:
        """Every pass goes through it, so a cached key has the same bits whether or not a press watches."""
        layer, interleaved = self.model.layers[index], self.model.info.interleaved
        q, k, v = layer.split(qkv, normalizes=False)
        return self.cache.steps.attend(
            index, q, k, v, positions, *self.angles.tables, interleaved, starts_early, **layer.norm_keywords()
        )

    def _attend_watched(self, counts: Ints, positions: Tensor, watch: Watch) -> Attend:
        ends = counts.cumsum().tolist()
        wanted = {
            slot: range(ends[slot] - rows, ends[slot]) for slot, rows in sorted(watch.rows.items()) if rows
        }
        bounds = [0, *itertools.accumulate(map(len, wanted.values()))]
        pick: Rows = all_rows
        # Only a copy lets go of the other rows.
        if 0 < bounds[-1] < ends[-1]:
            indices = uploaded(np.concatenate([*wanted.values()], dtype=np.int64), self.place)
            pick = functools.partial(ops.embedding_lookup, indices)

        def attend(layer: int, normed: Callable[[Rows], Tensor], qkv: Tensor) -> Tensor:
            with self.cache.step(counts, layer) if watch.by_layer else contextlib.nullcontext():
                attended = self._cache_and_attend(positions, layer, qkv, starts_early=False)
            inputs = (*map(pick, self.model.layers[layer].split(qkv)[:2]), normed(pick)) if wanted else ()
            slots = zip(wanted, itertools.pairwise(bounds), strict=True)
            watch.see(
                layer, {slot: tuple(rows[start:end] for rows in inputs) for slot, (start, end) in slots}
            )
            return attended

        return attend
