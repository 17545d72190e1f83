"""These rivals are PyTorch's causal attention on an unpaged cache, by FlashAttention-2 and by cuDNN."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers import Call
from benchmarks.support.inputs import CONTEXTS, HEAD_SIZE, KV_HEADS, QUERY_HEADS

BACKENDS = {"PyTorch flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def attend(backend: SDPBackend, *qkv: torch.Tensor) -> object:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    for tokens in (tokens for tokens in CONTEXTS if batch * tokens <= CONTEXTS[-1]):
        qkv = [normal(batch, heads, tokens, HEAD_SIZE) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)]
        for name, backend in BACKENDS.items():
            yield f"paged_attention, prefill, {tokens} tokens", name, partial(attend, backend, *qkv)
