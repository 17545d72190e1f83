"""NumPy models of FastDeploy's KV caches and of `append_attention`."""

import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from unittests.support import paged
from unittests.support.places import BFLOAT16

QUANTIZED = "cache_int8", "cache_fp8", "block_wise_fp8", "cache_int4_zp"
_FP8 = ml_dtypes.float8_e4m3fn


@functools.cache
def tile_places(bits, side):
    """For each [token, channel] of a quantised tile: the byte of its code, and the code's lowest bit."""
    u, v = np.indices((64, 128)) if side == "k" else np.indices((128, 64))
    low = 4 * (v % 8 // 2) + 2 * (v // 8 % 2) + v % 2
    if bits == 8:
        row, byte = 16 * (u // 16) + u % 8 + 8 * (v // 16 % 2), 32 * (v // 32) + 16 * (u // 8 % 2) + low
    else:
        row, byte = 16 * (u // 16) + u % 8 + 8 * (v // 32 % 2), 32 * (v // 64) + 16 * (v // 16 % 2) + low
    places = np.stack([row * (u.shape[1] * bits // 8) + byte, 4 * (u // 8 % 2) * (bits == 4)])
    return places if side == "k" else places.transpose(0, 2, 1)


class Pool:
    """The keys ("k") or the values ("v") of one KV head, among a call's arguments."""

    def __init__(self, arguments, side, head):
        cache = arguments["key_cache" if side == "k" else "value_cache"]
        self.kind, self.dtype, self.tiles = (
            arguments["cache_quant_type"],
            arguments["qkv"].dtype,
            cache[:, head],
        )
        self.bits = 4 if self.kind == "cache_int4_zp" else 8
        self.places = tile_places(self.bits, side)
        given = (arguments[f"cache_{side}_{name}"] for name in ("quant_scales", "dequant_scales", "zp"))
        if self.kind == "block_wise_fp8":
            self.token_scales = next(given).reshape(cache.shape[:3])[:, head]
        elif self.kind != "none":
            self.scale, self.inverse, self.zero = (
                None if values is None else values.reshape(cache.shape[1], -1)[head] for values in given
            )

    def _locate(self, table, first, count):
        rows = paged.rows_of(self.tiles, table, first, count)
        return rows >= 0, *np.divmod(rows[rows >= 0], self.tiles.shape[1])

    def _index(self, blocks, offsets):
        return blocks[:, None], *np.divmod(self.places[0][offsets], self.tiles.shape[2])

    def write(self, table, first, numbers):
        found, blocks, offsets = self._locate(table, first, len(numbers))
        if self.kind == "none":
            self.tiles[blocks, offsets] = numbers[found]
            return
        codes = self._encode(numbers[found], blocks, offsets)
        if self.bits == 8:
            self.tiles[self._index(blocks, offsets)] = codes
            return
        shifts = self.places[1][offsets].astype(np.uint8)
        np.bitwise_and.at(self.tiles, self._index(blocks, offsets), ~(np.uint8(15) << shifts))
        np.bitwise_or.at(self.tiles, self._index(blocks, offsets), codes << shifts)

    def _encode(self, numbers, blocks, offsets):
        if self.kind == "block_wise_fp8":
            limit = 2.0**126 if self.dtype in (BFLOAT16, np.float32) else 65504
            largest = abs(numbers.astype(np.float32)).max(1, keepdims=True, initial=0)
            scale = np.minimum(np.float32(448) / largest, np.float32(limit)).astype(self.dtype)
            self.token_scales[blocks, offsets] = np.float32(1) / scale[:, 0].astype(np.float32)
        else:
            scale = self.scale
        scaled = numbers * scale + self.zero if self.bits == 4 else numbers * scale
        whole = np.rint(scaled.astype(np.float32))
        whole[np.isnan(whole)] = 0
        if self.kind.endswith("fp8"):
            return whole.clip(-448, 448).astype(_FP8).view(np.uint8)
        return (whole.clip(-8, 7) + 8 if self.bits == 4 else whole.clip(-127, 127) + 128).astype(np.uint8)

    def read(self, table, count):
        """In float64. A missing block holds zero bytes."""
        found, blocks, offsets = self._locate(table, 0, count)
        if self.kind == "none":
            numbers = np.zeros((count, self.tiles.shape[2]))
            numbers[found] = self.tiles[blocks, offsets]
            return numbers
        codes = np.zeros((count, 128), np.uint8)
        codes[found] = self.tiles[self._index(blocks, offsets)] >> self.places[1][offsets]
        if self.bits == 4:
            return (codes % 16 - 8.0 - self.zero.astype(np.float64)) * self.inverse.astype(np.float64)
        numbers = codes - 128.0 if self.kind == "cache_int8" else codes.view(_FP8).astype(np.float64)
        if self.kind != "block_wise_fp8":
            return numbers * self.inverse.astype(np.float64)
        numbers[found] *= self.token_scales[blocks, offsets, None].astype(np.float64)
        return numbers


def rotary_table(length, pairs, width=None, theta=10_000.0, first=0):
    """`[2, 1, length, 1, width]`, where wider tables repeat their angles."""
    angles = np.outer(first + np.arange(length), theta ** (-np.arange(pairs) / pairs))
    angles = np.tile(angles, (width or pairs) // pairs)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)[:, None, :, None]


def _finish(call, heads, slot, positions, weight):
    """Rotates and normalises `[tokens, heads, D]` in float32, and rounds once."""
    numbers = heads.astype(np.float32)
    if call.rotary_embs is not None:
        tables = call.rotary_embs.reshape(-1, *call.rotary_embs.shape[-5:])[
            slot if call.rope_3d else 0, :, 0, :, 0
        ]
        cos, sin = tables[:, np.minimum(positions, tables.shape[1] - 1), : heads.shape[2] // 2]
        numbers = paged.rotate(numbers, cos, sin, not call.use_neox_rotary_style)
    if call.q_norm_weight is not None and call.k_norm_weight is not None:
        squares = np.square(numbers, dtype=np.float64).mean(2, keepdims=True)
        numbers = numbers * (1 / np.sqrt(squares + call.rms_norm_eps)).astype(np.float32) * weight
    return numbers.astype(heads.dtype)


def _visible(call, slot, run, positions, count):
    keys, window, positions = np.arange(count), call.sliding_window, positions[:, None]
    if call.mask_offset is not None:
        first, end = (
            call.mask_offset.ravel()[2 * run.start : 2 * run.stop]
            .astype(np.int64)
            .reshape(-1, 2, 1)
            .swapaxes(0, 1)
        )
        visible = (first <= keys) & (keys < end)
        if window > 0 and hasattr(call, "sink_size"):
            visible &= (keys < first + call.sink_size) | (keys >= end - window)
        return visible
    if not call.causal:
        return np.ones((len(run), count), bool)
    if window > 0:
        return (positions - window < keys) & (keys <= positions)
    visible = keys <= positions
    if call.attn_mask is not None and call.seq_lens_encoder[slot] <= 0:
        cached = positions[0, 0]
        hides = call.attn_mask[slot, : len(run), 1 : max(count - cached, 0)]
        visible[: len(hides), cached + 1 : cached + 1 + hides.shape[1]] &= ~hides
    return visible


def attend(queries, keys, values, visible, sinks=-np.inf, scale=0.0):
    """Keys that no row sees are left out, so they may hold NaN."""
    used, sinks = visible.any(0), np.reshape(sinks, (-1, 1, 1))
    queries, keys, values = (array.astype(np.float64) for array in (queries, keys[used], values[used]))
    scores = queries.swapaxes(0, 1) @ keys.T * (scale or keys.shape[1] ** -0.5)
    scores = np.where(visible[:, used], scores, -np.inf)
    largest = np.maximum(scores.max(2, keepdims=True, initial=-1e300), sinks)
    weights = np.exp(scores - largest)
    total = weights.sum(2, keepdims=True) + np.exp(sinks - largest)
    return (weights / np.where(total == 0, 1, total) @ values).swapaxes(0, 1)


def heads_and_size(arguments):
    _, heads, _, size = arguments["key_cache"].shape
    return heads, size * (2 if arguments["cache_quant_type"] == "cache_int4_zp" else 1)


def _capacity(call):
    return call.block_tables.shape[1] * call.key_cache.shape[2]


def _evicted(call, slot):
    return paged.evicted_of(call.block_tables[slot], call.seq_lens_decoder[slot])


def runs_of(call, tokens):
    """Yield each slot that takes part, its rows, and their places in its blocks."""
    for slot, count in enumerate(call.seq_lens_this_time.tolist()):
        first = int(call.cu_seqlens_q[slot])
        run = range(first, min(first + count, tokens))
        if run and (call.seq_lens_encoder[slot] > 0 or call.seq_lens_decoder[slot] > 0):
            cached = call.seq_lens_decoder[slot] - _evicted(call, slot)
            yield slot, run, np.clip(cached, 0, _capacity(call)) + np.arange(len(run))


def append_tokens(arguments, slot, run, positions):
    """Write a slot's tokens to the caches. Return their queries, keys and values, after the rotation."""
    call, (heads, size) = SimpleNamespace(**arguments), heads_and_size(arguments)
    q, k, v = np.split(call.qkv[run].reshape(len(run), -1, size), [-2 * heads, -heads], 1)
    q = _finish(call, q, slot, positions + _evicted(call, slot), call.q_norm_weight)
    k = _finish(call, k, slot, positions + _evicted(call, slot), call.k_norm_weight)
    for head in range(heads):
        for side, numbers in zip("kv", (k, v), strict=True):
            Pool(arguments, side, head).write(call.block_tables[slot], positions[0], numbers[:, head])
    return q, k, v


def attend_to_cache(arguments, slot, run, positions, q):
    call, (heads, _) = SimpleNamespace(**arguments), heads_and_size(arguments)
    sinks = np.full(q.shape[1], -np.inf) if call.sinks is None else call.sinks.astype(np.float64)
    total, found = min(positions[-1] + 1, _capacity(call)), []
    visible = _visible(call, slot, run, positions, total)
    for head, own in enumerate(np.split(np.arange(q.shape[1]), heads)):
        keys, values = (Pool(arguments, side, head).read(call.block_tables[slot], total) for side in "kv")
        found.append(attend(q[:, own], keys, values, visible, sinks[own]))
    return np.concatenate(found, 1).reshape(len(run), -1)


def append_attention(out, **arguments):
    """Writes the caches, and the rows of `out` that belong to a slot."""
    for slot, run, positions in runs_of(SimpleNamespace(**arguments), len(out)):
        q, _, _ = append_tokens(arguments, slot, run, positions)
        out[run] = attend_to_cache(arguments, slot, run, positions, q)
    return out
