"""These rivals are vLLM's two backends for MLA on Hopper. Their plans are made beforehand."""

from collections.abc import Iterator
from functools import partial

import torch
from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from benchmarks.peers import TIMER, Call
from benchmarks.support.inputs import BLOCK_SIZE, CONTEXTS, LATENT_HEADS, LATENT_SIZE, ROTARY_SIZE

# vLLM's setting under CUDA graphs.
_MOST_SPLITS = 32


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    context, size = CONTEXTS[0], LATENT_SIZE + ROTARY_SIZE
    pool = normal(batch * context // BLOCK_SIZE, BLOCK_SIZE, 1, size)
    tables = torch.randperm(len(pool), device="cuda", dtype=torch.int32).reshape(batch, -1)
    lengths = torch.full([batch], context, device="cuda", dtype=torch.int32)
    starts = torch.arange(batch + 1, device="cuda", dtype=torch.int32)

    def flash_attention(q: torch.Tensor, pool: torch.Tensor, plan: torch.Tensor) -> object:
        return flash_attn_varlen_func(
            q=q[..., LATENT_SIZE:],
            k=pool[..., LATENT_SIZE:],
            v=pool[..., :LATENT_SIZE],
            q_v=q[..., :LATENT_SIZE],
            max_seqlen_q=1,
            cu_seqlens_q=starts,
            max_seqlen_k=context,
            seqused_k=lengths,
            block_table=tables,
            causal=True,
            fa_version=3,
            scheduler_metadata=plan,
            num_splits=_MOST_SPLITS,
        )

    for heads in LATENT_HEADS:
        name, q = f"multi_head_latent_attention, {heads} heads, {context} tokens", normal(batch, heads, size)
        call = partial(
            flash_mla_with_kvcache, q[:, None], pool, tables, lengths, LATENT_SIZE, get_mla_metadata()[0]
        )
        yield name, "FlashMLA", TIMER.with_cold([call], [pool], pool.nbytes)
        options = {
            "headdim_v": LATENT_SIZE,
            "page_size": BLOCK_SIZE,
            "causal": True,
            "num_splits": _MOST_SPLITS,
        }
        plan = get_scheduler_metadata(
            batch, 1, context, heads, 1, ROTARY_SIZE, lengths, cu_seqlens_q=starts, **options
        )
        yield (
            name,
            "FlashAttention 3",
            TIMER.with_cold([partial(flash_attention, q, pool, plan)], [pool], pool.nbytes),
        )
