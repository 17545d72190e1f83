"""The ops that FastDeploy's flash backends call in place of `append_attention`, and around it."""

from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from fastdeploy_ops._upstream.records.attention.dummy_runs import unchecked_tables
from unittests.attention.served_inputs import random_ranges, rotary_options, served_batch
from unittests.support import paged, served
from unittests.support.float8 import assert_near
from unittests.support.latent import unread_arguments
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, assert_same_bits, i32, offsets


def key_counts(prefilled, cached, added):
    return cached[: len(added)] * (prefilled[: len(added)] > 0) + added


class OnServedCache(OpCase):
    def example(self, batch):
        pick, is_small = self.rng.choice, batch < 14
        kind = str(pick(["none", "none", *served.QUANTIZED])) if is_small else "none"
        counts = pick([0, 1, 2, 70] if is_small else [0, 1, 3], batch)
        cached = pick([0, 5, 64, 130] if is_small else [0, 5], batch)
        call = served_batch(
            self.rng,
            counts,
            cached,
            prefills=(cached == 0) | (counts > 2),
            heads=2 if is_small else 1,
            group=pick([1, 4]),
            size=128 if kind != "none" else 64,
            dtype=BFLOAT16 if kind != "none" else pick(FLOAT_DTYPES[self.on_gpu :]),
            kind=kind,
            block_size=64 if is_small else 16,
            padding=pick(3),
        )
        keys = key_counts(*(call[f"seq_lens_{name}"] for name in ("encoder", "decoder", "this_time")))
        call |= rotary_options(call, pick(["interleaved", "neox", "partial"]))
        call |= {"cache_quant_type_str": kind, "cu_seqlens_k": offsets(keys), "kv_token_num": int(keys.sum())}
        return unread_arguments(self.op) | call

    def test_hostile_contents_stay_in_bounds(self):
        with unchecked_tables():
            super().test_hostile_contents_stay_in_bounds()

    @staticmethod
    def written(arguments, prefills):
        """Write the cache. Yield the slot, its rows, and their rotated queries, keys and values."""
        call = SimpleNamespace(**arguments)
        for slot, run, positions in served.runs_of(call, len(call.qkv)):
            if (call.seq_lens_encoder[slot] > 0) == prefills:
                yield slot, run, *served.append_tokens(arguments, slot, run, positions)


class TestGqaRopeWriteCache(OnServedCache, PlaceCase):
    op = staticmethod(ops.gqa_rope_write_cache)

    def reference(self, **call):
        heads, size = served.heads_and_size(call)
        rotated = np.zeros_like(call["qkv"]).reshape(len(call["qkv"]), call["qkv"].shape[1] // size, size)
        split = np.zeros((2, call["kv_token_num"], heads, size), rotated.dtype)
        for slot, run, *parts in self.written(call, True):
            rotated[run] = np.concatenate(parts, 1)
            first, cached = call["cu_seqlens_k"][slot], call["seq_lens_decoder"][slot]
            for side, rows, new in zip("kv", split, parts[1:], strict=True):
                old = [
                    served.Pool(call, side, head).read(call["block_tables"][slot], cached)
                    for head in range(heads)
                ]
                rows[first : first + cached + len(run)] = np.concatenate(
                    [np.stack(old, 1).astype(new.dtype), new]
                )
        return rotated[:, : -2 * heads], *split, rotated.reshape(call["qkv"].shape)

    def assert_output(self, name, got, expected):
        if name in "kv":
            return assert_near(got, expected, name)
        assert_same_bits(got, expected, name)


class TestDecoderWriteCacheWithRope(OnServedCache, PlaceCase):
    op = staticmethod(ops.decoder_write_cache_with_rope)

    def reference(self, cache_quant_type_str, **call):
        for _, run, q, _, _ in self.written(call | {"cache_quant_type": cache_quant_type_str}, False):
            call["qkv"][run, : q[0].size] = q.reshape(len(run), -1)


class TestDecodeUnifiedAttention(OnServedCache, PlaceCase):
    op = staticmethod(ops.decode_unified_attention)

    def reference(self, fmha_out, **arguments):
        call = SimpleNamespace(**arguments)
        for slot, run, positions in served.runs_of(call, len(fmha_out)):
            if call.seq_lens_encoder[slot] <= 0:
                queries = call.qkv[run, : fmha_out.shape[1]].reshape(
                    len(run), -1, served.heads_and_size(arguments)[1]
                )
                fmha_out[run] = served.attend_to_cache(arguments, slot, run, positions, queries)

    def example(self, batch):
        call = super().example(batch)
        list(self.written(call, False))
        option = self.rng.integers(4)
        ranges = random_ranges(self.rng, call) if option == 0 and batch else None
        return call | {"mask_offset": ranges, "sliding_window": 20 * int(option == 1)}

    def assert_output(self, name, got, expected):
        if name == "fmha_out":
            # A GPU rounds restored keys to 16 bits.
            return paged.assert_attention_close(got, expected, 4 if self.on_gpu else 1)
        assert_same_bits(got, expected, name)


class Planning(OpCase):
    def lengths(self, batch):
        added = i32(self.rng.choice([0, 1, 3, 40], batch))
        return {
            "seq_lens_encoder": i32(added * self.rng.integers(2, size=batch)),
            "seq_lens_decoder": i32(self.rng.choice([0, 9, 64, 200], batch)),
            "seq_lens_this_time": added,
        }


class TestListCachedTiles(Planning, PlaceCase):
    op = staticmethod(internal.list_cached_tiles)

    @staticmethod
    def reference(seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, max_dec_len, block_size):
        keys = key_counts(seq_lens_encoder, seq_lens_decoder, seq_lens_this_time)
        tiles = [
            (slot, tile)
            for slot, cached in enumerate(keys - seq_lens_this_time)
            for tile in range(-(-cached // block_size))
        ]
        lists = np.zeros((len(keys) * -(-max_dec_len // block_size), 2), np.int32)
        lists[: len(tiles)] = np.reshape(tiles, (-1, 2))
        return offsets(keys), *lists.T, i32([len(tiles), keys.sum()])

    def example(self, batch):
        return self.lengths(batch) | {"max_dec_len": 200, "block_size": 64}

    def test_fastdeploys_op_has_its_totals_on_the_host(self):
        lengths = [self.tensor(i32(values)) for values in ([5, 0], [70, 9], [5, 1], [70])]
        results = ops.pre_cache_len_concat(*lengths, 64)
        self.assertEqual(
            [result.numpy().tolist() for result in results], [[0, 75, 76], [0] * 4, [0, 1, 0, 0], [2], [76]]
        )
        self.assertTrue(all(result.place.is_cpu_place() for result in results[3:]))
        with self.assertRaisesRegex(ValueError, "^pre_cache_len_concat: argument 'block_size'"):
            ops.pre_cache_len_concat(*lengths, 0)


class TestConfigForAttention(Planning, PlaceCase):
    op = staticmethod(ops.config_for_attention)

    @staticmethod
    def reference(
        seq_lens_encoder,
        seq_lens_this_time,
        block_indices,
        num_blocks,
        chunk_size,
        group_size,
        kv_num_heads,
        **unread,
    ):
        entries = [
            (slot, head, 0, tile)
            for slot, count in enumerate(
                seq_lens_this_time * (seq_lens_encoder[: len(seq_lens_this_time)] == 0)
            )
            for head in range(kv_num_heads)
            for tile in range(-(-count * group_size // 16))
        ][: block_indices.size // 4]
        block_indices[:] = 0
        block_indices.reshape(-1, 4)[: len(entries)] = np.reshape(entries, (-1, 4))
        num_blocks[0], chunk_size[0] = len(entries), 2**31 - 1

    def example(self, batch):
        stale = {
            "block_indices": i32(np.full((8 * batch + 1, 4), 7)),
            "num_blocks": i32([7]),
            "chunk_size": i32([7]),
        }
        return unread_arguments(self.op) | self.lengths(batch) | stale | {"group_size": 5, "kv_num_heads": 2}


class TestMergePrefillDecodeOutput(Planning, PlaceCase):
    op = staticmethod(ops.merge_prefill_decode_output)

    @staticmethod
    def reference(
        encoder_res, decoder_res, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, cu_seq_q, **unread
    ):
        for slot, count in enumerate(seq_lens_this_time):
            if seq_lens_encoder[slot] == 0 and seq_lens_decoder[slot] > 0:
                rows = slice(cu_seq_q[slot], cu_seq_q[slot] + count)
                encoder_res[rows] = decoder_res[rows]

    def example(self, batch):
        call, size = self.lengths(batch), int(self.rng.choice([3, 64]))
        starts = offsets(call["seq_lens_this_time"])
        results = self.rng.standard_normal((2, starts[-1] + 1, 2 * size)).astype(
            self.rng.choice(FLOAT_DTYPES)
        )
        call |= {"encoder_res": results[0].copy(), "decoder_res": results[1].copy(), "cu_seq_q": starts}
        return call | {"head_num": 2, "head_dim": size, "max_token": 1}
