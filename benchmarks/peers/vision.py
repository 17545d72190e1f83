"""This rival is cuDNN's attention, for a vision encoder's images of one size."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.peers import Call
from benchmarks.support.inputs import ENCODER_HEAD_SIZES, ENCODER_HEADS, PATCHES


def _attend(heads: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(*heads.transpose(2, 3))


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    for size in ENCODER_HEAD_SIZES if batch <= 8 else ():
        heads = torch.randn(3, batch, PATCHES, ENCODER_HEADS, size, device="cuda", dtype=torch.bfloat16)
        yield f"ragged_attention, {PATCHES} patches, heads of {size}", "cuDNN", partial(_attend, heads)
