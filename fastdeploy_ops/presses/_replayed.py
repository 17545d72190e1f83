"""Presses that run the model again over the cached context, and evict after the last layer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context, Inputs, Replay
from fastdeploy_ops.presses._layer import Layer, padded
from fastdeploy_ops.presses._math import norms, output_norms, pieces
from fastdeploy_ops.presses._press import RatioPress, Room, best_overall

_QUOTED_TOKENS = 8
_AGGREGATES: dict[str, Callable[[Tensor, int], Tensor]] = {"max": paddle.max, "mean": paddle.mean}


def probe_weights(probe: Layer, keys: Tensor, lengths: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Yield some of a probe's rows, and their weights [H, G, rows, keys] on each head's `lengths` keys.

    The softmax also covers the probe's own keys, causally.
    """
    context = probe.context
    queries = probe.queries() / probe.context.head_size**0.5
    heads, group, count, size = queries.shape
    cached = keys.shape[1]
    both = paddle.concat([keys, probe.new_keys()], 1)
    absent = np.where(np.arange(cached + count) < np.array(lengths)[:, None], 0, -np.inf)
    absent[:, cached:] = 0
    for rows in pieces(count, heads * group * (cached + count)):
        seen = cached + rows.stop
        logits = paddle.matmul(
            queries[:, :, rows].reshape([heads, -1, size]), both[:, :seen], transpose_y=True
        )
        causal = np.triu(
            np.full((rows.stop - rows.start, seen), -np.inf, np.float32), cached + rows.start + 1
        )
        logits = logits.reshape([heads, group, -1, seen]).add_(context.tensor(causal))
        if min(lengths) < cached:
            logits.add_(context.tensor(absent[:, None, None, :seen]))
        yield rows, paddle.nn.functional.softmax(logits)[..., :cached]


def attention_received(probe: Layer, aggregate: str) -> Tensor:
    """[H, G, T]: each cached token's "max" or "mean" weight over the probe's rows."""
    parts = (weights for _, weights in probe_weights(probe, probe.keys, probe.lengths.tolist()))
    if aggregate == "max":
        return reduce(paddle.maximum, (weights.max(2) for weights in parts))
    return reduce(paddle.add, (weights.sum(2) for weights in parts)) / probe.inputs.rows


@dataclass
class WholeModelPress(RatioPress):
    """Spends one budget on all heads of all layers."""

    _uses_paddle_kernels = True

    def finish(self, context: Context) -> None:
        layers = Layer._all_of(context)
        if self._ratio_of(max(layer.length for layer in layers)):
            self._evict(context)

    def _evict(self, context: Context) -> None:
        raise NotImplementedError

    def _replay(self, context: Context) -> Replay:
        if context.replay is None:
            refuse("Context", "replay", f"a way to run the model, which {type(self).__name__} needs", None)
        return context.replay

    def _evict_lowest(
        self, context: Context, scores: Sequence[Tensor], layerwise: bool, added: int = 0
    ) -> None:
        """`added` tokens, after those that have scores, stay and count against the budget."""
        step = 1 if layerwise else context.layers
        heads = context.kv_heads
        every = Layer._all_of(context)
        for first in range(0, context.layers, step):
            layers = every[first : first + step]
            width = max(scores[layer.index].shape[1] for layer in layers)
            tokens = sum(int(layer.lengths.sum()) - heads * added for layer in layers)
            if self.token_budget:
                budget = (self.token_budget - added) * heads * step
            else:
                budget = tokens - int(tokens * min(self.compression_ratio + added / width, 1))
            joined = paddle.concat([padded(scores[layer.index], 1, width) for layer in layers])
            keep = best_overall(layers, joined, budget)
            for i, layer in enumerate(layers):
                layer.evict(keep[i * heads : (i + 1) * heads])


@dataclass
class KVzipPress(WholeModelPress):
    """Asks the model to repeat the context, and keeps the tokens that it looks at. It costs 2 to 3 prefills.

    The scores depend on the wording of `instruction`, and of `later_instruction` after the first chunk.
    """

    layerwise: bool = settings.flag(False)
    n_sink: int = settings.integer(4)
    kvzip_plus_normalization: bool = settings.flag(False)
    chunk_size: int = settings.integer(2048, 1)
    instruction: str = settings.instance("\n\nRepeat the text above word for word.", "a string", str)
    later_instruction: str = settings.instance(
        "\n\nRepeat word for word the part of the text above that starts with", "a string", str
    )

    def _check(self, context: Context, tokens: int) -> None:
        if self._ratio_of(tokens):
            self._replay(context)

    def extra_room(self, tokens: int) -> Room:
        wording = max(len(text.encode()) for text in (self.instruction, self.later_instruction))
        return Room(min(tokens, self.chunk_size) + wording + _QUOTED_TOKENS)

    def _evict(self, context: Context) -> None:
        self._evict_lowest(context, self._scores(context), self.layerwise)

    def _scores(self, context: Context) -> list[Tensor]:
        replay = self._replay(context)
        tokens = list(replay.tokens)
        opening = replay.opening
        scores = np.zeros((context.layers, context.kv_heads, len(tokens)), np.float32)
        scores[..., : self.n_sink] = 1

        def observe(start: int, end: int, index: int, inputs: Inputs) -> None:
            scores[index, :, start:end] = self._most_attention(
                Layer.of_probe(context, index, inputs), start, end
            )

        for start in range(opening, len(tokens), self.chunk_size):
            end = min(start + self.chunk_size, len(tokens))
            quoted = tokens[max(start - _QUOTED_TOKENS, start - self.chunk_size, opening) : start]
            request = replay.as_request(self.later_instruction if quoted else self.instruction, quoted)
            replay.probe(request + tokens[start:end], partial(observe, start, end))
        return [context.tensor(layer) for layer in scores]

    def _most_attention(self, probe: Layer, start: int, end: int) -> Tensor:
        sinks = min(self.n_sink, start)
        chunk = probe.part(start, end)
        keys = paddle.concat([probe.keys[:, :sinks], chunk.keys], 1) if sinks else chunk.keys
        divisors = norms(probe.hidden).unsqueeze(-1) if self.kvzip_plus_normalization else None
        maxima = (
            (weights if divisors is None else weights / divisors[rows]).max(2)
            for rows, weights in probe_weights(probe, keys, [keys.shape[1]] * probe.kv_heads)
        )
        most = reduce(paddle.maximum, maxima)[..., sinks:]
        return (most if divisors is None else most * output_norms(chunk, 2)).max(1)


@dataclass
class KVComposePress(WholeModelPress):
    """Feeds the context a second time, and keeps what that pass attends to.

    If `structured`, a layer's heads keep equally many tokens, and the layers share the budget.
    """

    structured: bool = settings.flag(True)
    agg_task: str = settings.choice("max", "mean")
    agg_group: str = settings.choice("mean", "max")
    agg_head: str = settings.choice("mean", "max")
    add_v_norm: bool = settings.flag(False)
    add_mean_across_heads: bool = settings.flag(True)
    keep_token_lower_bound: int = settings.integer(0)

    _check = KVzipPress._check

    def extra_room(self, tokens: int) -> Room:
        return Room(tokens)

    def _evict(self, context: Context) -> None:
        replay = self._replay(context)
        scores = list[Tensor]()
        replay.probe(
            replay.tokens, lambda i, inputs: scores.append(self._score(Layer.of_probe(context, i, inputs)))
        )
        layers = Layer._all_of(context)
        if self.structured:
            marks = [
                layer.best(own, count)
                for layer, own, count in zip(layers, scores, self._counts(layers, scores), strict=True)
            ]
        else:
            marks = self._marks(layers, scores)
        for layer, keep in zip(layers, marks, strict=True):
            layer.evict(keep)

    def _score(self, probe: Layer) -> Tensor:
        scores = _AGGREGATES[self.agg_group](attention_received(probe, self.agg_task), 1)
        if self.add_v_norm:
            scores *= norms(probe.values)
        return scores + scores.mean(0, keepdim=True) if self.add_mean_across_heads else scores

    def _budget(self, lengths: Sequence[int]) -> int:
        if self.token_budget:
            return self.token_budget * len(lengths)
        return int(sum(lengths) * (1 - self.compression_ratio))

    def _counts(self, layers: Sequence[Layer], scores: Sequence[Tensor]) -> list[int]:
        """How many of the most useful composite tokens, each the heads' j-th best, fall to each layer."""
        worth = np.full((len(layers), max(layer.length for layer in layers)), -np.inf)
        for row, own in zip(worth, scores, strict=True):
            row[: own.shape[1]] = _AGGREGATES[self.agg_head](own.sort(-1, descending=True), 0).numpy()
        worth[:, : self.keep_token_lower_bound] += 1e9
        worth[0, : layers[0].length] = worth.max(0)[: layers[0].length]
        best = np.argsort(-worth, axis=None, kind="stable")[
            : self._budget([layer.length for layer in layers])
        ]
        counts: list[int] = np.bincount(best // worth.shape[1], minlength=len(layers)).tolist()
        return counts

    def _marks(self, layers: Sequence[Layer], scores: Sequence[Tensor]) -> list[Tensor]:
        width = max(layer.length for layer in layers)
        scores = [padded(own, 1, width) for own in scores]
        sure = [
            layer.best(own, self.keep_token_lower_bound) for layer, own in zip(layers, scores, strict=True)
        ]
        budget = self._budget(np.concatenate([layer.lengths for layer in layers]).tolist())
        return paddle.split(
            best_overall(layers, paddle.concat(scores), budget, paddle.concat(sure)), len(layers)
        )
