"""The sampler's masks on the device: a row of bits for each row of logits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._transfers import MOST_UPLOAD_BYTES, Mirror

# Token t is allowed if bit `t % 32` of word `t // 32` is set.
Words = NDArray[np.int32]


def words_for(vocab: int) -> int:
    return -(-vocab // 32)


class MaskRows:
    """Only the rows that have changed are uploaded, in pieces that do not wait for the forward pass."""

    def __init__(self, vocab: int, place: Any) -> None:
        self._words, self._place = words_for(vocab), place
        self._mirror = Mirror((1, self._words), np.int32, place, -1)
        self._masked_rows: set[int] = set()

    def tensor(self, rows: int, masks: Mapping[int, Words]) -> Tensor:
        """A row without a mask allows every token."""
        if rows > len(self._mirror.array):
            self._mirror = Mirror((2 * rows, self._words), np.int32, self._place, -1)
            self._masked_rows = set()
        array = self._mirror.array
        changed = [*self._masked_rows.difference(masks)]
        array[changed] = -1
        for row, mask in masks.items():
            if array[row].tobytes() != mask.tobytes():
                array[row] = mask
                changed.append(row)
        self._masked_rows = set(masks)
        rows_a_piece = max(MOST_UPLOAD_BYTES // array.strides[0], 1)
        for piece in {row // rows_a_piece for row in changed}:
            self._mirror.upload(piece * rows_a_piece, (piece + 1) * rows_a_piece)
        return self._mirror.tensor
