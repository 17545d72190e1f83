"""Time PyTorch and FlashInfer on the same rows, for `python -m benchmarks --peers FILE`.

This needs no Paddle, so it can run in an environment of its own: python -m benchmarks.peers FILE
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import flashinfer
import torch
from flashinfer import sampling

from benchmarks.inputs import BATCHES, probabilities

Call = Callable[[], object]


def replayed(call: Call, calls: int = 20, replays: int = 10) -> float:
    call()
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
        radix = flashinfer.cake_top_k_top_p_sampling_from_probs
        yield case, "FlashInfer radix", partial(radix, probs, k, p, top_k_max=50)
        yield (
            f"top_k_renorm_probs, k = 50, {kind}",
            "FlashInfer",
            partial(sampling.top_k_renorm_probs, probs, k),
        )

    for dtype in ("float32", "bfloat16"):
        logits = probs.log().to(getattr(torch, dtype))
        yield (
            f"get_token_penalty_multi_scores, {dtype}, pre_ids 4096 wide",
            "PyTorch in-place pass",
            logits.neg_,
        )


def main(output: Path) -> None:
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__, "FlashInfer", flashinfer.__version__)
    figures: dict[str, dict[str, dict[int, float]]] = {}
    for batch in BATCHES:
        for case, peer, call in cases(batch):
            figures.setdefault(case, {}).setdefault(peer, {})[batch] = replayed(call)
    for case, peers in figures.items():
        for peer, times in peers.items():
            print(f"{case + ': ' + peer:80}", *(f"{time:8.1f}" for time in times.values()))
    output.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
