"""These cases time the ops of a speculative step."""

from collections.abc import Iterator

import numpy as np
import paddle

import fastdeploy_ops as ops
from benchmarks.support.case import Case, host_tensor, tensor
from benchmarks.support.inputs import VOCAB, probabilities
from benchmarks.support.timing import copier, on_gpu

ROWS_PER_SLOT = 2


def gathers(batch: int) -> Iterator[Case]:
    for vocab in (VOCAB, 50_257):
        rows = probabilities("flat", batch * ROWS_PER_SLOT)[:, :vocab]
        logits = tensor(rows, "float32")
        gathered = paddle.empty(rows.shape, "float32")
        lengths = tensor([ROWS_PER_SLOT] * batch)
        encoder = tensor([0] * batch)
        plan = [tensor(np.arange(batch + 1) * ROWS_PER_SLOT) for _ in range(4)]
        for op, arguments in (
            (ops.speculate_get_logits, (gathered, *plan, logits, logits, lengths, encoder)),
            (ops.speculate_get_target_logits, (gathered, logits, *plan[2:], lengths, encoder, lengths)),
        ):
            yield Case(op, f"V = {vocab}", arguments, 2 * rows.nbytes, {"copy": copier(rows.nbytes)})


def candidates(batch: int) -> Iterator[Case]:
    settings = [(kind, "float32", 5) for kind in ("peaked", "flat", "sorted", "tied")]
    settings += [("peaked", "float16", 5), ("peaked", "bfloat16", 5), ("sorted", "bfloat16", 5)]
    settings += [("peaked", "float32", 50), ("peaked", "float32", 1000)]
    for kind, dtype, count in settings:
        probs = tensor(probabilities(kind, batch), dtype)
        # No row reaches this top_p, so all K candidates are found.
        arguments = (probs, tensor([2] * batch, dtype), tensor([0] * batch), count, 1)
        case = Case(ops.top_p_candidates, f"K = {count}, {kind} {dtype}", arguments)
        case.bytes_moved = batch * VOCAB * probs.element_size()
        if dtype == "float32" and not on_gpu():
            case.rivals["paddle.topk"] = lambda probs=probs, count=count: paddle.topk(probs, count)  # type: ignore[misc]
        yield case


def small_ops(batch: int) -> Iterator[Case]:
    encoder = tensor([0] * batch)
    running = tensor([False] * batch, "bool")
    for width in (4, 8192):
        variant = f"rows of {width}"
        tokens = tensor(np.random.default_rng(0).integers(-1, 9, (batch, width)), "int64")
        size = batch * width
        lengths = tensor([width] * batch)
        runs = tensor(np.arange(batch + 1) * width)
        packing = (tokens, encoder, host_tensor([size], "int64"), lengths)
        yield Case(ops.get_padding_offset, variant, packing, 20 * size)
        yield Case(
            ops.draft_model_postprocess, variant, (tokens, tensor([0] * batch), encoder, running), 8 * size
        )
        inserting = (
            paddle.empty([size], "int64"),
            tokens,
            tokens.reshape([size]),
            runs,
            runs,
            lengths,
            encoder,
        )
        yield Case(ops.speculate_insert_first_token, variant, inserting, 16 * size)


GROUPS = (gathers, candidates, small_ops)
