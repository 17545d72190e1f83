"""The engine's public face: prompts in, text out."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._checks import checked_integer, refuse, suggesting_keywords
from fastdeploy_ops._library import share_threads_with_paddle
from fastdeploy_ops.engine import _calls
from fastdeploy_ops.engine._added import AddedRequests
from fastdeploy_ops.engine._compression.jobs import checked_press, counts_steps
from fastdeploy_ops.engine._core.core import Core
from fastdeploy_ops.engine._core.outbox import Outbox
from fastdeploy_ops.engine._core.parts import Parts
from fastdeploy_ops.engine._drafts import checked_mtp, checked_small_model
from fastdeploy_ops.engine._intake import Forced, Intake, each, naming
from fastdeploy_ops.engine._loading.checkpoint import Checkpoint
from fastdeploy_ops.engine._logits import all_logits
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._models.quantizing import QUANTIZATIONS
from fastdeploy_ops.engine._models.reader import Reader
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._outputs import Completion, Delta, Stats
from fastdeploy_ops.engine._questions.requests import Question
from fastdeploy_ops.engine._questions.results import add_divergences, ask, joined
from fastdeploy_ops.engine._sampling import Sampling
from fastdeploy_ops.engine._scheduler.scheduler import StepLimits
from fastdeploy_ops.engine._text.prompts import Prompts
from fastdeploy_ops.engine._text.tokenizer import Chat, Text
from fastdeploy_ops.presses import ModelInfo, Press

Prompt = str | Sequence[int] | Chat
CacheKind = Literal["dynamic", "quantized"] | None
Samplings = Sampling | Sequence[Sampling] | None
Presses = Press | Sequence[Press | None] | None
_STEP_TOKENS = 2048
_ANSWER_TOKENS = 50


@suggesting_keywords
class LLM:
    """A Llama, Qwen2, Qwen3 or ERNIE 4.5 model on Paddle's current device.

    Args:
        model: A Hugging Face name, or a folder with config.json and safetensors weights.
        revision: The branch, tag or commit of a Hugging Face name.
        dtype: "float32" on the CPU. On a GPU "bfloat16" or "float16", by default the checkpoint's.
        quantization: "wint8", "wint4" or "fp8" quantises the layers' weights as they load. A checkpoint that
            is already quantised needs none.
        draft: Guesses tokens for the model to verify. It is a smaller model with the same vocabulary, or
            "mtp" for the checkpoint's own MTP layer.
        max_batch: The most requests that run at once.
        max_cache_tokens: The most tokens in the cache, which holds no more memory than those take at full
            precision. None means what fits in a GPU's free memory, and on the CPU what running requests need.
        max_batched_tokens: The most tokens of a step. A longer prompt is prefilled in chunks. None is 2,048,
            or `max_batch` if that is more.
        prefix_caching: Keep the cache of earlier tokens, for prompts that start with them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: str | None = None,
        quantization: str | None = None,
        draft: str | os.PathLike[str] | None = None,
        max_batch: int = 32,
        max_cache_tokens: int | None = None,
        max_batched_tokens: int | None = None,
        prefix_caching: bool = True,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            refuse("LLM", "model", "a Hugging Face name or a folder", model, TypeError)
        if max_cache_tokens is not None:
            max_cache_tokens = checked_integer("LLM", "max_cache_tokens", max_cache_tokens, 1)
        max_batch = checked_integer("LLM", "max_batch", max_batch, 1)
        if max_batched_tokens is None:
            max_batched_tokens = max(_STEP_TOKENS, max_batch)
        max_batched_tokens = checked_integer("LLM", "max_batched_tokens", max_batched_tokens, 1)
        if not isinstance(prefix_caching, bool | np.bool_):
            refuse("LLM", "prefix_caching", "True or False", prefix_caching, TypeError)
        on_cpu = paddle.get_device() == "cpu"
        dtypes = ["float32"] if on_cpu else ["bfloat16", "float16"]
        if dtype not in (None, *dtypes):
            refuse("LLM", "dtype", f"{' or '.join(dtypes)} on {paddle.get_device()}", dtype)
        if quantization not in (None, *QUANTIZATIONS):
            refuse("LLM", "quantization", " or ".join(map(repr, (None, *QUANTIZATIONS))), quantization)
        if not isinstance(draft, str | os.PathLike | None):
            refuse("LLM", "draft", "a Hugging Face name, a folder or 'mtp'", draft, TypeError)
        if not isinstance(revision, str | None):
            refuse("LLM", "revision", "a branch, a tag or a commit", revision, TypeError)

        checkpoint = Checkpoint(model, revision)
        self._config, self._text = Config(checkpoint, on_gpu=not on_cpu), Text(checkpoint)
        self._prompts, self._settings_digest = Prompts(self._config, self._text), checkpoint.settings_digest()
        stored = self._config.stored_dtype
        dtype = dtype or (stored if stored in dtypes else dtypes[0])
        # A draft is checked before the model's weights are loaded.
        load_draft = None
        if draft is not None and draft != "mtp":
            load_draft = checked_small_model(
                draft, (self._config, self._text), not on_cpu, dtype, quantization
            )
        reader = Reader(checkpoint, self._config, dtype, quantization)
        if draft == "mtp":
            load_draft = checked_mtp(reader, checkpoint.name)
        self._model = Model(self._config, reader, checkpoint.name)
        models = self._model, load_draft(self._model) if load_draft else None
        if on_cpu:
            share_threads_with_paddle()
        limits = StepLimits(max_batch, max_batched_tokens)
        self._core = Core(Parts(*models, self._text.encode, limits, max_cache_tokens, prefix_caching))
        self._added = AddedRequests(self._core)
        self._quantization = quantization

    @property
    def has_chat_template(self) -> bool:
        return self._text.has_template

    @property
    def info(self) -> ModelInfo:
        """What presses know of the model."""
        return self._model.info

    def encode(self, text: str) -> list[int]:
        """The text's token ids, with no special token added."""
        return self._prompts.encode("LLM.encode", "text", text)

    def decode(self, tokens: Iterable[int]) -> str:
        """The tokens' text, without that of special ones."""
        return self._text.decode(self._prompts.ids("LLM.decode", "tokens", tokens))

    def add_request(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        guesses: int | None = None,
        end_tokens: Sequence[int] | None = None,
        press: Press | None = None,
        cache: CacheKind = "dynamic",
        **settings: Any,
    ) -> int:
        """Queue a prompt for `step`, and return its id. The arguments are those of `generate`."""
        intake = self._intake(self._added.outbox, settings, guesses, end_tokens, cache)
        with naming(f"request {self._added.next_id}"):
            samples = intake.for_prompt(0, "prompt", prompt, intake.sampling(sampling), press)
        return self._added.add(samples)

    def step(self) -> list[Delta]:
        """Run one step, and return what the requests from `add_request` have gained since the last call.

        If a request fails, by its press, its `token_mask` or a lack of memory, it alone is aborted, and its
        error is raised here. After any exception, the next call returns this one's deltas too.
        """
        taken: dict[int, list[Delta]] = {}
        try:
            return self._added.step(taken)
        except BaseException:
            # No second interrupt can come before this call, since it is not written in Python.
            self._added.outbox.deltas.update(taken)
            raise

    def abort(self, id: int) -> None:
        """End a request, unless it has ended. The next `step` has its last delta, with the reason "abort"."""
        if checked_integer("LLM.abort", "id", id, 0, 2**63) >= self._added.next_id:
            refuse("LLM.abort", "id", "one that add_request has returned", id)
        self._added.abort(int(id))

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has yet to return the completion of any request."""
        return bool(self._added)

    def stats(self) -> Stats:
        """Counters of speed, cache use, prefix hits, preemptions and guesses, over all calls."""
        return self._core.stats()

    @overload
    def generate(
        self,
        prompts: str | Chat | Iterable[Prompt],
        sampling: Samplings = None,
        *,
        guesses: int | None = None,
        end_tokens: Sequence[int] | None = None,
        press: Presses = None,
        cache: CacheKind = "dynamic",
        progress: bool | None = None,
        stream: Literal[False] = False,
        **settings: Any,
    ) -> list[Completion]: ...
    @overload
    def generate(
        self,
        prompts: str | Chat | Iterable[Prompt],
        sampling: Samplings = None,
        *,
        guesses: int | None = None,
        end_tokens: Sequence[int] | None = None,
        press: Presses = None,
        cache: CacheKind = "dynamic",
        progress: bool | None = None,
        stream: Literal[True],
        **settings: Any,
    ) -> Iterator[Delta]: ...
    def generate(
        self,
        prompts: str | Chat | Iterable[Prompt],
        sampling: Samplings = None,
        *,
        guesses: int | None = None,
        end_tokens: Sequence[int] | None = None,
        press: Presses = None,
        cache: CacheKind = "dynamic",
        progress: bool | None = None,
        stream: bool = False,
        **settings: Any,
    ) -> list[Completion] | Iterator[Delta]:
        """Continue each prompt. Returns a Completion for each, or its `n`, in order.

        One that fails has the reason "abort" and its `error`. If all fail, the first error is raised.

        Args:
            prompts: Each is plain text, a list of token ids, or a list of chat messages. One string or one
                chat counts as a list of one.
            sampling: The settings of all prompts, or a list with those of each.
            guesses: The most tokens that are guessed in a step, by the draft or else from n-grams. They
                change no output. None is as many as pay with a draft, and 0 without one.
            end_tokens: Replaces the checkpoint's. With none, only a stop or the length ends a request.
            press: Compresses each prompt's cache after its prefill. One for all, or a list.
            cache: "quantized" keeps the cache at 4 bits a number.
            progress: Whether to show a bar. None shows one on a terminal, for a batch that takes long.
            stream: Return an iterator of each step's Delta instead. Steps run as it is consumed.
            **settings: Fields of Sampling, which apply to all prompts. For chats also `tools`,
                `enable_thinking`, `chat_template_kwargs`, `continue_final_message`, `add_generation_prompt`
                and `allow_special_tokens`.
        """
        caller = "LLM.generate"
        prompts = _as_list(caller, prompts)
        samplings, presses = (
            each(caller, "sampling", sampling, len(prompts)),
            each(caller, "press", press, len(prompts)),
        )
        intake, requests = (
            self._intake(Outbox(caller, "prompts[{}]"), settings, guesses, end_tokens, cache),
            [],
        )
        for index, prompt in enumerate(prompts):
            with naming(name := intake.outbox.name(index)):
                requests += intake.for_prompt(
                    index, name, prompt, intake.sampling(samplings[index]), presses[index]
                )
        if stream:
            return _calls.stream(self._core, requests)
        return _calls.completions(self._core, requests, progress)

    def answer(
        self,
        context: str,
        question: str | None = None,
        questions: Sequence[str] | None = None,
        answer_prefix: str = "",
        press: Presses = None,
        cache: CacheKind = "dynamic",
        max_new_tokens: int | None = None,
        *,
        max_context_length: int | None = None,
        enable_thinking: bool = False,
        seed: int | None = None,
        sampling: Samplings = None,
        guesses: int | None = None,
        end_tokens: Sequence[int] | None = None,
        progress: bool | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """Answer about a context, which is computed once. Returns {"answer"} or {"answers"}.

        The other arguments are those of `generate`. With `n` or logprobs, the result also has its
        "completions", and an answer is that of a question's first sample. If only some questions fail, their
        answers are None, and the result has "errors".

        Args:
            context: It and a question form one user message, with nothing between them.
            question: Without it and `questions`, there is one empty question.
            questions: Each is answered as if it were the only one.
            answer_prefix: The answer is made to start after this text, which is not returned.
            press: Compresses the context. The result then has "cache_bytes_before" and "cache_bytes_after",
                which are lists if there is a press for each question.
            max_new_tokens: None is 50, or that of `sampling`.
            max_context_length: A context of more tokens loses its end, with a warning. With None it is never
                cut, and one that passes the model's window with a question is refused.
            enable_thinking: Goes to the chat template.
            seed: Of the draws and, together with the context, of a random press.
        """
        caller = "LLM.answer"
        if question is not None and questions is not None:
            refuse(caller, "questions", "None, since 'question' is set", questions)
        if not isinstance(question, str | None):
            refuse(caller, "question", "a string", question, TypeError)
        texts = [question or ""] if questions is None else questions
        if (
            isinstance(texts, str)
            or not isinstance(texts, Sequence)
            or not all(isinstance(q, str) for q in texts)
        ):
            refuse(caller, "questions", "a list of strings", questions, TypeError)
        if max_new_tokens is None and sampling is None:
            max_new_tokens = _ANSWER_TOKENS
        settings |= _answer_settings(caller, max_new_tokens, seed, enable_thinking)
        intake = self._intake(Outbox(caller, "question {}"), settings, guesses, end_tokens, cache)
        samplings, presses = (
            each(caller, "sampling", sampling, len(texts)),
            each(caller, "press", press, len(texts)),
        )
        if isinstance(press, Press) and counts_steps(press) and len(texts) > 1:
            expected = f"one question, since {type(press).__name__} changes the context"
            refuse(caller, "questions", expected, len(texts))
        shared, asked = intake.prompts.context(caller, context, max_context_length), []
        for index, text in enumerate(texts):
            with naming(intake.outbox.name(index)):
                tokens = intake.prompts.question(caller, text, shared.suffix, answer_prefix)
                snapshot = checked_press(caller, "press", presses[index], intake.guesses)
                asked.append(Question(tokens, intake.sampling(samplings[index]), snapshot))
        sizes = None
        if any(presses):
            sizes = "first" if isinstance(press, Press) else "each"
        return joined(*ask(self._core, intake, shared, asked, progress), questions is not None, sizes)

    def compare(
        self,
        context: str,
        presses: Sequence[Press | None],
        question: str = "",
        answer_prefix: str = "",
        cache: CacheKind = "dynamic",
        max_new_tokens: int = _ANSWER_TOKENS,
        *,
        max_context_length: int | None = None,
        enable_thinking: bool = False,
        seed: int | None = None,
        kept_tokens: bool = False,
        divergence: bool = False,
        allow_special_tokens: bool = False,
        cache_salt: str | None = None,
    ) -> list[dict[str, Any]]:
        """What `answer` returns under each press, bytes included, from a single prefill.

        If only some presses fail, their results have the answer None and an "error".

        Args:
            kept_tokens: Adds "kept_tokens" under a press: bool [layers, KV heads, the context's tokens].
            divergence: Adds "kl_divergence", in nats: from the uncompressed model's next-token distribution
                to the compressed one's, on average over the uncompressed answer. It takes a second prefill.
        """
        caller = "LLM.compare"
        if not isinstance(presses, Sequence):
            refuse(caller, "presses", "a list of presses", presses, TypeError)
        snapshots = [checked_press(caller, "presses", press) for press in presses]
        if divergence and all(snapshots):
            snapshots.append(None)
        settings = _answer_settings(caller, max_new_tokens, seed, enable_thinking)
        settings |= {"allow_special_tokens": allow_special_tokens, "cache_salt": cache_salt}
        intake = self._intake(Outbox(caller, "presses[{}]"), settings, cache=cache)
        shared = intake.prompts.context(caller, context, max_context_length)
        tokens = intake.prompts.question(caller, question, shared.suffix, answer_prefix)
        sampling = intake.sampling(Sampling(kept_tokens=kept_tokens))
        if not presses:
            return []
        asked = [Question(tokens, sampling, press) for press in snapshots]
        results, completions = ask(self._core, intake, shared, asked, False)
        if all("error" in result for result in results[: len(presses)]):
            raise results[0]["error"]
        if divergence:
            forced = [one._replace(sampling=intake.sampling(None)) for one in asked]
            add_divergences(self._core, intake, shared, forced, results, completions)
        return results[: len(presses)]

    def logits(
        self,
        prompt: Prompt,
        press: Press | None = None,
        *,
        continuation: str | Sequence[int] = (),
        cache_salt: str | None = None,
    ) -> NDArray[np.float32]:
        """The next token's logits after each of the prompt's and the continuation's, as [tokens, vocabulary].

        As in `generate`, a press acts after the prompt's own attention. So it changes the continuation's
        rows, and the prompt's only under a blockwise prefill.
        """
        caller = "LLM.logits"
        if isinstance(continuation, str):
            continuation = self._prompts.encode(caller, "continuation", continuation)
        later = self._prompts.ids(caller, "continuation", continuation)
        if press is None:
            tokens = self._prompts.tokens(caller, "prompt", prompt)
            tokens = self._prompts.tokens(caller, "prompt", tokens + later)
            return self._core.between_steps(lambda: all_logits(self._model, tokens))
        intake = self._intake(Outbox(caller, "the prompt"), {})
        sampling, forced = Sampling(max_new_tokens=len(later), cache_salt=cache_salt), Forced(later, True)
        requests = intake.for_prompt(0, "prompt", prompt, sampling, press, forced)
        _calls.completions(self._core, requests)
        return requests[0].logits()

    def _digest(self) -> str:
        """It covers all that decides the answers: the loaded settings and weights, and the kind of device."""
        digest = hashlib.sha256(self._settings_digest + bytes([self._model.embeddings.place.is_gpu_place()]))
        for tensor in self._model.tensors():
            digest.update(tensor.numpy().data)
        return digest.hexdigest()

    def _intake(
        self,
        outbox: Outbox,
        settings: dict[str, Any],
        guesses: int | None = None,
        end_tokens: Sequence[int] | None = None,
        cache: CacheKind = None,
    ) -> Intake:
        return Intake(self._prompts, self._core.parts, outbox, settings, guesses, end_tokens, cache)


def _as_list(caller: str, prompts: Any) -> list[Prompt]:
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        forms = "'Hi', ['Hi', [1, 2]] or [{'role': 'user', 'content': 'Hi'}]"
        refuse(caller, "prompts", f"a string or a list of prompts, such as {forms}", prompts, TypeError)
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    is_chat = bool(listed) and all(isinstance(entry, Mapping) and "role" in entry for entry in listed)
    return [listed] if is_chat else listed


def _answer_settings(
    caller: str, max_new_tokens: int | None, seed: int | None, enable_thinking: bool
) -> dict[str, Any]:
    settings: dict[str, Any] = {"enable_thinking": bool(enable_thinking)}
    if max_new_tokens is not None:
        settings["max_new_tokens"] = checked_integer(caller, "max_new_tokens", max_new_tokens, 0)
    if seed is not None:
        settings["seed"] = checked_integer(caller, "seed", seed, -(2**63), 2**63 - 1)
    return settings
