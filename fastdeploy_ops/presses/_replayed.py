"""These presses run the model again over the cached context, and evict after the last layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array, concatenate
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context, Replay
from fastdeploy_ops.presses._heads import best_overall
from fastdeploy_ops.presses._history import Inputs
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import output_norms, received_attention
from fastdeploy_ops.presses._press import Room
from fastdeploy_ops.presses._scorer import RatioPress

_QUOTED_TOKENS = 8
# The opening must leave the user's text this much of its even share of the budget, or answers get lost.
_LEAST_TEXT_SHARE = 0.25
# A text has at most a token for each byte, and one that SentencePiece puts in front. A request has two texts.
LEADING_TOKENS = 2
_AGGREGATES = {"max": Array.max, "mean": Array.mean}


def attention_received(probe: Layer, aggregate: str) -> Array:
    """Return each cached token's "max" or "mean" weight over the probe's rows, as [H, G, T]."""
    arrays = probe._queries(), probe._keys, probe._head_lengths
    weights = received_attention(*arrays, own_keys=probe._new_keys(), aggregate=aggregate)
    return weights if aggregate == "max" else weights / probe.inputs.rows


def _stacked(scores: Sequence[Array], value: float = 0) -> Array:
    """Stack the layers' scores, padded to one width."""
    width = max(in_layer.shape[-1] for in_layer in scores)
    return concatenate([in_layer.padded(-1, width, value)[None] for in_layer in scores])


def evict_lowest(
    press: RatioPress, context: Context, scores: Sequence[Array], layerwise: bool, added: int = 0
) -> None:
    """Spend the press's budget on all layers together, or on each.

    `added` tokens, after those that have scores, stay and count against the budget.
    """
    step = 1 if layerwise else context.layers
    heads = context.kv_heads
    every = Layer._all_of(context)
    for first in range(0, context.layers, step):
        layers = every[first : first + step]
        width = max(scores[layer.index].shape[1] for layer in layers)
        tokens = sum(int(layer.lengths.sum()) - heads * added for layer in layers)
        if press.token_budget:
            budget = (press.token_budget - added) * heads * step
        else:
            budget = tokens - int(tokens * min(press.compression_ratio + added / width, 1))
        keep = best_overall(layers, _stacked([scores[layer.index] for layer in layers]), budget)
        for row, layer in enumerate(layers):
            layer.evict(keep[row])


@dataclass
class WholeModelPress(RatioPress):
    """Such a press spends one budget on all heads of all layers."""

    def _finish(self, context: Context) -> None:
        layers = Layer._all_of(context)
        if self._ratio_of(max(layer.length for layer in layers)):
            self._evict(context)

    def _evict(self, context: Context) -> None:
        raise NotImplementedError

    def _kept_opening(self, context: Context, tokens: int, added: int = 0) -> int:
        """Return the length of the chat template's opening if the budget can spare it, and otherwise 0."""
        opening = context.replay.opening if context.replay else 0
        budget = (self.token_budget or tokens * (1 - self.compression_ratio)) - added
        even_share = budget * (tokens - opening) / max(tokens, 1)
        return opening if budget - opening >= max(_LEAST_TEXT_SHARE * even_share, 0) else 0

    def _replay(self, context: Context) -> Replay:
        if context.replay is None:
            refuse("Context", "replay", f"a way to run the model, which {type(self).__name__} needs", None)
        return context.replay


@dataclass
class KVzipPress(WholeModelPress):
    """KVzip asks the model to repeat the context, and keeps what it looks at. That costs 2 to 3 prefills.

    The chat template's opening, with its system prompt, stays if the budget has room for it.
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
        return Room(self._longest_pass(tokens) if self._ratio_of(tokens) else 0)

    def _longest_pass(self, tokens: int) -> int:
        """Return a bound on the tokens of one extra pass, not counting the bytes of the template's suffix."""
        longest = len(self.instruction.encode()) + min(tokens, self.chunk_size)
        if tokens > self.chunk_size:
            quoted, chunk = (
                min(_QUOTED_TOKENS, self.chunk_size),
                min(tokens - self.chunk_size, self.chunk_size),
            )
            longest = max(longest, len(self.later_instruction.encode()) + quoted + chunk)
        return longest + LEADING_TOKENS

    def _evict(self, context: Context) -> None:
        evict_lowest(self, context, self._scores(context), self.layerwise)

    def _scores(self, context: Context, added: int = 0) -> list[Array]:
        replay = self._replay(context)
        tokens = list(replay.tokens)
        # An opening that the budget cannot spare is repeated and scored like the text after it.
        opening = self._kept_opening(context, len(tokens), added)
        scores = Array.full((context.layers, context.kv_heads, len(tokens)), np.inf, context.place)

        def observe(start: int, end: int, index: int, inputs: Inputs) -> None:
            scores[index, :, start:end] = self._most_attention(
                Layer.of_probe(context, index, inputs), start, end
            )

        for start in range(opening, len(tokens), self.chunk_size):
            end = min(start + self.chunk_size, len(tokens))
            quoted = tokens[max(start - _QUOTED_TOKENS, start - self.chunk_size, opening) : start]
            request = replay.as_request(self.later_instruction if quoted else self.instruction, quoted)
            replay.probe(request + tokens[start:end], partial(observe, start, end))
        return [scores[index] for index in range(context.layers)]

    def _most_attention(self, probe: Layer, start: int, end: int) -> Array:
        sinks, chunk = min(self.n_sink, start), probe.part(start, end)
        keys = concatenate([probe.part(0, sinks)._keys, chunk._keys], 1) if sinks else chunk._keys
        most = received_attention(
            probe._queries(),
            keys,
            Array.of(probe._per_head(keys.shape[1]))[0],
            own_keys=probe._new_keys(),
            row_weights=1 / probe._hidden.norms() if self.kvzip_plus_normalization else None,
            aggregate="max",
        )[..., sinks:]
        return (most * output_norms(chunk, 2) if self.kvzip_plus_normalization else most).max(1)


@dataclass
class KVComposePress(WholeModelPress):
    """KVCompose feeds the context a second time, and keeps what that pass attends to.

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
        return Room(tokens if self._ratio_of(tokens) else 0)

    def _evict(self, context: Context) -> None:
        replay = self._replay(context)
        scores = list[Array]()
        replay.probe(
            replay.tokens, lambda i, inputs: scores.append(self._score(Layer.of_probe(context, i, inputs)))
        )
        layers = Layer._all_of(context)
        if self.structured:
            counts = self._counts(layers, scores)
            marks = [layer.best(scores[layer.index], counts[layer.index]) for layer in layers]
        else:
            marks = self._marks(layers, scores)
        for layer, keep in zip(layers, marks, strict=True):
            layer.evict(keep)

    def _score(self, probe: Layer) -> Array:
        scores = _AGGREGATES[self.agg_group](attention_received(probe, self.agg_task), 1)
        if self.add_v_norm:
            scores *= probe._values.norms()
        return scores + scores.mean(0) if self.add_mean_across_heads else scores

    def _budget(self, lengths: Sequence[int]) -> int:
        if self.token_budget:
            return self.token_budget * len(lengths)
        return int(sum(lengths) * (1 - self.compression_ratio))

    def _counts(self, layers: Sequence[Layer], scores: Sequence[Array]) -> Array:
        """Count each layer's share of the best composite tokens. One is made of all heads' j-th best."""
        context, lengths = layers[0].context, np.array([layer.length for layer in layers])
        worth = _stacked(
            [
                _AGGREGATES[self.agg_head](in_layer.take(in_layer.falling_order(), 1), 0)
                for in_layer in scores
            ],
            -np.inf,
        )
        worth[0] = worth.max(0)
        budget, sure = self._budget(lengths.tolist()), np.minimum(lengths, self.keep_token_lower_bound)
        # The tokens below the lower bound come first, by their worth if the budget has no room for them all.
        has_room = budget >= sure.sum()
        forced = Array.full(
            worth.shape,
            context._places(worth.shape[1]) < self.keep_token_lower_bound * has_room,
            worth.place,
            paddle.bool,
        )
        keep = ops.select_across_heads(
            worth[None].tensor(),
            context._array([lengths if has_room else sure], np.int32).source,
            context._array([budget], np.int64).source,
            forced=forced[None].tensor(),
        )
        return Array.of(keep)[0].sum(1).at_least(1)

    def _marks(self, layers: Sequence[Layer], scores: Sequence[Array]) -> list[Array]:
        joined = _stacked(scores)
        sure = [layer.best(joined[layer.index], self.keep_token_lower_bound) for layer in layers]
        budget = self._budget(np.concatenate([layer.lengths for layer in layers]).tolist())
        keep = best_overall(layers, joined, budget, _stacked(sure))
        return [keep[layer.index] for layer in layers]
