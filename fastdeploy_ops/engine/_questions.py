"""kvpress's pipeline: a context is computed and compressed once, and questions then share it."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._intake import Intake, naming, never_held, seeds_of
from fastdeploy_ops.engine._pressing import Framing, Pressing, counts_steps, needs_own_prefill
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
) -> list[Request]:
    caller, prompts, text = intake.caller, intake.prompts, intake.prompts.text
    for name, given in (("context", context), ("answer_prefix", answer_prefix)):
        if not isinstance(given, str):
            refuse(caller, name, "a string", given, TypeError)
    if prompts.chat.continues:
        refuse(caller, "continue_final_message", "False, since 'answer_prefix' starts the reply", True)
    opening, suffix = text.around_question(context, prompts.chat)
    shared = prompts.ids(caller, "context", text.encode(opening))
    longest = prompts.longest_context(caller, max_context_length)
    if len(shared) > longest:
        warnings.warn(f"The context is cut from {len(shared):,} to {longest:,} tokens.", stacklevel=4)
        shared = shared[:longest]
    if not questions:
        return []

    # Only presses need to know where the template's opening ends.
    has_press = any(question.press for question in questions)
    before = text.around_question("", prompts.chat)[0] if has_press else ""
    framing = Framing(text.encode, len(text.encode(before)), suffix)
    reports_kept = any(question.sampling.kept_tokens for question in questions)

    def pressing(asked: Question, tokens: list[int], question_tokens: int = 0) -> Pressing:
        return intake.pressing(
            asked.press, tokens, framing, asked.sampling.seed or 0, reports_kept, question_tokens
        )

    # Questions with one press share its work. Those with several share the prefill, if they can.
    alike = (
        questions
        if _have_one_press(questions)
        else [q for q in questions if not needs_own_prefill(q.press, len(shared))]
    )
    has_one_press = bool(alike) and _have_one_press(alike)
    common = None
    if shared and alike and not (alike[0].press and alike[0].press.reads_question):
        first = alike[0] if has_one_press else alike[0]._replace(press=None)
        is_watched = any(question.press for question in alike)
        common = intake.context(shared, **pressing(first, shared).request_fields() if is_watched else {})

    requests = []
    for index, asked in enumerate(questions):
        with naming(f"question {index}"):
            _, sampling, press = asked
            tokens = shared + prompts.tokens(
                caller, "question", text.encode(prompts.as_text(asked.text) + suffix + answer_prefix)
            )
            if len(tokens) > (window := prompts.config.rope.window):
                warnings.warn(
                    f"The context and question {index} have {len(tokens):,} tokens, past the model's "
                    f"{window:,}, so the answer may be nonsense. Lower max_context_length.",
                    stacklevel=4,
                )
            held = len(tokens) - never_held(press, len(shared))
            limit = intake.limit("context", held, sampling, prompts.config.rope.window)
            for sample, seed in enumerate(seeds_of(sampling)):
                parent, fields = common, {} if shared else {"cache_bytes": (0, 0)}
                if press and press.reads_question:
                    parent, fields = None, pressing(asked, tokens, len(tokens) - len(shared)).request_fields()
                elif not shared:
                    fields = pressing(asked, tokens).request_fields() if counts_steps(press) else fields
                elif has_one_press or not any(asked is other for other in alike):
                    if not any(asked is other for other in alike):
                        parent = intake.context(shared, **pressing(asked, shared).request_fields())
                    if parent and parent.pressing and counts_steps(press):
                        fields = parent.pressing.request_fields(follows_context=True)
                elif press:
                    fields = pressing(asked, shared).request_fields(follows_context=True)
                requests.append(
                    intake.request(tokens, index, sample, seed, sampling, limit, context=parent, **fields)
                )
    return requests


def _have_one_press(questions: Sequence[Question]) -> bool:
    """A press that counts steps changes the context as it goes, so it can serve only one request."""
    first = questions[0]
    is_alone = len(questions) == first.sampling.n == 1
    return is_alone or (all(own.press is first.press for own in questions) and not counts_steps(first.press))
