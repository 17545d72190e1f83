"""The engine's public face: prompts in, text out."""

import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, overload

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._library import library
from fastdeploy_ops.engine._batch import run_batch
from fastdeploy_ops.engine._checkpoint import Checkpoint
from fastdeploy_ops.engine._config import Config
from fastdeploy_ops.engine._models.layers import to_float32
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._pressing import Framing
from fastdeploy_ops.engine._prompts import Prompts
from fastdeploy_ops.engine._questions import ask
from fastdeploy_ops.engine._request import Completion, Delta, Request, Sampling, completions
from fastdeploy_ops.engine._runner import Runner, blocks_for
from fastdeploy_ops.engine._sizes import Limits
from fastdeploy_ops.engine._text import Chat, Text
from fastdeploy_ops.presses import ModelInfo, Press

Prompt = str | Sequence[int] | Chat
_MOST_GUESSES = 64


class LLM:
    """A Llama, Qwen2, Qwen3 or ERNIE 4.5 model on Paddle's current device.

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

        checkpoint = Checkpoint(model)
        self._config, self._text = Config(checkpoint, on_gpu=not on_cpu), Text(checkpoint)
        self._prompts = Prompts(self._config, self._text, self._limits)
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
        ends = (
            self._config.end_tokens
            if end_tokens is None
            else self._prompts.ids(caller, "end_tokens", end_tokens)
        )

        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, samplings, strict=True)):
            tokens = self._prompts.tokens(caller, f"prompts[{index}]", prompt)
            room = self._config.rope.window + 1 - len(tokens)
            own = dataclasses.replace(own, **settings)
            own = dataclasses.replace(own, stop=[self._prompts.findable(stop) for stop in own.stop])
            request = Request(index, tokens, own, room, self._text.decode, press)
            self._prompts.check_cache_room(caller, f"prompts[{index}]", len(tokens) + request.limit)
            requests.append(request)
        deltas = run_batch(self._model, requests, self._limits, ends, Framing(self._text.encode), guesses)
        return deltas if stream else completions(deltas)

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
        results = ask(
            self._model,
            self._prompts,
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
        # One press object for all would compress once, and every request would continue from that state.
        jobs = [
            (question, copy.copy(press) if i and press is presses[0] else press)
            for i, press in enumerate(presses)
        ]
        return ask(
            self._model,
            self._prompts,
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

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The next token's logits after each token of the prompt, as [tokens, vocabulary]."""
        tokens = self._prompts.tokens("LLM.logits", "prompt", prompt)
        blocks = self._config.layers * self._config.kv_heads * blocks_for(len(tokens))
        runner = Runner(self._model, 1, len(tokens), blocks)
        logits = runner.feed(paddle.to_tensor(tokens, "int64"), [len(tokens)], lambda rows: rows)
        return to_float32(logits)


def _watches_steps(caller: str, argument: str, press: Any) -> bool:
    if not isinstance(press, Press | None):
        refuse(caller, argument, "a press from fastdeploy_ops.presses, or None", press, TypeError)
    return press is not None and press._any("_watches_steps")
