"""This function applies the masks of guided decoding."""

import numpy as np

from unittests.drop_in.fake.tensors import assign


def apply_token_mask(logits, token_bitmask, indices=None, is_cuda_platform=True):
    values, rows = logits.numpy(), list(indices)
    bits = np.unpackbits(token_bitmask.numpy().view(np.uint8), axis=1, bitorder="little")
    values[rows] = np.where(bits[rows, : values.shape[1]], values[rows], -np.inf)
    assign(logits, values)
    return logits
