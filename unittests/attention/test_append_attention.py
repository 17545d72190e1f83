import itertools

import numpy as np

import fastdeploy_ops as ops
from benchmarks.support.timing import extra_bytes
from fastdeploy_ops._upstream.records.attention.dummy_runs import unchecked_tables
from unittests.attention.served_inputs import (
    norm_weights,
    positions_of,
    pressed,
    random_ranges,
    rotary_options,
    served_batch,
)
from unittests.support import paged, served
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    cpu_only,
    f32,
    gpu_only,
    i32,
    real_device_only,
    real_gpu_only,
    to_numpy,
)

KINDS = "none", *served.QUANTIZED
ROTARY_STYLES = "interleaved", "neox", "partial", "interleaved per slot", "neox per slot", "partial per slot"
# A whole prompt, a chunk, decoding and draft rows at the edges of blocks, and an idle slot.
MIXED = [150, 70, 1, 4, 0, 1, 3], [0, 301, 700, 62, 5, 64, 127]


class AppendCase(OpCase):
    op = staticmethod(ops.append_attention)

    def reference(self, fmha_out=None, **arguments):
        qkv, (_, heads, _, size) = arguments["qkv"], arguments["key_cache"].shape
        size *= 2 if arguments["cache_quant_type"] == "cache_int4_zp" else 1
        if fmha_out is None:
            return served.append_attention(np.zeros((len(qkv), qkv.shape[1] - 2 * heads * size)), **arguments)
        served.append_attention(fmha_out, **arguments)
        return None

    def assert_outcome(self, arguments, *others, **keywords):
        self.is_normalised = arguments["k_norm_weight"] is not None
        # A GPU rounds restored keys, or queries times a scale for each channel, to 16 bits.
        kind, is_half = arguments["cache_quant_type"], arguments["qkv"].dtype == np.float16
        self.slack = 4 if self.on_gpu and (kind == "block_wise_fp8" or (is_half and kind != "none")) else 1
        return super().assert_outcome(arguments, *others, **keywords)

    def assert_output(self, name, got, expected):
        if name == "fmha_out":
            paged.assert_attention_close(got, expected, self.slack)
        elif self.is_normalised and name in ("key_cache", "cache_k_quant_scales") and got.dtype != np.float32:
            # The order of a norm's sum moves a few numbers across a rounding boundary.
            self.assertLessEqual(
                (got.view(np.uint8) != expected.view(np.uint8)).sum(), 2 + got.size // 5000, name
            )
        elif self.is_normalised and name in ("key_cache", "cache_k_quant_scales"):
            np.testing.assert_allclose(got, expected, 1e-5, err_msg=name)
        else:
            assert_same_bits(got, expected, name)

    def test_hostile_contents_stay_in_bounds(self):
        with unchecked_tables():
            super().test_hostile_contents_stay_in_bounds()

    def dtypes(self):
        return FLOAT_DTYPES[self.on_gpu :]

    def batch(self, counts, cached, **options):
        return served_batch(self.rng, counts, cached, **options)

    def sinks(self, arguments, size=128):
        return (4 + 3 * self.rng.standard_normal(arguments["fmha_out"].shape[1] // size)).astype(
            arguments["qkv"].dtype
        )

    def example(self, batch):
        pick, small = self.rng.choice, batch > 40
        kind = "none" if small or pick(2) else str(pick(served.QUANTIZED))
        size = 128 if kind != "none" else 64 if small else int(pick([64, 128]))
        counts = pick([0, 1, 1, 1, 2, 4] + [9, 40] * (not small), batch)
        counts[:1] |= 1
        arguments = self.batch(
            counts,
            self.rng.integers(0, 12 if small else 150, batch),
            group=pick([1, 3, 4, 7]),
            heads=1 if batch > 200 else pick([1, 2, 3]),
            size=size,
            dtype=pick(FLOAT_DTYPES[1:]),
            kind=kind,
            per_channel=pick(2),
            block_size=64 if kind != "none" else 16 if small else pick([16, 64]),
            padding=pick(3) * (batch > 0),
            sliding_window=int(pick([0, 0, 5, 70])),
            sink_size=int(pick(4)),
            causal=bool(pick(5)),
        )
        options = (
            lambda: rotary_options(arguments, pick(ROTARY_STYLES)),
            lambda: norm_weights(self.rng, size),
            lambda: {"sinks": self.sinks(arguments, size)},
            lambda: {"mask_offset": random_ranges(self.rng, arguments)},
            lambda: {"attn_mask": self.rng.random((batch, 4, 4)) < 0.5},
        )
        for option in options:
            arguments |= option() if pick(3) == 0 else {}
        return arguments


class TestAppendAttentionWithOutput(AppendCase, PlaceCase):
    op = staticmethod(ops.append_attention_with_output)
    cards = ()

    def test_rows_of_no_slot_are_left_alone(self):
        arguments = self.batch([40, 2, 1], [0, 0, 9], prefills=[True, False, False], padding=3)
        out = self.check(arguments)["fmha_out"]
        assert_same_bits(out[[40, 41, 43, 44, 45]], arguments["fmha_out"][[40, 41, 43, 44, 45]])

    def test_a_wrong_width_is_named(self):
        arguments = self.batch([1], [3])
        self.assert_refused(arguments, "fmha_out", np.tile(arguments["fmha_out"], 2), "1024 columns")


class TestAppendAttentionWithOutputAndSinkSize(TestAppendAttentionWithOutput):
    form = "sink_size"


class TestAppendAttentionWithoutSinkSize(AppendCase, PlaceCase):
    cards = ()

    def test_ranges_replace_the_window(self):
        arguments = self.batch(*MIXED, sliding_window=3)
        self.check(arguments | {"mask_offset": random_ranges(self.rng, arguments)})


class TestAppendAttention(AppendCase, PlaceCase):
    form = "sink_size"

    def test_every_dtype_head_size_and_cache(self):
        for dtype, kind, variant in itertools.product(self.dtypes(), KINDS, (False, True)):
            with self.subTest(dtype=dtype, kind=kind, variant=variant):
                size = 64 if variant and kind == "none" else 128
                self.check(
                    self.batch(*MIXED, size=size, dtype=dtype, kind=kind, per_channel=variant, padding=2)
                )

    def test_every_group_size(self):
        counts = [1, 2, 3, 5, 8, 9, 11, 17, 33, 129]
        for group in range(1, 17):
            with self.subTest(group=group):
                self.check(
                    self.batch(
                        counts, self.rng.integers(0, 90, len(counts)), group=group, heads=1 + group % 2
                    )
                )

    @real_device_only
    def test_every_rotation_with_and_without_norms(self):
        for style, kind in zip(ROTARY_STYLES * 2, itertools.cycle(KINDS)):
            arguments = self.batch([20, 1, 3], [0, 100, 63], kind=kind)
            for norms in ({}, norm_weights(self.rng, 128)):
                with self.subTest(style=style, kind=kind, norms=bool(norms)):
                    self.check(arguments | rotary_options(arguments, style) | norms)

    @real_device_only
    def test_one_norm_weight_or_no_table(self):
        self.check(self.batch([9, 1], [0, 30], rotary_embs=None, q_norm_weight=f32([2] * 128)))

    def test_windows_and_sinks(self):
        for kind, window in zip(KINDS * 2, (1, 3, 64, 100, 129, 200, 0, 0, 0, 0), strict=True):
            with self.subTest(kind=kind, window=window):
                arguments = self.batch(*MIXED, kind=kind, sliding_window=window)
                self.check(arguments | {"sinks": self.sinks(arguments)})

    def test_keys_before_the_window_are_not_used(self):
        arguments = self.batch([1, 200, 3], [1000, 777, 300], sliding_window=100)
        for side, head, slot in itertools.product("kv", range(2), range(3)):
            unused = np.full((arguments["seq_lens_decoder"][slot] - 99, 128), np.nan, BFLOAT16)
            served.Pool(arguments, side, head).write(arguments["block_tables"][slot], 0, unused)
        self.check(arguments)

    def test_without_causality_the_window_is_ignored(self):
        for kind in ("none", "cache_int8"):
            self.check(self.batch(*MIXED, kind=kind, causal=False, sliding_window=4))

    def test_ranges_with_and_without_a_window(self):
        for kind, (window, sink_size) in itertools.product(KINDS[::4], ((0, 0), (0, 5), (20, 0), (150, 7))):
            with self.subTest(kind=kind, window=window, sink_size=sink_size):
                arguments = self.batch(
                    *MIXED, kind=kind, sliding_window=window, sink_size=sink_size, padding=1
                )
                causal = i32(np.c_[0 * positions_of(arguments), positions_of(arguments) + 1].ravel())
                for ranges in (causal, random_ranges(self.rng, arguments)):
                    self.check(arguments | {"mask_offset": ranges})

    def test_trees_of_drafts(self):
        for count, kind in ((4, "none"), (8, "cache_fp8"), (70, "none")):
            arguments = self.batch([count] * 4, [1, 60, 250, 9], prefills=[0, 0, 0, 1], kind=kind)
            self.check(arguments | {"attn_mask": self.rng.random((4, count, count)) < 0.5})

    def test_long_contexts_are_split_and_merged(self):
        for kind, counts in zip(KINDS, ([1, 40], [4, 70], [20, 1], [33, 1], [9, 2]), strict=True):
            with self.subTest(kind=kind):
                arguments = self.batch(counts, [9000, 4097], heads=1, kind=kind)
                self.check(arguments | {"sinks": self.sinks(arguments)})

    @real_device_only
    def test_a_context_of_131072(self):
        for kind in ("none", "cache_int4_zp"):
            self.check(self.batch([24, 1], [131_048, 131_071], heads=1, group=2, kind=kind))

    def test_more_tiles_than_thread_blocks(self):
        self.check(self.batch([3, 1100, 1, 300], [50, 0, 900, 129], heads=4, padding=2))

    def test_a_prefill_in_a_batch_that_looks_like_decoding(self):
        self.check(self.batch([50, *[0] * 60], [100, *[0] * 60]))

    def test_other_block_sizes(self):
        for block_size in (16, 32, 128, 1024):
            self.check(self.batch([1, 150], [1500, 100], block_size=block_size))

    def test_missing_blocks_read_as_zero_bytes_in_a_dummy_run(self):
        for kind in KINDS:
            arguments = self.batch([1, 140], [200, 100], kind=kind)
            arguments["block_tables"][:, 0], arguments["block_tables"][:, 2] = -1, 2**31 - 1
            # Code 0 is the lowest number, so large queries would make these keys the only ones that count.
            arguments["qkv"][:, :1024] /= 8
            with unchecked_tables():
                self.check(arguments)

    def test_a_slot_that_neither_prefills_nor_decodes_is_skipped(self):
        out = self.check(self.batch([40, 2, 1], [0, 0, 9], prefills=[False, True, False]))["fmha_out"]
        self.assertFalse(out[:40].any())

    def test_rejected_drafts_are_overwritten(self):
        for kind in served.QUANTIZED:
            arguments = self.batch([8], [60], kind=kind)
            tensors = self.tensors(self.taken(arguments))
            after = self.check(arguments, tensors)
            again = arguments | {name: after[name] for name in after if name != "fmha_out"}
            self.check(again | {"qkv": -arguments["qkv"], "seq_lens_decoder": i32([62])})

    def test_zero_and_tiny_heads_get_finite_scales(self):
        for dtype, factor in itertools.product(FLOAT_DTYPES[1:], (0, 1e-4)):
            arguments = self.batch([12, 1], [0, 5], dtype=dtype, kind="block_wise_fp8")
            arguments["qkv"] *= dtype.type(factor)
            self.check(arguments)

    def test_huge_scores_do_not_overflow(self):
        arguments = self.batch([1, 300], [500, 100])
        arguments["qkv"][:, :1024] *= 2.0**40
        self.check(arguments)

    def test_a_bad_slot_harms_no_other(self):
        for count, value, kind in itertools.product((1, 40), (np.nan, np.inf), ("none", "block_wise_fp8")):
            arguments = self.taken(self.batch([count] * 3, [100] * 3, kind=kind))
            poisoned = slice(count, 2 * count)
            tensors = self.tensors(arguments)
            expected = self.reference(**arguments)
            arguments["qkv"][poisoned] = value
            out = to_numpy(self.op(**tensors | {"qkv": self.tensor(arguments["qkv"])}))
            paged.assert_attention_close(np.delete(out, poisoned, 0), np.delete(expected, poisoned, 0), 4)
            self.assertTrue(np.isnan(out[poisoned]).all())

    @gpu_only
    def test_one_graph_replays_with_any_lengths(self):
        room = self.taken(self.batch([60] * 3, [400] * 3, kind="none"))
        for cache in (room["key_cache"], room["value_cache"]):
            cache[np.isnan(cache)] = 1
        tensors = self.tensors(room)
        with self.capture() as graph:
            returned = self.op(**tensors)
        for counts, cached in (
            ([1, 1, 1], [9, 400, 77]),
            ([0, 180, 0], [0, 0, 0]),
            ([4, 100, 1], [300, 200, 1]),
        ):
            step = self.batch(counts, cached, padding=180 - sum(counts))
            lengths = [name for name in room if name.startswith(("seq_lens", "cu_", "batch_id"))]
            arguments = room | {name: step[name] for name in lengths}
            for name in (*lengths, "key_cache", "value_cache"):
                tensors[name].copy_(self.tensor(arguments[name]), True)
            graph.replay()
            self.assert_outcome(arguments, tensors, returned)

    @real_gpu_only
    def test_scratch_memory_does_not_grow_with_the_batch(self):
        def scratch(count):
            tensors = self.tensors(self.taken(self.batch([count], [0], group=16, heads=1)))
            return extra_bytes(lambda: self.op(**tensors)) - count * 16 * 128 * 2

        # The queries of the longer one take 32 MiB.
        self.assertLess(max(scratch(64), scratch(8192)), 24 << 20)

    @cpu_only
    def test_known_rotations(self):
        quarter_turns = f32([0, 0, 1, 1]).reshape(2, 1, 1, 1, 2)
        for is_neox, expected in ((False, [-2, 1, -4, 3]), (True, [-3, -4, 1, 2])):
            arguments = self.batch([1], [0], group=1, heads=1, size=4, dtype=FLOAT_DTYPES[0])
            arguments |= {
                "qkv": f32([[1, 2, 3, 4] * 3]),
                "rotary_embs": quarter_turns,
                "use_neox_rotary_style": is_neox,
            }
            keys = self.check(arguments)["key_cache"]
            self.assertEqual(keys[arguments["block_tables"][0, 0], 0, 0].tolist(), expected)

    def test_known_weights_of_a_window_and_a_sink(self):
        arguments = self.batch([2], [5], group=1, heads=1, sliding_window=3, sinks=np.zeros(1, BFLOAT16))
        arguments["qkv"][:, :128], arguments["qkv"][:, 256:] = 0, [[5], [6]]
        arguments["value_cache"][arguments["block_tables"][0, 0], 0, :5] = np.c_[:5]
        self.assertEqual(self.check(arguments)["fmha_out"][:, 0].tolist(), [(3 + 4 + 5) / 4, (4 + 5 + 6) / 4])

    @real_device_only
    def test_known_bytes(self):
        """Token 9 holds 3 in channel 18. In fp8 that is 0x44."""
        for kind, key_place, value_place, key_byte, value_byte in (
            ("cache_int8", 9 * 128 + 20, 18 * 64 + 3, 131, 131),
            ("cache_fp8", 9 * 128 + 20, 18 * 64 + 3, 0x44, 0x44),
            ("cache_int4_zp", 64 + 20, 18 * 32 + 3, 0xB8, 0x8B),
        ):
            arguments = self.batch([10], [0], group=1, heads=1, kind=kind, rotary_embs=None)
            for side in "kv":
                arguments[f"cache_{side}_quant_scales"][:] = 1
                arguments[f"cache_{side}_zp"] = np.zeros(128, BFLOAT16)
            arguments["qkv"][:] = 0
            arguments["qkv"][9, [128 + 18, 256 + 18]] = 3
            outcome, block = self.check(arguments), arguments["block_tables"][0, 0]
            self.assertEqual(outcome["key_cache"][block].ravel()[key_place], key_byte)
            self.assertEqual(outcome["value_cache"][block].ravel()[value_place], value_byte)

    @real_device_only
    def test_what_is_not_supported_is_named(self):
        arguments = self.batch([1, 2], [3, 4])
        self.assert_refused(arguments, "qkv", i32(arguments["qkv"]), "dtype")
        self.assert_refused(arguments, "qkv_out_scales", f32([1] * 1536), "int32 input")
        self.assert_refused(arguments, "qkv_bias", arguments["qkv"][0], "int32 input")
        self.assert_refused(arguments, "out_linear_in_scale", 0.5, "cannot be quantised")
        self.assert_refused(arguments, "cache_quant_type", "cache_int8_zp", "'cache_int4_zp'")
        self.set_environment(FLAGS_fmt_write_cache_completed_signal="true")
        self.assert_refused(arguments, "kv_signal_data", None, "no signal")

    @real_device_only
    def test_sizes_that_do_not_fit_together_are_named(self):
        plain, int4 = self.batch([1, 2], [3, 4]), self.batch([1, 2], [3, 4], kind="cache_int4_zp")
        blockwise, table = self.batch([1], [3], kind="block_wise_fp8"), plain["rotary_embs"]
        five = np.ones(5, BFLOAT16)
        for arguments, name, value, pattern in (
            (plain, "qkv", plain["qkv"][:, :512], r"3 or more times H \* D = 256"),
            (plain, "qkv", plain["qkv"][:, :896], r"3 or more times H \* D = 256"),
            (plain, "sinks", plain["qkv"][0, :7], "8 entries"),
            (plain, "mask_offset", i32([0] * 5), r"2 \* T = 6"),
            (plain | {"k_norm_weight": f32([1] * 64)}, "q_norm_weight", f32([1] * 64), "D = 128"),
            (plain, "rotary_embs", np.tile(table, 2), "at most D / 2 = 64"),
            (plain, "rotary_embs", table[:, :, :0], "at least one position"),
            (plain | {"rope_3d": True}, "rotary_embs", table[None], "at least 2 tables"),
            (plain | {"cache_quant_type": "cache_int8"}, "key_cache", plain["key_cache"], "dtype uint8"),
            (int4 | {"cache_quant_type": "none"}, "key_cache", int4["key_cache"], "the dtype of 'qkv'"),
            (int4 | {"cache_quant_type": "cache_fp8"}, "key_cache", int4["key_cache"], "head size of 128"),
            (int4, "rotary_embs", table[..., :5], "an even number of columns"),
            (int4, "cache_v_zp", None, "a tensor, for the cache type 'cache_int4_zp'"),
            (int4 | {"cache_v_zp": five}, "cache_k_zp", five, r"H = 2 or H \* D"),
            (blockwise | {"cache_v_quant_scales": five}, "cache_k_quant_scales", five, r"N \* H \* S"),
        ):
            with self.subTest(pattern):
                self.assert_refused(arguments, name, value, pattern)

    @real_device_only
    def test_other_head_sizes_and_float32_need_the_cpu(self):
        for size, dtype in ((20, "float16"), (80, "float16"), (64, "float32")):
            arguments = self.batch([1, 30], [70, 0], size=size, dtype=np.dtype(dtype), sliding_window=30)
            if self.on_gpu:
                name = "qkv" if size == 64 else "key_cache"
                self.assert_refused(arguments, name, arguments[name], "on a GPU")
            else:
                self.check(arguments | norm_weights(self.rng, size))

    def test_pressed_slots_rotate_by_their_positions_and_write_behind_their_survivors(self):
        for kind in KINDS:
            with self.subTest(kind):
                self.check(pressed(self.batch(*MIXED, kind=kind), [0, 1000, 37, 64, 9, 0, 5000]))
