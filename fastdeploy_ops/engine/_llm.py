"""The engine's public face: prompts in, text out."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._library import library
from fastdeploy_ops.engine._batch import run_batch
from fastdeploy_ops.engine._checkpoint import Checkpoint
from fastdeploy_ops.engine._config import Config
from fastdeploy_ops.engine._model import Model
from fastdeploy_ops.engine._pressing import Framing
from fastdeploy_ops.engine._request import Completion, Delta, Request, Sampling
from fastdeploy_ops.engine._runner import Runner, blocks_for
from fastdeploy_ops.engine._sizes import Limits
from fastdeploy_ops.engine._text import Chat, Text
from fastdeploy_ops.presses import ModelInfo, Press

Prompt = str | Sequence[int] | Chat
_MOST_GUESSES = 64


class LLM:
    """A Llama, Qwen2 or Qwen3 model on Paddle's current device.

    Args:
        model: A Hugging Face name, or a folder with config.json and safetensors weights.
        dtype: "float32" on the CPU. On a GPU "bfloat16" or "float16", by default the checkpoint's.
        max_batch: The most requests that run at once.
        max_cache_tokens: The most tokens that running requests may come to hold. None makes room for all.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        max_batch: int = 32,
        max_cache_tokens: int | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            refuse("LLM", "model", "a Hugging Face name or a folder", model, TypeError)
        if max_cache_tokens is not None:
            max_cache_tokens = checked_integer("LLM", "max_cache_tokens", max_cache_tokens, 1)
        self._limits = Limits(checked_integer("LLM", "max_batch", max_batch, 1), max_cache_tokens)
        on_cpu = paddle.get_device() == "cpu"
        dtypes = ["float32"] if on_cpu else ["bfloat16", "float16"]
        if dtype not in (None, *dtypes):
            refuse("LLM", "dtype", f"{' or '.join(dtypes)} on {paddle.get_device()}", dtype)
        if not on_cpu:
            _check_paddles_kernels()

        checkpoint = Checkpoint(model)
        self._config, self._text = Config(checkpoint), Text(checkpoint)
        stored = self._config.stored_dtype
        self._model = Model(
            self._config,
            checkpoint.weights(),
            dtype or (stored if stored in dtypes else dtypes[0]),
            checkpoint.name,
        )
        if on_cpu:
            # Importing Paddle limits its matrix products to one thread.
            paddle.base.core.set_num_threads(library().thread_limit())
            library().share_threads_with_paddle()

    @property
    def has_chat_template(self) -> bool:
        return self._text.has_template

    @property
    def info(self) -> ModelInfo:
        """What presses know of the model."""
        return self._model.info

    def encode(self, text: str) -> list[int]:
        """The text's token ids, with no special token added."""
        if not isinstance(text, str):
            refuse("LLM.encode", "text", "a string", text, TypeError)
        return self._text.encode(text)

    @overload
    def generate(
        self,
        prompts: str | Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        guesses: int = 0,
        end_tokens: Sequence[int] | None = None,
        press: Press | None = None,
        stream: Literal[False] = False,
        **settings: Any,
    ) -> list[Completion]: ...
    @overload
    def generate(
        self,
        prompts: str | Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        guesses: int = 0,
        end_tokens: Sequence[int] | None = None,
        press: Press | None = None,
        stream: Literal[True],
        **settings: Any,
    ) -> Iterator[Delta]: ...
    def generate(
        self,
        prompts: str | Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        guesses: int = 0,
        end_tokens: Sequence[int] | None = None,
        press: Press | None = None,
        stream: bool = False,
        **settings: Any,
    ) -> list[Completion] | Iterator[Delta]:
        """Continue each prompt. Returns a Completion for each, in order.

        Args:
            prompts: Each is plain text, a list of token ids, or a list of chat messages. One string counts
                as a list of one.
            sampling: The settings of all prompts, or a list with those of each.
            guesses: The most tokens that n-gram speculation guesses in a step. They change no output.
            end_tokens: Replaces the checkpoint's. With none, only a stop or the length ends a request.
            press: Compresses each prompt's cache after its prefill.
            stream: Return an iterator of each step's Delta instead. Steps run as it is consumed.
            **settings: Fields of Sampling, which apply to all prompts.
        """
        caller = "LLM.generate"
        if not isinstance(prompts, Iterable):
            refuse(caller, "prompts", "a string or a list of prompts", prompts, TypeError)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        samplings = (
            sampling
            if isinstance(sampling, Sequence)
            else [Sampling() if sampling is None else sampling] * len(prompts)
        )
        if len(samplings) != len(prompts) or not all(isinstance(one, Sampling) for one in samplings):
            refuse(caller, "sampling", f"a Sampling, or a list of {len(prompts)}", sampling)
        if unknown := settings.keys() - {field.name for field in dataclasses.fields(Sampling)}:
            refuse(caller, min(unknown), "a field of Sampling", "an unknown keyword", TypeError)
        guesses = checked_integer(caller, "guesses", guesses, 0, _MOST_GUESSES)
        if _watches_steps(caller, "press", press) and guesses:
            refuse(caller, "guesses", "0, since DecodingPress counts steps", guesses)
        ends = self._config.end_tokens if end_tokens is None else self._ids(caller, "end_tokens", end_tokens)

        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, samplings, strict=True)):
            tokens = self._tokens(caller, f"prompts[{index}]", prompt)
            room = self._config.rope.window + 1 - len(tokens)
            own = dataclasses.replace(own, **settings)
            own = dataclasses.replace(own, stop=[self._findable(stop) for stop in own.stop])
            request = Request(index, tokens, own, room, self._text.decode, press)
            self._check_cache_room(caller, f"prompts[{index}]", len(tokens) + request.limit)
            requests.append(request)
        deltas = run_batch(self._model, requests, self._limits, ends, Framing(self._text.encode), guesses)
        return deltas if stream else _completions(deltas)

    def answer(
        self,
        context: str,
        question: str | None = None,
        questions: Sequence[str] | None = None,
        answer_prefix: str = "",
        press: Press | None = None,
        cache: Literal["dynamic", "quantized"] | None = "dynamic",
        max_new_tokens: int = 50,
        *,
        max_context_length: int | None = None,
        enable_thinking: bool = False,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Answer greedily about a context, which is computed once. Returns {"answer"} or {"answers"}.

        Args:
            context: It and a question form one user message, with nothing between them.
            question: Without it and `questions`, there is one empty question.
            questions: Each is answered as if it were the only one.
            answer_prefix: The answer is made to start after this text, which is not returned.
            press: Compresses the context. The result then has "cache_bytes_before" and "cache_bytes_after".
            cache: "quantized" keeps the context at 4 bits a number.
            max_context_length: In tokens. A longer context loses its end, with a warning.
            enable_thinking: Goes to the chat template.
            seed: Of a random press, together with the context.
        """
        caller = "LLM.answer"
        if question is not None and questions is not None:
            refuse(caller, "questions", "None, since 'question' is set", questions)
        if not isinstance(question, str | None):
            refuse(caller, "question", "a string", question, TypeError)
        asked = [question or ""] if questions is None else questions
        if (
            isinstance(asked, str)
            or not isinstance(asked, Sequence)
            or not all(isinstance(q, str) for q in asked)
        ):
            refuse(caller, "questions", "a list of strings", questions, TypeError)
        if _watches_steps(caller, "press", press) and len(asked) > 1:
            refuse(caller, "questions", "one question, since DecodingPress changes the context", len(asked))
        jobs = [(text, press) for text in asked]
        results = self._ask(
            caller,
            context,
            jobs,
            answer_prefix,
            cache,
            max_new_tokens,
            max_context_length,
            enable_thinking,
            seed,
        )
        answers = [result.pop("answer") for result in results]
        sizes = results[0] if press and results else {}
        return ({"answer": answers[0]} if questions is None else {"answers": answers}) | sizes

    def compare(
        self,
        context: str,
        presses: Sequence[Press | None],
        question: str = "",
        answer_prefix: str = "",
        cache: Literal["dynamic", "quantized"] | None = "dynamic",
        max_new_tokens: int = 50,
        *,
        max_context_length: int | None = None,
        enable_thinking: bool = False,
        seed: int | None = None,
    ) -> list[dict[str, Any]]:
        """What `answer` returns under each press, bytes included, from a single prefill."""
        caller = "LLM.compare"
        if not isinstance(presses, Sequence):
            refuse(caller, "presses", "a list of presses", presses, TypeError)
        for press in presses:
            _watches_steps(caller, "presses", press)
        if not isinstance(question, str):
            refuse(caller, "question", "a string", question, TypeError)
        # Requests with the same press object would share its state.
        jobs = [
            (question, copy.copy(press) if i and press is presses[0] else press)
            for i, press in enumerate(presses)
        ]
        return self._ask(
            caller,
            context,
            jobs,
            answer_prefix,
            cache,
            max_new_tokens,
            max_context_length,
            enable_thinking,
            seed,
        )

    def _ask(
        self,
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
        if cache == "quantized" and self._config.head_size % 64:
            refuse(
                caller,
                "cache",
                f"'dynamic', since heads of {self._config.head_size} are no multiple of 64",
                cache,
            )
        limit = checked_integer(caller, "max_new_tokens", max_new_tokens, 0)
        seed = checked_integer(caller, "seed", 0 if seed is None else seed, -(2**63), 2**63 - 1)
        # A press runs even for no tokens, to report its bytes.
        sampling = Sampling(max_new_tokens=max(limit, int(any(press for _, press in jobs))), seed=seed)

        opening, suffix = self._text.around_question(context, enable_thinking=enable_thinking)
        shared = self._ids(caller, "context", self._text.encode(opening))
        longest = self._longest_context(caller, max_context_length)
        if len(shared) > longest:
            warnings.warn(f"The context is cut from {len(shared):,} to {longest:,} tokens.", stacklevel=3)
            shared = shared[:longest]
        requests = []
        for index, (text, press) in enumerate(jobs):
            tokens = self._tokens(caller, "question", self._text.encode(text + suffix + answer_prefix))
            requests.append(
                Request(index, tokens, sampling, self._config.rope.window, self._text.decode, press)
            )
            self._check_cache_room(caller, "context", len(shared) + len(tokens) + requests[-1].limit)
        before = self._text.around_question("", enable_thinking=enable_thinking)[0]
        framing = Framing(self._text.encode, len(self._text.encode(before)), suffix)
        ends, quantized = self._config.end_tokens, cache == "quantized"
        return [
            {
                "answer": self._text.decode(done.tokens[:limit]),
                "cache_bytes_before": done.cache_bytes_before,
                "cache_bytes_after": done.cache_bytes_after,
            }
            for done in _completions(
                run_batch(self._model, requests, self._limits, ends, framing, 0, shared, quantized)
            )
        ]

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The next token's logits after each token of the prompt, as [tokens, vocabulary]."""
        tokens = self._tokens("LLM.logits", "prompt", prompt)
        blocks = self._config.layers * self._config.kv_heads * blocks_for(len(tokens))
        runner = Runner(self._model, 1, len(tokens), blocks)
        logits = runner.feed(paddle.to_tensor(tokens, "int64"), [len(tokens)], lambda rows: rows)
        return logits.astype("float32").numpy()

    def _tokens(self, caller: str, argument: str, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._text.encode(prompt, add_special_tokens=True)
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            if not all(
                isinstance(message, Mapping) and {"role", "content"} <= {*message} for message in prompt
            ):
                refuse(caller, argument, "messages that each have a role and content", prompt)
            prompt = self._text.encode(self._text.render(prompt))
        elif not isinstance(prompt, list | tuple | range | np.ndarray):
            refuse(caller, argument, "text, a list of token ids or a list of messages", prompt, TypeError)
        if not 0 < len(prompt) <= self._config.rope.window:
            refuse(caller, argument, f"1 to {self._config.rope.window:,} tokens", len(prompt))
        return self._ids(caller, argument, prompt)

    def _findable(self, stop: str | Sequence[int]) -> str | Sequence[int]:
        """Special tokens never show in the text, so a string with one stops by its ids."""
        if not isinstance(stop, str):
            return self._ids("LLM.generate", "stop", stop)
        tokens = self._text.encode(stop)
        return tokens if self._text.special_ids.intersection(tokens) else stop

    def _ids(self, caller: str, argument: str, ids: Iterable[int]) -> list[int]:
        if not isinstance(ids, Iterable):
            refuse(caller, argument, "a list of token ids", ids, TypeError)
        return [checked_integer(caller, argument, token, 0, self._config.vocab - 1) for token in ids]

    def _longest_context(self, caller: str, given: int | None) -> int:
        if given is not None:
            return checked_integer(caller, "max_context_length", given, 1)
        # Tokenizers without a limit store a huge number.
        stated = self._text.longest
        return stated if isinstance(stated, int) and 0 < stated < 2**29 else self._config.rope.window

    def _check_cache_room(self, caller: str, argument: str, tokens: int) -> None:
        if (most := self._limits.cache_tokens) and tokens > most:
            refuse(caller, argument, f"at most max_cache_tokens = {most:,} tokens with its output", tokens)


def _watches_steps(caller: str, argument: str, press: Any) -> bool:
    if not isinstance(press, Press | None):
        refuse(caller, argument, "a press from fastdeploy_ops.presses, or None", press, TypeError)
    return press is not None and press._any("_watches_steps")


def _completions(deltas: Iterator[Delta]) -> list[Completion]:
    finished = {delta.index: delta.completion for delta in deltas if delta.completion}
    return [finished[index] for index in sorted(finished)]


def _check_paddles_kernels() -> None:
    """A Paddle without code for this GPU computes garbage and reports nothing."""
    if (paddle.to_tensor([3.0, 5.0]) * 7).tolist() != [21, 35]:
        expected = "a device that this Paddle has kernels for (install another Paddle, or use the CPU)"
        raise ValueError(f"LLM: expected {expected}, got {paddle.get_device()}")
