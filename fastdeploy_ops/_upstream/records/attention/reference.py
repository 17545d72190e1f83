"""This module is `append_attention` in float64, for one slot. It uses none of our kernels.

A call has arrays for its tensors, and all the blocks that it needs. It has no `qkv_bias`, which ours refuses.
docs/attention.md gives the rules.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._upstream.calls import Call, floats
from fastdeploy_ops._upstream.records.attention.calls import head_size

Floats = NDArray[np.float64]


def _rounded(numbers: Floats, dtype: np.dtype[Any]) -> Floats:
    """uint16 stands for bfloat16, which has eight significant bits."""
    if dtype != np.uint16:
        return floats(numbers.astype(dtype))
    fractions, exponents = np.frexp(numbers)
    return np.asarray(np.ldexp(np.rint(fractions * 256), exponents - 8))


class Slot:
    """A slot's `queries`, `keys` and `values` are its new ones, as `[token, head, channel]`."""

    def __init__(self, call: Call, index: int) -> None:
        self._call, self.index = call, index
        first, added, self.cached = (
            int(call[name].ravel()[index])
            for name in ("cu_seqlens_q", "seq_lens_this_time", "seq_lens_decoder")
        )
        self.rows, self.length = slice(first, first + added), self.cached + added
        self._positions = np.arange(self.cached, self.length)
        heads = floats(call["qkv"][self.rows]).reshape(added, -1, head_size(call))
        kv_heads = call["key_cache"].shape[1]
        queries, keys, self.values = np.split(heads, [-2 * kv_heads, -kv_heads], axis=1)
        # Both ops round the queries, which alone moves a result by up to 1%.
        self.queries = _rounded(self._normalized(self._rotated(queries), "q_norm_weight"), call["qkv"].dtype)
        self.keys = self._normalized(self._rotated(keys), "k_norm_weight")

    def attention(self, keys: Floats, values: Floats) -> Floats:
        """The keys and values are all of the slot's, the new ones included."""
        _, heads, size = self.queries.shape
        keys, values = (array.repeat(heads // array.shape[1], axis=1) for array in (keys, values))
        scores = self.queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) / np.sqrt(size)
        scores = np.where(self._visible(), scores, -np.inf)
        # Without sinks, this logit weighs nothing, unless a row sees no key and so must get zeros.
        sinks = np.full(heads, -1e300) if self._call["sinks"] is None else floats(self._call["sinks"])
        sinks = sinks.reshape(heads, 1, 1)
        largest = np.maximum(scores.max(2, keepdims=True), sinks)
        weights = np.exp(scores - largest)
        weights /= weights.sum(2, keepdims=True) + np.exp(sinks - largest)
        return np.asarray(weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2)

    def _rotated(self, heads: Floats) -> Floats:
        if (tables := self._call["rotary_embs"]) is None:
            return heads
        table = tables.reshape(-1, 2, *tables.shape[-3:])[self.index if self._call["rope_3d"] else 0]
        pairs = min(table.shape[-1], heads.shape[2] // 2)
        cos, sin = floats(table[:, self._positions, :, :pairs])
        if self._call["use_neox_rotary_style"]:
            left, right = slice(pairs), slice(pairs, 2 * pairs)
        else:
            left, right = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        rotated = heads.copy()
        rotated[..., left] = heads[..., left] * cos - heads[..., right] * sin
        rotated[..., right] = heads[..., right] * cos + heads[..., left] * sin
        return rotated

    def _normalized(self, heads: Floats, weight: str) -> Floats:
        call = self._call
        if call["q_norm_weight"] is None or call["k_norm_weight"] is None:
            return heads
        mean_squares = np.square(heads).mean(2, keepdims=True)
        return np.asarray(heads / np.sqrt(mean_squares + call["rms_norm_eps"]) * floats(call[weight]))

    def _visible(self) -> NDArray[np.bool_]:
        """Return `[row, key]`."""
        call, window = self._call, self._call["sliding_window"]
        rows, keys = np.meshgrid(self._positions, np.arange(self.length), indexing="ij")
        if call["mask_offset"] is not None:
            first, end = np.hsplit(call["mask_offset"].reshape(-1, 2)[self.rows], 2)
            visible = (first <= keys) & (keys < end)
            if window > 0 and "sink_size" in call:
                visible &= (keys < first + call["sink_size"]) | (keys >= end - window)
        elif not call["causal"]:
            visible = np.ones(keys.shape, bool)
        elif window > 0:
            visible = (rows - window < keys) & (keys <= rows)
        else:
            visible = keys <= rows
            if call["attn_mask"] is not None and call["seq_lens_encoder"].ravel()[self.index] <= 0:
                added = len(self._positions)
                visible[:, self.cached + 1 :] &= ~call["attn_mask"][self.index, :added, 1:added]
        return np.asarray(visible)
