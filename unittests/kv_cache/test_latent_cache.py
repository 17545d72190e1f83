import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._upstream.records.attention.dummy_runs import unchecked_tables
from unittests.support import paged
from unittests.support.latent import latent_batch
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, i32


class TestPrefillMlaWriteCache(OpCase, PlaceCase):
    op = staticmethod(ops.prefill_mla_write_cache)
    prefills = True

    def reference(self, kv_nope, kv_pe, kv_cache, seq_lens, cu_seqlens_q, block_tables, **others):
        prefilled = seq_lens if self.prefills else others["seq_lens_encoder"]
        cached = others["seq_lens_decoder"] if self.prefills else seq_lens
        tokens = np.hstack([kv_nope, kv_pe.reshape(len(kv_nope), kv_cache.shape[3] - kv_nope.shape[1])])
        for slot in range(len(seq_lens)):
            if prefilled[slot] > 0 if self.prefills else prefilled[slot] == 0 and cached[slot] > 0:
                own = tokens[cu_seqlens_q[slot] : cu_seqlens_q[slot + 1]]
                rows = paged.rows_of(kv_cache[:, 0], block_tables[slot], cached[slot], len(own))
                kv_cache.reshape(-1, tokens.shape[1])[rows] = own

    def case(self, counts, cached, prefills, sizes=(32, 16), dtype=np.float16, **options):
        call = latent_batch(self.rng, counts, cached, sum(sizes), dtype, **options)
        tokens, prefilled = len(call["batch_id_per_token"]), i32(np.multiply(counts, prefills))
        return call | {
            "kv_nope": self.rng.standard_normal((tokens, sizes[0])).astype(dtype),
            "kv_pe": self.rng.standard_normal((tokens, 1, sizes[1])).astype(dtype),
            "seq_lens": prefilled if self.prefills else call["seq_lens_decoder"],
            "seq_lens_encoder": prefilled,
            "kv_signal_data": None,
            "cache_quant_type_str": "none",
            "max_seq_len": 0,
            "speculate_decoder": False,
        }

    def example(self, batch):
        pick = self.rng.choice
        sizes = pick([(512, 64), (32, 16), (5, 2)] if batch < 200 else [(8, 8)])
        counts, cached = pick([0, 1, 3, 20], batch), pick([0, 1, 15, 30], batch)
        return self.case(
            counts, cached, pick(2, batch), sizes, pick(FLOAT_DTYPES), block_size=16, padding=pick(3)
        )

    def test_hostile_contents_stay_in_bounds(self):
        with unchecked_tables():
            super().test_hostile_contents_stay_in_bounds()

    def test_a_missing_block_is_named(self):
        good = self.taken(self.case([2], [63], [self.prefills]))
        with self.assertRaisesRegex(RuntimeError, "'block_tables': expected .* for position 64 of slot 0"):
            self.op(**self.tensors(good | {"block_tables": i32([[0, -1]])}))
            if self.on_gpu:
                paddle.device.synchronize()
                self.op(**self.tensors(good))


class TestPrefillMlaWriteCacheWithSignal(TestPrefillMlaWriteCache):
    form = "signal"


class TestDecodeMlaWriteCache(TestPrefillMlaWriteCache):
    op = staticmethod(ops.decode_mla_write_cache)
    prefills = False
