"""A quantised matrix in a checkpoint, in one form for all methods."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.engine._loading.checkpoint import in_pieces

Codes = NDArray[np.uint8]
# A block is the outputs and the inputs that share a scale. This size stands for all that there are.
ALL = 1 << 40
Block = tuple[int, int]


def blocks_in(shape: tuple[int, int], block: Block) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def unpacked(words: NDArray[np.int32], bits: int) -> Codes:
    """Each row of words becomes a run of rows of codes, from the lowest bits to the highest."""
    words = np.ascontiguousarray(words)
    codes = np.empty((len(words), 32 // bits, words.shape[1]), np.uint8)
    for place in range(32 // bits):
        np.right_shift(words, place * bits, out=codes[:, place], casting="unsafe")
    codes &= 2**bits - 1
    return codes.reshape(-1, words.shape[1])


@dataclass(frozen=True)
class QuantizedMatrix:
    """Like a StoredTensor, it gives rows of numbers. Each is (code - zero point) * scale."""

    format: str  # "int4", "int8" or "fp8".
    shape: tuple[int, int]
    codes: Callable[[], Codes]  # It reads them, as [outputs, inputs], in any order of memory.
    block: Block
    scales: NDArray[np.float32]  # There is one for each block.
    zero_points: Codes  # There are as many. For fp8, they are 0.
    dtype = "float32"

    def spread(self, of_blocks: NDArray[Any], group_size: int, outputs: slice = slice(None)) -> NDArray[Any]:
        """Repeat the scales or the zero points, for each output and each group of inputs."""
        rows = np.arange(self.shape[0])[outputs] // self.block[0]
        return of_blocks[rows].take(np.arange(0, self.shape[1], group_size) // self.block[1], 1)

    def rows(self, first: int, count: int) -> NDArray[np.float32]:
        return self._numbers(self.codes(), slice(first, first + count))

    def in_pieces(self) -> Iterator[NDArray[np.float32]]:
        codes = self.codes()
        return (self._numbers(codes, rows) for rows in in_pieces(self.shape))

    def _numbers(self, codes: Codes, rows: slice) -> NDArray[np.float32]:
        stored = codes[rows].view(ml_dtypes.float8_e4m3fn) if self.format == "fp8" else codes[rows]
        values = np.array(stored, np.float32, order="C")
        values -= self.spread(self.zero_points, 1, rows)
        values *= self.spread(self.scales, 1, rows)
        return values
