"""These checkpoints hold numbers that a quantisation keeps exactly, so the judge has the server's codes."""

import functools
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from unittests.real_fastdeploy import models
from unittests.support.gemm_weights import through_fp8

_BLOCK = 128
# Each of two ranks gets whole blocks.
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
_LARGEST_CODES = {"wint8": 127, "wint4": 7, "wfp8afp8": 448, "block_wise_fp8": 448}


def _on_grid(weight, quantization, rng):
    """Each run of 128 inputs has the largest code, so any group and any rank finds the same scale."""
    largest = _LARGEST_CODES[quantization]
    codes = np.clip(weight / weight.std() * largest / 3, -largest, largest)
    codes = (
        codes.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) if "fp8" in quantization else codes.round()
    )
    for start in range(0, codes.shape[1], _BLOCK):
        codes[np.arange(len(codes)), start + rng.randint(_BLOCK, size=len(codes))] = largest
    if quantization == "block_wise_fp8":
        powers = np.kron(rng.randint(2, size=np.array(codes.shape) // _BLOCK), np.ones((_BLOCK, _BLOCK)))
    else:
        powers = rng.randint(2, size=(len(codes), 1))
    scales = 2.0 ** (np.round(np.log2(weight.std() * 3 / largest)) - powers)
    return (codes * scales).astype(np.float32)


@dataclass(frozen=True, eq=False)
class QuantizedModel(models.Model):
    quantization: str = ""

    def as_input(self, rows):
        if "fp8" not in self.quantization:
            return rows
        return through_fp8(rows, self.quantization == "block_wise_fp8")

    def _quantization_of(self, name):
        # For ERNIE, FastDeploy's wint4 means the routed experts alone.
        if self.is_ernie and self.quantization == "wint4" and ".experts." not in name:
            return "wint8"
        return self.quantization

    @functools.cached_property
    def weights(self):
        rng = np.random.RandomState(zlib.crc32(self.name.encode()))
        return {
            name: _on_grid(weight, self._quantization_of(name), rng)
            if name.endswith("_proj.weight")
            else weight
            for name, weight in super().weights.items()
        }


def quantized(model, quantization):
    # A 16-bit rounding can give a row other fp8 codes, and each later product widens that difference.
    near_tie = 0.6 if "fp8" in quantization else 0.03
    name = f"{model.name}_{quantization}"
    return QuantizedModel(name, model.config | _SIZES, 1, near_tie, quantization)
