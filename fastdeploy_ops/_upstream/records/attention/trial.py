"""The trial of `append_attention` runs three steps on a small cache, in a real call's configuration."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops._upstream.calls import Call, tensor_like
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import Trial
from fastdeploy_ops._upstream.records.attention.calls import cache_names, head_size
from fastdeploy_ops._upstream.records.attention.comparison import attention_differences
from fastdeploy_ops._upstream.records.attention.plan import PLAN_OP
from fastdeploy_ops._upstream.records.attention.referee import ATTENTION_REFEREE

_ATTRIBUTES = (
    "cache_quant_type",
    "use_neox_rotary_style",
    "rope_3d",
    "out_linear_in_scale",
    "causal",
    "speculate_decoder",
    "sliding_window",
    "sink_size",
)
# The scores are small here, so rounding moves a result by less than 1%.
_TOLERANCE = 0.02
_LENGTH = 256
# The window and its first keys are shortened, so that they hide something.
_LONGEST_WINDOW, _MOST_SINK_TOKENS = 40, 3
# Powers of two make the products exact, so that both ops choose the same codes.
_SMALLEST_SCALES = {"cache_int8": 16, "cache_fp8": 32, "cache_int4_zp": 1}
_LISTS = "decoder", "encoder", "kv"


@dataclass(frozen=True)
class Step:
    name: str
    cached: tuple[int, ...]
    added: tuple[int, ...]
    prefilling_slots: int  # The first ones.


def _configuration(names: list[str]) -> Callable[[Sequence[Any]], Hashable]:
    optional = slice(names.index("rotary_embs"), names.index("sinks") + 1)
    attributes = operator.itemgetter(*(names.index(name) for name in _ATTRIBUTES if name in names))
    scales_at = names.index("cache_k_quant_scales")

    def key_of(values: Sequence[Any]) -> Hashable:
        qkv, rotary, scales = values[0], values[optional.start], values[scales_at]
        return (
            attributes(values),
            bytes(map(operator.is_, values[optional], itertools.repeat(None))),
            qkv.dtype,
            qkv.shape[1],
            *values[1].shape[1:],
            rotary is None or rotary.shape[-1],
            scales is None or scales.shape[-1],
        )

    return key_of


class _Samples:
    def __init__(self, call: Call, find_op: Callable[[str], Function]) -> None:
        self._call, self._plan = call, find_op(PLAN_OP)
        self._rng = np.random.default_rng(0)
        self._place = call["qkv"].place
        self._kind = call["cache_quant_type"]
        _, self._heads, self._block_size, _ = call["key_cache"].shape
        self._size = head_size(call)
        self._query_heads = call["qkv"].shape[1] // self._size - 2 * self._heads
        self._draft_rows = (
            int(np.clip(call["speculate_max_draft_token_num"], 1, 8)) if call["speculate_decoder"] else 1
        )

    def __iter__(self) -> Iterator[tuple[str, Call]]:
        """Each step starts from the cache that the last one's call was left with."""
        rows = self._draft_rows
        steps = (
            Step("a prefill", (0, 0, 0), (70, 127, 5), 3),
            Step("a chunk beside decoding", (70, 127, 5), (90, rows, rows), 1),
            Step("decoding", (160, 128, 6), (rows, rows, rows), 0),
        )
        lasting = self._call | self._cache(3) | self._options(3)
        for step in steps:
            yield step.name, self._planned(lasting | self._batch(step))

    def _like(self, name: str, values: ArrayLike) -> Tensor:
        return tensor_like(self._call[name], values, self._place)

    def _integers(self, values: ArrayLike, on_host: bool = False) -> Tensor:
        return paddle.to_tensor(
            np.asarray(values, np.int32), place=paddle.CPUPlace() if on_host else self._place
        )

    def _cache(self, slots: int) -> dict[str, Tensor]:
        columns = -(-_LENGTH // self._block_size)
        cache = {
            "block_tables": self._integers(self._rng.permutation(slots * columns).reshape(slots, columns))
        }
        for side in "kv":
            quant, dequant, zero = (
                f"cache_{side}_{name}" for name in ("quant_scales", "dequant_scales", "zp")
            )
            if self._kind in _SMALLEST_SCALES and self._call[quant] is not None:
                scales = _SMALLEST_SCALES[self._kind] * 2.0 ** self._rng.integers(
                    2, size=self._call[quant].shape
                )
                quantization = {
                    quant: scales,
                    dequant: 1 / scales,
                    # FastDeploy's reader rounds a fractional zero point, and its writer does not.
                    zero: self._rng.integers(-2, 3, scales.shape),
                }
                cache |= {
                    name: self._like(name, quantization[name])
                    for name in quantization
                    if self._call[name] is not None
                }
        shape = slots * columns, *self._call["key_cache"].shape[1:]
        for name in cache_names(self._kind):
            if self._call[name] is not None:
                cache[name] = self._like(name, np.zeros(shape if name.endswith("_cache") else shape[:3]))
        return cache

    def _options(self, slots: int) -> dict[str, Any]:
        call, rng = self._call, self._rng
        options: dict[str, Any] = {
            "kv_signal_data": None,
            "max_input_length": _LENGTH,
            "sliding_window": min(call["sliding_window"], _LONGEST_WINDOW),
        }
        if "sink_size" in call:
            options["sink_size"] = min(call["sink_size"], _MOST_SINK_TOKENS)
        if call["speculate_decoder"]:
            options["speculate_max_draft_token_num"] = self._draft_rows
        makers: dict[str, Callable[[], ArrayLike]] = {
            "rotary_embs": lambda: self._rotary_tables(slots),
            "q_norm_weight": lambda: rng.uniform(1, 2, self._size),
            "k_norm_weight": lambda: rng.uniform(0.5, 1.5, self._size),
            "sinks": lambda: rng.uniform(2, 5, self._query_heads),
            "attn_mask": lambda: rng.random((slots, self._draft_rows, self._draft_rows)) < 0.5,
        }
        return options | {
            name: self._like(name, make()) for name, make in makers.items() if call[name] is not None
        }

    def _rotary_tables(self, slots: int) -> ArrayLike:
        width, has_slot_tables = self._call["rotary_embs"].shape[-1], self._call["rope_3d"]
        angles = self._rng.uniform(0, 2 * np.pi, (slots, 1, _LENGTH, 1, min(width, self._size // 2)))
        tables = np.stack([np.cos(angles), np.sin(angles)], 1).take(range(width), -1, mode="wrap")
        return tables if has_slot_tables else tables[0]

    def _batch(self, step: Step) -> dict[str, Tensor]:
        added, cached = np.array(step.added), np.array(step.cached)
        slots, starts = np.repeat(np.arange(len(added)), added), np.r_[0, added.cumsum()]
        qkv = self._rng.standard_normal((len(slots), self._call["qkv"].shape[1]))
        qkv[:, : self._query_heads * self._size] *= 2
        batch = {
            "qkv": self._like("qkv", qkv),
            "seq_lens_encoder": self._integers(added * (np.arange(len(added)) < step.prefilling_slots)),
            "seq_lens_decoder": self._integers(cached),
            "seq_lens_this_time": self._integers(added),
            "batch_id_per_token": self._integers(slots),
            "cu_seqlens_q": self._integers(starts),
        }
        if "fmha_out" in self._call:
            batch["fmha_out"] = self._like(
                "fmha_out", np.zeros((len(slots), self._call["fmha_out"].shape[1]))
            )
        if self._call["mask_offset"] is not None:
            ends = cached[slots] + np.arange(len(slots)) - starts[slots] + 1
            # With `causal`, FastDeploy is exact only for the causal ranges.
            ranges = (
                (0 * ends, ends)
                if self._call["causal"]
                else (ends // 3, np.minimum(ends + 9, (cached + added)[slots]))
            )
            batch["mask_offset"] = self._integers(np.stack(ranges, 1).ravel())
        return batch

    def _planned(self, call: Call) -> Call:
        group, tile_rows = self._query_heads // self._heads, call["decoder_block_shape_q"]
        # FastDeploy clears 1,024 entries for each slot and tile of decoding rows.
        room = 1024 * call["block_tables"].shape[0] * (self._draft_rows * group // max(tile_rows, 1) + 4)
        for name in _LISTS:
            call[f"{name}_batch_ids"] = self._integers(np.zeros(room))
            call[f"{name}_tile_ids_per_batch"] = self._integers(np.zeros(room))
            call[f"{name}_num_blocks"] = self._integers([0], on_host=True)
        call["set_max_lengths"] = self._integers(np.zeros(9), on_host=True)
        decoder, encoder, kv = (
            [call[f"{name}_{part}"] for part in ("batch_ids", "tile_ids_per_batch", "num_blocks")]
            for name in _LISTS
        )
        arguments = (
            *(call[f"seq_lens_{name}"] for name in ("encoder", "decoder", "this_time")),
            *decoder,
            self._integers([0]),
            self._integers([0]),
            call["set_max_lengths"],
            *encoder,
            *kv,
            call["encoder_block_shape_q"],
            tile_rows,
            group,
            self._block_size,
            self._draft_rows,
        )
        # Only 2.3 takes the last one.
        self._plan(*arguments[: len(inspect.signature(self._plan).parameters)])
        return call


ATTENTION_TRIAL = Trial(
    _configuration,
    lambda call, find_op: iter(_Samples(call, find_op)),
    functools.partial(attention_differences, tolerance=_TOLERANCE),
    ATTENTION_REFEREE,
)
