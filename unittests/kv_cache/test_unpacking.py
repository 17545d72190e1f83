import numpy as np

from fastdeploy_ops._ops import internal
from unittests.attention.served_inputs import served_batch
from unittests.support import served
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, i32


def places_of(cache, cache_quant_type, is_value):
    """Return the pool with flat tiles, each code's byte and lowest bit in a tile, and the largest code."""
    bits = 4 if cache_quant_type == "cache_int4_zp" else 8
    byte, shift = served.tile_places(bits, "v" if is_value else "k")
    return cache.reshape(*cache.shape[:2], -1), byte, shift.astype(np.uint8), np.uint8(2**bits - 1)


class BlocksCase(OpCase):
    def example(self, batch):
        pick, batch = self.rng.choice, min(batch, 9)
        kind, side, heads = str(pick(served.QUANTIZED)), pick(["k", "v"]), pick([1, 3])
        options = {"kind": kind, "heads": heads, "dtype": pick(FLOAT_DTYPES), "per_channel": pick(2)}
        call = served_batch(self.rng, [0], [64 * max(batch, 1)], **options)
        blocks = i32(call["block_tables"][0, :batch])
        blocks[self.rng.random(batch) < 0.2] = pick([-1, 9999])
        return {
            "cache": call["key_cache" if side == "k" else "value_cache"],
            "blocks": blocks,
            "cache_quant_type": kind,
            "is_value": bool(side == "v"),
            "scales": call[f"cache_{side}_{'quant' if kind == 'block_wise_fp8' else 'dequant'}_scales"],
            "zero_points": call[f"cache_{side}_zp"],
            "codes": self.rng.integers(-5, 300, (batch * heads, 64, 128)).astype(options["dtype"]),
        }


class TestUnpackBlocks(BlocksCase, PlaceCase):
    op = staticmethod(internal.unpack_blocks)

    @staticmethod
    def reference(cache, blocks, cache_quant_type, is_value, scales, zero_points):
        call = {"key_cache": cache, "value_cache": cache, "cache_quant_type": cache_quant_type, "qkv": scales}
        for side in "kv":
            names = (f"cache_{side}_{name}" for name in ("quant_scales", "dequant_scales", "zp"))
            call |= dict(zip(names, (scales, scales, zero_points), strict=True))
        tiles, byte, shift, largest = places_of(cache, cache_quant_type, is_value)
        numbers, codes = np.zeros((2, len(blocks), cache.shape[1], 64, 128))
        for at in np.flatnonzero((blocks >= 0) & (blocks < len(cache))):
            codes[at] = tiles[blocks[at]][:, byte] >> shift & largest
            for head in range(cache.shape[1]):
                numbers[at, head] = served.Pool(call, "kv"[is_value], head).read(blocks[at:], 64)
        return [part.reshape(-1, 64, 128).astype(scales.dtype) for part in (numbers, codes)]

    def assert_output(self, name, got, expected):
        tolerance = 0 if name == "codes" else 2e-6 if got.dtype == np.float32 else 2**-7
        np.testing.assert_allclose(got.astype(float), expected.astype(float), tolerance, tolerance / 2)


class TestPackBlocks(BlocksCase, PlaceCase):
    op = staticmethod(internal.pack_blocks)

    @staticmethod
    def reference(cache, blocks, cache_quant_type, is_value, codes):
        tiles, byte, shift, largest = places_of(cache, cache_quant_type, is_value)
        whole = codes.astype(float).clip(0, largest).astype(np.uint8).reshape(-1, cache.shape[1], 64, 128)
        for at in np.flatnonzero((blocks >= 0) & (blocks < len(cache))):
            for tile, own in zip(tiles[blocks[at]], whole[at], strict=True):
                tile[:] = 0
                np.bitwise_or.at(tile, byte, own << shift)
