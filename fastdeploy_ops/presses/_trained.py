"""These variants of KVzip need data from training, which this package does not do."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._arrays import Array, Function, Reduction, dot, matmul, reduce
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._data import Arrays, Source, data_for, data_setting
from fastdeploy_ops.presses._ends import ends_first
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import product_dtype, with_ends
from fastdeploy_ops.presses._press import Room
from fastdeploy_ops.presses._replayed import KVzipPress, WholeModelPress, evict_lowest

# From this length on, the protected window has a fixed size.
_LONG_CONTEXT = 32_000


@dataclass
class FastKVzipPress(WholeModelPress):
    """A gate in each layer predicts KVzip's scores from the layer's input. The docs list its arrays."""

    layerwise: bool = settings.flag(False)
    n_sink: int = settings.integer(4)
    window_size: int = settings.integer(4096)
    window_ratio: float = settings.number(0.02, 0, 1)
    data: Source | None = data_setting("FastKVzip")
    _reads_every_input = True

    def _gates(self, context: Context, width: int | None = None) -> Arrays:
        take = partial(data_for(self, context.model).take, type(self).__name__)
        layers = context.layers
        size = take("anchors", layers, context.kv_heads, None, None).shape[3]
        heads = take("query_offset", layers, None).shape[1]
        if heads % context.kv_heads:
            refuse(type(self).__name__, "data", f"offsets for a multiple of {context.kv_heads} heads", heads)
        shapes = {
            "query_weight": (width, heads * size),
            "query_bias": (heads * size,),
            "query_gain": (size,),
            "query_offset": (heads,),
            "key_weight": (width, context.kv_heads * size),
            "key_gain": (size,),
            "anchors": (context.kv_heads, None, size),
        }
        return {name: take(name, layers, *shape) for name, shape in shapes.items()}

    def _check(self, context: Context, tokens: int) -> None:
        if self._ratio_of(tokens):
            self._gates(context)

    def after_prefill(self, layer: Layer) -> None:
        if not self._ratio_of(layer.span):
            return
        context, x, heads = layer.context, layer._hidden, layer.kv_heads
        data = data_for(self, context.model)
        gate = {
            name: data.on_device(
                name, layer.index, x.place, product_dtype(x) if "weight" in name else paddle.float32
            )
            for name in self._gates(context, x.shape[1])
        }
        tokens, size = len(x), len(gate["key_gain"])

        def normed(vectors: Array, gain: Array) -> Array:
            """Return [tokens, H, G or 1, size]."""
            vectors = vectors.reshape(tokens, heads, -1, size)
            return vectors / (vectors.squares() / size + 1e-6).sqrt()[..., None] * gain

        queries = normed(matmul(x, gate["query_weight"]) + gate["query_bias"], gate["query_gain"] / size**0.5)
        keys = normed(matmul(x, gate["key_weight"]), gate["key_gain"])
        logits = dot(queries, keys) + gate["query_offset"].reshape(heads, -1)
        rivals = dot(queries[..., None, :], gate["anchors"][:, None])
        odds = reduce(Reduction.SUM, -1, Function.SCALED_EXP, rivals, logits[..., None], 1)
        scores = (1 / (1 + odds)).mean(2).transpose(1, 0).copy()
        newest = int(tokens * self.window_ratio) if tokens < _LONG_CONTEXT else self.window_size
        sinks = max(self.n_sink, self._kept_opening(context, tokens))
        scores = with_ends(scores, sinks, newest, 1)
        context.notes_of(self)[layer.index] = ends_first(context, scores, sinks, sinks + newest, [tokens])

    def _evict(self, context: Context) -> None:
        scores = context.notes_of(self)
        cached = [layer._of_cached(scores.pop(layer.index)) for layer in Layer._all_of(context)]
        evict_lowest(self, context, cached, self.layerwise)


@dataclass
class RestoreKVPress(KVzipPress):
    """RestoreKV is KVzip with a few learned tokens that read the whole cache first and then stay in it.

    `data` has their "embeddings", [tokens, width], and a LoRA adapter under PEFT's names, which acts on those
    tokens only. "lora_scale" multiplies it, and is 1 by default.
    """

    data: Source | None = data_setting("RestoreKV", "embeddings")

    def _embeddings(self, context: Context) -> NDArray[np.float32]:
        return data_for(self, context.model).take(type(self).__name__, "embeddings", None, None)

    def _check(self, context: Context, tokens: int) -> None:
        super()._check(context, tokens)
        if self._ratio_of(tokens):
            self._embeddings(context)

    def extra_room(self, tokens: int) -> Room:
        if not self._ratio_of(tokens):
            return Room()
        embeddings = getattr(self.data, "arrays", {}).get("embeddings", ())
        return Room(self._longest_pass(tokens), len(np.atleast_1d(embeddings)))

    def _evict(self, context: Context) -> None:
        embeddings = self._embeddings(context)
        scores = self._scores(context, added=len(embeddings))
        adapter = {
            name: x for name, x in data_for(self, context.model).arrays.items() if name != "embeddings"
        }
        self._replay(context).append(embeddings, adapter)
        context.position_shift += len(embeddings)
        evict_lowest(self, context, scores, self.layerwise, added=len(embeddings))
