"""Runs a planned batch through the model, from buffers that keep their addresses. It waits for nothing."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._ops.sampling import VerifyResult
from fastdeploy_ops._transfers import Mirror, uploaded
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.engine._draws import Downloads, Draws
from fastdeploy_ops.engine._graphs import MOST_GRAPH_ROWS, Graphs, padded_rows
from fastdeploy_ops.engine._kv_cache import FIRST_LENGTH, KVCache
from fastdeploy_ops.engine._logprobs import score_prompt
from fastdeploy_ops.engine._models.layers import ResidualStream, Rows
from fastdeploy_ops.engine._models.transformer import Attend, Model
from fastdeploy_ops.engine._request import Request
from fastdeploy_ops.engine._sampler import Fail, Features, Sampler
from fastdeploy_ops.engine._scheduler import Batch

# Two steps can be in flight, with two batches each.
_BATCHES_IN_FLIGHT = 4


class Watch(NamedTuple):
    """Shows each layer's q, k and attention input, after its attention.

    Attributes:
        rows: For each slot, of how many of its newest tokens.
        see: Takes the layer's index, and those three tensors for each slot that has rows.
        by_layer: Each layer is a step of its own, so that `see` can shrink it before the next one grows.
    """

    rows: Mapping[int, int]
    see: Callable[[int, Mapping[int, tuple[Tensor, ...]]], None]
    by_layer: bool


class Runner:
    def __init__(self, model: Model, cache: KVCache, fail: Fail) -> None:
        self.model, self.cache, self.fail = model, cache, fail
        self._place, self._slots = model.embeddings.place, len(cache.ledger.lengths)
        self.sampler = Sampler(self._slots, model.config.vocab, self._place)
        self.graphs: Graphs[VerifyResult] | None = Graphs(self._place) if self._place.is_gpu_place() else None
        self._downloads = itertools.cycle([Downloads() for _ in range(_BATCHES_IN_FLIGHT)])
        self._first_rows = Mirror((self._slots + 1,), np.int32, self._place)
        self._wanted = Mirror((1,), np.int64, self._place)
        self._positions = 0
        self._reserve_positions(FIRST_LENGTH // 2)

    def place(self, request: Request) -> None:
        self.cache.steps.is_quantized[request.slot] = request.is_quantized
        self.sampler.place(request)

    def launch(self, batch: Batch, watch: Watch | None = None) -> Draws | None:
        slots = np.fromiter([request.slot for request in batch.requests], np.int64)
        counts = np.zeros(self._slots, np.int64)
        rows = sum(batch.counts)
        counts[slots] = batch.counts if rows > len(slots) else 1
        features, positions = self.sampler.prepare(batch.requests, slots, batch.has_prefill)
        self._reserve_positions(positions)
        if batch.has_prefill or watch:
            return self._launch_mixed(batch, counts, features, watch)

        # Every row of a decode step is drawn from, so its shape is all that tells it from another.
        graphs = self.graphs if rows <= MOST_GRAPH_ROWS else None
        rows, used_slots = padded_rows(rows) if graphs else rows, padded_rows(slots.max().item() + 1)
        if features.masks:
            self.sampler.prepare_masks(sorted(batch.requests, key=lambda r: r.slot), rows, self.fail)
        with self.cache.steps.step(counts, slots=used_slots) as step:
            decode = functools.partial(self._decode, step.starts, rows, features)
            layout = self.cache.generation, self.sampler.generation, self._positions
            shape = rows, used_slots, step.longest.bit_length(), step.reads_packed, features
            result = graphs.run(layout, shape, decode) if graphs else decode()
            return Draws(batch.requests, slots, features, result, next(self._downloads))

    def run_aside(
        self, slot: int, tokens: Sequence[int], position: int, watch: Watch | None, model: Model
    ) -> None:
        """Feed one slot some tokens that are not its request's."""
        counts = np.zeros(self._slots, np.int64)
        counts[slot] = len(tokens)
        self._reserve_positions(position + len(tokens))
        ids, positions = (
            uploaded(np.array(values, np.int64), self._place)
            for values in (tokens, range(position, position + len(tokens)))
        )
        attend = self._attend_watched(counts, positions, watch or Watch({}, lambda *_: None, True))
        model.hidden_states(ids, attend, lambda rows: rows[-1:])

    def _decode(self, starts: Tensor, rows: int, features: Features) -> VerifyResult:
        tokens, positions = self.sampler.tokens(starts, rows)
        logits = self.model.logits(tokens, functools.partial(self._attend, positions), lambda rows: rows)
        return self.sampler.draw(logits, starts, features)

    def _launch_mixed(
        self, batch: Batch, counts: Ints, features: Features, watch: Watch | None
    ) -> Draws | None:
        """Only some rows need logits: those that are drawn from, and those that score a prompt."""
        starts, drawn_rows = np.cumsum([0, *counts]), np.zeros_like(counts)
        drawing, scored, wanted = [], [], list[int]()
        for request in batch.requests:
            if counts[request.slot] >= request.unfed and not request.is_context:
                drawing.append(request)
                drawn_rows[request.slot] = 1 + len(request.guesses)
        in_row_order = sorted(drawing, key=lambda request: request.slot)
        for request in in_row_order:
            wanted += range(starts[request.slot + 1] - drawn_rows[request.slot], starts[request.slot + 1])
        drawn = len(wanted)
        for request in batch.requests:
            if columns := range(
                request.unscored.start, min(request.unscored.stop, request.fed + counts[request.slot])
            ):
                first = starts[request.slot] + columns.start - request.fed
                scored.append((request, columns, len(wanted)))
                wanted += range(first, first + len(columns))
        if features.masks and drawing:
            self.sampler.prepare_masks(in_row_order, drawn, self.fail)

        stream = self._hidden_states(counts, starts, wanted or [0], watch)
        model = self.model
        if scored:
            normed = stream.normalized(model.norm)
            for request, columns, first in scored:
                score_prompt(
                    request, columns, normed[first : first + len(columns)], model.head, model.config.vocab
                )
        if not drawing:
            return None
        logits = model.head(normed[:drawn]) if scored else stream.project(model.norm, model.head)
        self._first_rows.array[1:] = drawn_rows.cumsum()
        self._first_rows.upload()
        result = self.sampler.draw(logits, self._first_rows.tensor, features)
        slots = np.array([request.slot for request in drawing])
        return Draws(drawing, slots, features, result, next(self._downloads))

    def _hidden_states(
        self, counts: Ints, starts: Ints, wanted: list[int], watch: Watch | None
    ) -> ResidualStream:
        if len(wanted) > len(self._wanted.array):
            self._wanted = Mirror((2 * len(wanted),), np.int64, self._place)
        self._wanted.array[: len(wanted)] = wanted
        self._wanted.upload(0, len(wanted))
        pick = functools.partial(ops.embedding_lookup, self._wanted.tensor[: len(wanted)])
        if watch and watch.by_layer:
            on_device = paddle.to_tensor(starts.astype(np.int32), place=self._place)
            tokens, positions = self.sampler.tokens(on_device, starts.item(-1))
            return self.model.hidden_states(tokens, self._attend_watched(counts, positions, watch), pick)
        with self.cache.steps.step(counts, slots=padded_rows(np.flatnonzero(counts).item(-1) + 1)) as step:
            tokens, positions = self.sampler.tokens(step.starts, step.tokens)
            if watch:
                return self.model.hidden_states(tokens, self._attend_watched(counts, positions, watch), pick)
            return self.model.hidden_states(tokens, functools.partial(self._attend, positions), pick)

    def _attend(self, positions: Tensor, layer: int, _: object, qkv: Tensor) -> Tensor:
        # The step's positions, tables and lengths were written before its embeddings.
        return self._cache_and_attend(positions, layer, qkv, starts_early=True)

    def _cache_and_attend(self, positions: Tensor, layer: int, qkv: Tensor, starts_early: bool) -> Tensor:
        """Every step goes through it, so a cached key has the same bits whether or not a press watches."""
        own, interleaved = self.model.layers[layer], self.model.info.interleaved
        q, k, v = own.split(qkv, normalizes=False)
        return self.cache.steps.attend(
            layer, q, k, v, positions, *self._angles, interleaved, starts_early, **own.norm_keywords()
        )

    def _attend_watched(self, counts: Ints, positions: Tensor, watch: Watch) -> Attend:
        ends = counts.cumsum().tolist()
        wanted = {
            slot: range(ends[slot] - rows, ends[slot]) for slot, rows in sorted(watch.rows.items()) if rows
        }
        bounds = [0, *itertools.accumulate(map(len, wanted.values()))]
        pick: Rows = lambda rows: rows  # noqa: E731
        # Only a copy lets go of the other rows.
        if 0 < bounds[-1] < ends[-1]:
            indices = uploaded(np.concatenate([*wanted.values()], dtype=np.int64), self._place)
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

    def _reserve_positions(self, positions: int) -> None:
        if positions > self._positions:
            self._positions = 2 * positions
            cos, sin = self.model.config.rope.tables(self._positions)
            self._angles = paddle.to_tensor(cos, place=self._place), paddle.to_tensor(sin, place=self._place)
