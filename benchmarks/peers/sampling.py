"""These rivals are FlashInfer's and PyTorch's samplers and filters."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import flashinfer
import torch
from flashinfer import sampling

from benchmarks.peers import Call
from benchmarks.support.inputs import (
    GUESSES,
    SMALL_VOCAB,
    VOCAB,
    logits,
    probabilities,
)


def cases_from_probs(batch: int) -> Iterator[tuple[str, str, Call]]:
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


def after_softmax(sample: Callable[[torch.Tensor], object], scores: torch.Tensor) -> Call:
    return lambda: sample(sampling.softmax(scores))


def cases_from_logits(batch: int, vocab: int, kind: str) -> Iterator[tuple[str, str, Call]]:
    rows = f"{kind}, V = {vocab}"
    scores = torch.from_numpy(logits(kind, batch, vocab)).cuda()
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


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    yield from cases_from_probs(batch)
    for vocab, kind in itertools.product((VOCAB, SMALL_VOCAB), ("peaked", "flat")):
        yield from cases_from_logits(batch, vocab, kind)
