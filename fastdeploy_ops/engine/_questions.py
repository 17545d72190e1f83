"""kvpress's pipeline: a context is computed and compressed once, and questions then share it."""

import warnings
from collections.abc import Sequence
from typing import Any

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.engine._batch import run_batch
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._pressing import Framing
from fastdeploy_ops.engine._prompts import Prompts
from fastdeploy_ops.engine._request import Request, Sampling, completions
from fastdeploy_ops.presses import Press


def ask(
    model: Model,
    prompts: Prompts,
    caller: str,
    context: str,
    jobs: Sequence[tuple[str, Press | None]],
    answer_prefix: str,
    cache: str | None,
    max_new_tokens: int,
    max_context_length: int | None,
    enable_thinking: bool,
    seed: int | None,
) -> list[dict[str, Any]]:
    """Each job is a question and a press."""
    for name, text in (("context", context), ("answer_prefix", answer_prefix)):
        if not isinstance(text, str):
            refuse(caller, name, "a string", text, TypeError)
    if cache not in ("dynamic", "quantized", None):
        refuse(caller, "cache", "'dynamic' or 'quantized'", cache)
    if cache == "quantized" and prompts.config.head_size % 64:
        refuse(
            caller,
            "cache",
            f"'dynamic', since heads of {prompts.config.head_size} are no multiple of 64",
            cache,
        )
    limit = checked_integer(caller, "max_new_tokens", max_new_tokens, 0)
    seed = checked_integer(caller, "seed", 0 if seed is None else seed, -(2**63), 2**63 - 1)
    has_press = any(press for _, press in jobs)
    # A press runs even for no tokens, to report its bytes.
    sampling = Sampling(max_new_tokens=max(limit, int(has_press)), seed=seed)

    opening, suffix = prompts.text.around_question(context, enable_thinking=enable_thinking)
    shared = prompts.ids(caller, "context", prompts.text.encode(opening))
    longest = prompts.longest_context(caller, max_context_length)
    if len(shared) > longest:
        warnings.warn(f"The context is cut from {len(shared):,} to {longest:,} tokens.", stacklevel=3)
        shared = shared[:longest]
    requests = []
    for index, (text, press) in enumerate(jobs):
        tokens = prompts.tokens(caller, "question", prompts.text.encode(text + suffix + answer_prefix))
        requests.append(
            Request(index, tokens, sampling, prompts.config.rope.window, prompts.text.decode, press)
        )
        prompts.check_cache_room(caller, "context", len(shared) + len(tokens) + requests[-1].limit)
    # Only presses need to know where the template's opening ends.
    before = prompts.text.around_question("", enable_thinking=enable_thinking)[0] if has_press else ""
    framing = Framing(prompts.text.encode, len(prompts.text.encode(before)), suffix)
    ends, quantized = prompts.config.end_tokens, cache == "quantized"
    return [
        {
            "answer": prompts.text.decode(done.tokens[:limit]),
            "cache_bytes_before": done.cache_bytes_before,
            "cache_bytes_after": done.cache_bytes_after,
        }
        for done in completions(
            run_batch(model, requests, prompts.limits, ends, framing, 0, shared, quantized)
        )
    ]
