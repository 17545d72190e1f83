"""Runs questions, and words their results as `answer` and `compare` return them."""

from collections.abc import Sequence
from typing import Any

from fastdeploy_ops.engine import _calls
from fastdeploy_ops.engine._core.core import Core
from fastdeploy_ops.engine._intake import Forced, Intake
from fastdeploy_ops.engine._logits import kl_divergence
from fastdeploy_ops.engine._outputs import Completion
from fastdeploy_ops.engine._questions.requests import Question, requests_for
from fastdeploy_ops.engine._text.prompts import SharedContext

Result = dict[str, Any]


def ask(
    core: Core, intake: Intake, context: SharedContext, questions: Sequence[Question], progress: bool | None
) -> tuple[list[Result], list[Completion]]:
    """Return the result of each question's first sample, and all the completions."""
    requests = requests_for(intake, context, questions)
    completions, results = _calls.completions(core, requests, progress), []
    for request, completion in zip(requests, completions, strict=True):
        if request.sample:
            continue
        # Without a context, a question's blocks are not what these sizes are about.
        has_sizes = context.tokens or request.sequence.setup.observer_job
        result: Result = {
            "answer": completion.text
            if request.sampling.stop
            else intake.prompts.text.decode(completion.tokens),
            "cache_bytes_before": completion.cache_bytes_before if has_sizes else 0,
            "cache_bytes_after": completion.cache_bytes_after if has_sizes else 0,
        }
        if request.sampling.kept_tokens:
            result["kept_tokens"] = completion.kept_tokens
        if completion.error:
            result |= {"answer": None, "error": completion.error}
        results.append(result)
    return results, completions


def joined(results: list[Result], completions: list[Completion], is_list: bool, sizes: str | None) -> Result:
    """Word the results for `answer`. `sizes` says whether it has those of the "first" or of "each"."""
    answers, errors = ([result.pop(name, None) for result in results] for name in ("answer", "error"))
    whole: Result = {"answers": answers} if is_list else {"answer": answers[0]}
    if sizes == "first" and results:
        whole |= results[0]
    elif sizes == "each":
        whole |= {name: [result.get(name) for result in results] for name in results[0]}
    if any(errors):
        whole |= {"errors": errors} if is_list else {"error": errors[0]}
    has_logprobs = any(one.logprobs is not None or one.prompt_logprobs for one in completions)
    if len(completions) > len(results) or has_logprobs:
        whole["completions"] = completions
    return whole


def add_divergences(
    core: Core,
    intake: Intake,
    context: SharedContext,
    questions: Sequence[Question],
    results: list[Result],
    completions: list[Completion],
) -> None:
    """Compare each question's logits with those of the first one without a press, along that one's answer."""
    plain = next(index for index, question in enumerate(questions) if question.press is None)
    if error := completions[plain].error:
        raise error
    # The row after the last token is that of the end token, if there was one.
    output = completions[plain].tokens
    if completions[plain].end_token is None:
        output = output[:-1]
    answered = [index for index, result in enumerate(results) if "error" not in result]
    requests = requests_for(intake, context, [questions[index] for index in answered], Forced(output))
    ends = dict(zip(answered, _calls.completions(core, requests), strict=True))
    if error := ends[plain].error:
        raise error
    reference = requests[answered.index(plain)].logits()
    for index, request in zip(answered, requests, strict=True):
        if ends[index].error:
            results[index] |= {"answer": None, "error": ends[index].error}
        else:
            results[index]["kl_divergence"] = kl_divergence(reference, request.logits())
