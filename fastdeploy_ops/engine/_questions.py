"""kvpress's pipeline: a context is computed and compressed once, and questions then share it."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._intake import Intake, naming, seeds_of
from fastdeploy_ops.engine._pressing import Framing, counts_steps
from fastdeploy_ops.engine._request import Request
from fastdeploy_ops.engine._sampling import Sampling


class Question(NamedTuple):
    text: str
    sampling: Sampling
    press: Any


def requests_for(
    intake: Intake,
    context: str,
    questions: Sequence[Question],
    answer_prefix: str,
    max_context_length: int | None,
    enable_thinking: bool,
) -> list[Request]:
    caller, prompts, text = intake.caller, intake.prompts, intake.prompts.text
    for name, given in (("context", context), ("answer_prefix", answer_prefix)):
        if not isinstance(given, str):
            refuse(caller, name, "a string", given, TypeError)
    opening, suffix = text.around_question(context, enable_thinking=enable_thinking)
    shared = prompts.ids(caller, "context", text.encode(opening))
    longest = prompts.longest_context(caller, max_context_length)
    if len(shared) > longest:
        warnings.warn(f"The context is cut from {len(shared):,} to {longest:,} tokens.", stacklevel=4)
        shared = shared[:longest]
    if not questions:
        return []

    # Only presses need to know where the template's opening ends.
    has_press = any(question.press for question in questions)
    before = text.around_question("", enable_thinking=enable_thinking)[0] if has_press else ""
    framing = Framing(text.encode, len(text.encode(before)), suffix)
    first = questions[0]
    is_alone = len(questions) == first.sampling.n == 1
    # A press that counts steps changes the context as it goes, so it can serve only one request.
    has_one_press = is_alone or (
        all(own.press is first.press for own in questions) and not counts_steps(first.press)
    )
    pressing = None
    if has_press and shared:
        pressing = intake.pressing(
            first.press if has_one_press else None, shared, framing, first.sampling.seed or 0
        )
    fields = pressing.request_fields() if pressing else {}
    parent = intake.context(shared, **fields) if shared else None

    requests = []
    for index, (question, sampling, press) in enumerate(questions):
        with naming(f"question {index}"):
            tokens = shared + prompts.tokens(
                caller, "question", text.encode(question + suffix + answer_prefix)
            )
            limit = intake.limit("context", len(tokens), sampling, prompts.config.rope.window)
            for sample, seed in enumerate(seeds_of(sampling)):
                fields = {} if shared else {"cache_bytes": (0, 0)}
                if not shared and counts_steps(press):
                    fields = intake.pressing(press, tokens, framing, sampling.seed or 0).request_fields()
                elif pressing and has_one_press and counts_steps(press):
                    fields = pressing.request_fields(follows_context=True)
                elif pressing and press and not has_one_press:
                    own = intake.pressing(press, shared, framing, sampling.seed or 0)
                    fields = own.request_fields(follows_context=True)
                requests.append(
                    intake.request(tokens, index, sample, seed, sampling, limit, context=parent, **fields)
                )
    return requests
