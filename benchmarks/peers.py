"""Time PyTorch and FlashInfer on the same rows, for `python -m benchmarks --peers FILE`.

This needs no Paddle, so it can run in an environment of its own:
python -m benchmarks.peers FILE [sampling] [attention]
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import flashinfer
import torch
from flashinfer import sampling
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.inputs import (
    BATCHES,
    BLOCK_SIZE,
    CONTEXTS,
    GUESSES,
    HEAD_SIZE,
    KV_HEADS,
    QUERY_HEADS,
    SMALL_VOCAB,
    VOCAB,
    logits,
    probabilities,
)

Call = Callable[[], object]


def replayed(call: Call, calls: int = 20, replays: int = 10) -> float:
    call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    # One long call is enough to hide the launch, and many would take seconds.
    if time.perf_counter() - began > 0.002:
        calls = replays = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) * 1e3 / calls / replays)
    return statistics.median(times)


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    """Yield our case's name, the peer's name and its call."""
    for kind in ("peaked", "flat"):
        probs = torch.from_numpy(probabilities(kind, batch)).cuda()
        case = f"top_p_candidates, K = 5, {kind} float32"
        yield case, "torch.topk", partial(probs.topk, 5)
        yield case, "FlashInfer top_k", partial(flashinfer.top_k, probs, 5, sorted=True)

        p = torch.full((batch,), 0.9, device="cuda")
        k = torch.full((batch,), 50, device="cuda", dtype=torch.int32)
        case = f"rejection_top_p_sampling, top-p 0.9, {kind}"
        yield case, "FlashInfer", partial(sampling.top_p_sampling_from_probs, probs, p)
        case = f"rejection_top_p_sampling, top-k 50, top-p 0.9, {kind}"
        joint = partial(sampling.top_k_top_p_sampling_from_probs, filter_apply_order="joint")
        yield case, "FlashInfer joint", partial(joint, probs, k, p)
        yield case, "FlashInfer radix", partial(radix, probs, k, p)
        yield (
            f"top_k_renorm_probs, k = 50, {kind}",
            "FlashInfer",
            partial(sampling.top_k_renorm_probs, probs, k),
        )

    for dtype in ("float32", "bfloat16"):
        scores = probs.log().to(getattr(torch, dtype))
        yield (
            f"get_token_penalty_multi_scores, {dtype}, pre_ids 4096 wide",
            "PyTorch in-place pass",
            scores.neg_,
        )


def after_softmax(sample: Callable[[torch.Tensor], object], scores: torch.Tensor) -> Call:
    return lambda: sample(sampling.softmax(scores))


def cases_from_logits(batch: int, vocab: int, kind: str) -> Iterator[tuple[str, str, Call]]:
    rows, scores = f"{kind}, V = {vocab}", torch.from_numpy(logits(kind, batch, vocab)).cuda()
    p = torch.full((batch,), 0.9, device="cuda")
    k = torch.full((batch,), 50, device="cuda", dtype=torch.int32)
    case = f"sample_tokens, top-k 50, top-p 0.9, {rows}"
    joint = partial(sampling.top_k_top_p_sampling_from_probs, top_k=k, top_p=p, filter_apply_order="joint")
    yield case, "FlashInfer softmax, joint", after_softmax(joint, scores)
    yield case, "FlashInfer softmax, radix", after_softmax(lambda probs: radix(probs, k, p), scores)
    yield case, "FlashInfer from logits", partial(sampling.top_k_top_p_sampling_from_logits, scores, 50, p)
    yield case, "FlashInfer softmax alone", partial(sampling.softmax, scores)
    top_p = partial(sampling.top_p_sampling_from_probs, top_p=p)
    yield f"sample_tokens, top-p 0.9, {rows}", "FlashInfer softmax, top-p", after_softmax(top_p, scores)
    yield f"sample_tokens, temperature, {rows}", "FlashInfer", partial(sampling.sampling_from_logits, scores)
    yield f"sample_tokens, penalties, {rows}", "PyTorch softmax", partial(scores.softmax, -1)

    target = scores.repeat_interleave(GUESSES + 1, 0)
    draft = scores.softmax(-1)[:, None].repeat(1, GUESSES, 1)
    guesses = draft.argmax(-1).int()
    chain = after_softmax(
        lambda probs: sampling.chain_speculative_sampling(draft, guesses, probs.view(batch, -1, vocab)),
        target,
    )
    yield f"verify_tokens, unfiltered, {rows}", "FlashInfer softmax, chain", chain


def radix(probs: torch.Tensor, k: torch.Tensor, p: torch.Tensor) -> object:
    return flashinfer.cake_top_k_top_p_sampling_from_probs(probs, k, p, top_k_max=50)


def sampling_cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    yield from cases(batch)
    for vocab, kind in itertools.product((VOCAB, SMALL_VOCAB), ("peaked", "flat")):
        yield from cases_from_logits(batch, vocab, kind)


def flash_attention(*qkv: torch.Tensor) -> object:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)


def attention_cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    integers = partial(torch.tensor, device="cuda", dtype=torch.int32)
    for context in CONTEXTS if batch <= 128 else CONTEXTS[:1]:
        held = context // BLOCK_SIZE
        scratch = torch.zeros(1 << 28, device="cuda", dtype=torch.uint8)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            scratch, "HND", use_tensor_cores=True, backend="fa2"
        )
        tables = (
            range(0, (batch + 1) * held, held),
            torch.randperm(batch * held).tolist(),
            [BLOCK_SIZE] * batch,
        )
        sizes = QUERY_HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE
        wrapper.plan(*map(integers, tables), *sizes, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16)
        q, pool = (
            normal(batch, QUERY_HEADS, HEAD_SIZE),
            normal(batch * held, 2, KV_HEADS, BLOCK_SIZE, HEAD_SIZE),
        )
        yield f"paged_attention, decode, {context} tokens", "FlashInfer", partial(wrapper.run, q, pool)
    if batch <= 8:
        qkv = (normal(batch, heads, CONTEXTS[0], HEAD_SIZE) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS))
        yield (
            f"paged_attention, prefill, {CONTEXTS[0]} tokens",
            "PyTorch flash",
            partial(flash_attention, *qkv),
        )


GROUPS = {"sampling": sampling_cases, "attention": attention_cases}


def main(output: Path, groups: list[str]) -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__, "FlashInfer", flashinfer.__version__)
    figures: dict[str, dict[str, dict[int, float]]] = {}
    for group, batch in itertools.product(groups, BATCHES):
        for case, peer, call in GROUPS[group](batch):
            figures.setdefault(case, {}).setdefault(peer, {})[batch] = replayed(call)
    for case, peers in figures.items():
        for peer, times in peers.items():
            print(f"{case + ': ' + peer:80}", *(f"{time:8.1f}" for time in times.values()))
    output.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not {*sys.argv[2:]} <= GROUPS.keys():
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or list(GROUPS))
