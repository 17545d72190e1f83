"""One prompt under a press: the inputs of its chunks, and the tokens that each layer keeps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops._drop_in.model.attention import LayerQkv
from fastdeploy_ops._drop_in.pressing.cuts import Cut
from fastdeploy_ops._drop_in.pressing.layer_cache import CachedPrompt, LayerCache, PromptBlocks
from fastdeploy_ops._transfers import empty
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import Context, Inputs, Layer, ModelInfo, ScorerPress
from fastdeploy_ops.presses._history import newest_of


class BorrowedCache(PagedCache):
    """It shows scorers one layer of one prompt at a time, and has no blocks to speak of."""

    def __init__(self, layers: int, kv_heads: int, head_size: int, dtype: Any, place: Any) -> None:
        keys, values = (empty([1, 16, head_size], dtype, place) for _ in range(2))
        super().__init__(keys, values, layers=layers, kv_heads=kv_heads, slots=1, max_length=1)
        self._kv_heads = kv_heads
        self.show({}, 0)

    def show(self, arguments: dict[str, Any], tokens: int) -> None:
        self._shown, self._tokens = arguments, tokens

    def _lengths(self, layer: int, slots: object) -> Ints:
        return np.full((1, self._kv_heads), self._tokens)

    def _arguments(self, layer: int, slots: object) -> dict[str, Any]:
        return dict(self._shown)


class Prompt:
    def __init__(self, press: ScorerPress, cut: Cut, cache: BorrowedCache, model: ModelInfo, seed: int):
        self._press, self.cut, self._cache = press, cut, cache
        self.context = Context(cache, 0, model, seed, prompt_tokens=cut.tokens)
        read = press.newest_inputs(self.context)
        # All of a long prompt's rows in all layers would take several times the room of its cache.
        self._waits_on_host = read is None
        self.first_read = cut.opening if read is None else max(cut.opening, cut.tokens - read)
        self._inputs: list[list[Inputs]] = [[] for _ in range(self.context.layers)]
        self._blocks: PromptBlocks | None = None
        self._keep: Tensor | None = None

    def add_inputs(
        self, index: int, call: Mapping[str, Any], hidden: Tensor | None, rows: slice, is_last: bool
    ) -> None:
        """`call` has the arguments of the layer's attention, of whose `qkv` these rows are the prompt's."""
        given, kv_width = call["qkv"], self.context.kv_heads * self.context.head_size
        qkv = Array.of(given.rows if type(given) is LayerQkv else given)[rows]
        q, k = qkv[:, : -2 * kv_width].copy().tensor(), qkv[:, -2 * kv_width : -kv_width].copy().tensor()
        if type(given) is LayerQkv and given.norms:
            q_gains, k_gains, epsilon = given.norms.arguments()
            q, k = ops.rms_norm_per_head(q, q_gains, epsilon), ops.rms_norm_per_head(k, k_gains, epsilon)
        inputs = Inputs(q, k, None if hidden is None else Array.of(hidden)[rows].copy().tensor())
        if call["q_norm_weight"] is not None:
            # This norm follows RoPE, so no rows before RoPE give the right scores.
            inputs = Inputs(hidden=inputs.hidden)
        if self._waits_on_host and not is_last:
            inputs = _moved(inputs, paddle.CPUPlace())
        self._inputs[index].append(inputs)

    def press(self, index: int, cache: LayerCache, table: Sequence[int]) -> Exception | None:
        """Compact a layer that has the whole prompt, and return the scorer's error, if it raised one.

        The scheduler counts on the blocks, so the layer then keeps its newest tokens.
        """
        self._blocks = self._blocks or PromptBlocks(table, self.cut, cache)
        cached, cut, context = CachedPrompt(cache, self._blocks), self.cut, self.context
        runs = [_moved(run, context.place) for run in self._inputs[index]]
        self._inputs[index] = []
        self._cache.show(cached.arguments(), cut.tokens)
        context._histories[index].fed = cut.tokens
        whole = Layer(context, index, runs[0] if len(runs) == 1 else newest_of(runs))
        layer, failure = whole.part(cut.opening, cut.tokens), None
        try:
            scores = self._press._scores(layer)
        except Exception as error:
            failure = error
            scores = Array.full((layer.kv_heads, layer.length), context._places(layer.length), context.place)
        self._keep = self._after_opening(layer.best(scores, cut.kept - cut.opening))
        self._cache.show({}, 0)
        cached.compact(self._keep)
        return failure

    def press_like_last(self, cache: LayerCache) -> None:
        """A draft layer reads the last layer's output, so it keeps the same tokens."""
        assert self._blocks and self._keep is not None
        CachedPrompt(cache, self._blocks).compact(self._keep)

    def _after_opening(self, marks: Array) -> Tensor:
        shape = len(marks), self.cut.tokens
        if not self.cut.opening:
            return marks.tensor(1, *shape)
        keep = Array.full(shape, True, marks.place, paddle.bool)
        keep[:, self.cut.opening :] = marks
        return keep.tensor(1, *shape)


def _moved(inputs: Inputs, place: Any) -> Inputs:
    def moved(rows: Tensor | None) -> Tensor | None:
        return rows if rows is None or rows.place._equals(place) else rows._copy_to(place, True)

    return Inputs(*map(moved, inputs))
