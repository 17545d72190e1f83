"""From a call's arguments to checked requests. Nothing here changes the engine."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fastdeploy_ops._checks import check_keywords, checked_integer, refuse
from fastdeploy_ops.engine._core import Core
from fastdeploy_ops.engine._pressing import Framing, Pressing, check_press
from fastdeploy_ops.engine._request import Outbox, Request
from fastdeploy_ops.engine._sampling import Sampling
from fastdeploy_ops.engine._text import chat as _chat
from fastdeploy_ops.engine._text.prompts import Prompts

_MOST_GUESSES = 64
_SETTINGS = {field.name for field in dataclasses.fields(Sampling)}
# These never arrive among the settings, but a misspelling of them can.
_CALL_KEYWORDS = "guesses", "end_tokens", "press", "cache"


def each(caller: str, argument: str, given: Any, count: int) -> list[Any]:
    """From one value for all, or a list with one for each."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        refuse(caller, argument, f"one for all, or a list of {count}", f"a list of {len(given)}")
    return list(given)


@contextlib.contextmanager
def naming(argument: str) -> Iterator[None]:
    """Make a refusal say which of a call's requests it is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError) and f"'{argument}'" not in str(error):
            error.args = (f"{error}, for {argument}",)
        raise


class Intake:
    """The options that all of a call's requests share."""

    def __init__(
        self,
        caller: str,
        prompts: Prompts,
        core: Core,
        outbox: Outbox,
        guesses: int,
        end_tokens: Iterable[int] | None,
        cache: str | None,
        settings: Mapping[str, Any],
    ) -> None:
        check_keywords(
            caller, settings, {*_SETTINGS, *_chat.KEYWORDS, *_CALL_KEYWORDS}, "a field of Sampling"
        )
        self.caller, self.outbox, self._core = caller, outbox, core
        self.prompts = dataclasses.replace(prompts, chat=_chat.chat_options(caller, settings, prompts.text))
        self._settings = {name: settings[name] for name in settings.keys() & _SETTINGS}
        self.guesses = checked_integer(caller, "guesses", guesses, 0, _MOST_GUESSES)
        ends = prompts.end_tokens if end_tokens is None else prompts.ids(caller, "end_tokens", end_tokens)
        self._end_tokens = frozenset(ends)
        if cache not in ("dynamic", "quantized", None):
            refuse(caller, "cache", "'dynamic' or 'quantized'", cache)
        self._is_quantized = cache == "quantized"
        if self._is_quantized and not core.runner.cache.packed_ledger:
            expected = f"'dynamic', since heads of {prompts.config.head_size} are no multiple of 64"
            refuse(caller, "cache", expected, cache)

    def sampling(self, given: Any) -> Sampling:
        if not isinstance(given, Sampling | None):
            refuse(self.caller, "sampling", "a Sampling or None", given)
        sampling = dataclasses.replace(given, **self._settings) if given else Sampling(**self._settings)
        self.prompts.ids(self.caller, "banned_tokens", sampling.banned_tokens)
        self.prompts.ids(self.caller, "logit_bias", sampling.logit_bias or ())
        for stop in sampling.stop:
            self.prompts.check_stop(self.caller, stop)
        return sampling

    def for_prompt(
        self, index: int, argument: str, prompt: Any, sampling: Sampling, press: Any
    ) -> list[Request]:
        check_press(self.caller, "press", press, self.guesses)
        if press and press.reads_question:
            tokens, question = self.prompts.with_question(
                self.caller, argument, prompt, press.question_delimiter
            )
        else:
            tokens, question = self.prompts.tokens(self.caller, argument, prompt), 0
        room = self.prompts.config.rope.window + 1 - len(tokens)
        limit = self.limit(argument, len(tokens) - never_held(press, len(tokens)), sampling, room)
        framing, requests = Framing(self.prompts.text.encode), []
        for sample, seed in enumerate(seeds_of(sampling)):
            fields = {}
            if press:
                fields = self.pressing(
                    press, tokens, framing, seed, sampling.kept_tokens, question
                ).request_fields()
            requests.append(self.request(tokens, index, sample, seed, sampling, limit, **fields))
        return requests

    def limit(self, argument: str, tokens: int, sampling: Sampling, room: int) -> int:
        """The most output that a prompt gets, if the cache holds this many of its tokens."""
        limit, most = min(sampling.max_new_tokens, room), self._core.limits.max_cache_tokens
        if most and tokens + limit > most:
            expected = f"at most max_cache_tokens = {most:,} tokens with its output"
            refuse(self.caller, argument, expected, tokens + limit)
        if tokens > (fitting := self._core.runner.cache.most_tokens(self._is_quantized)):
            refuse(self.caller, argument, f"at most the {fitting:,} tokens that the GPU has room for", tokens)
        return min(limit, fitting + 1 - tokens)

    def pressing(
        self,
        press: Any,
        tokens: list[int],
        framing: Framing,
        seed: int,
        reports_kept: bool,
        question_tokens: int = 0,
    ) -> Pressing:
        pressing = Pressing(press, tokens, framing, seed, question_tokens)
        pressing.reports_kept = reports_kept
        with self._core.lock:
            pressing.check(self._core.runner)
        return pressing

    def context(self, tokens: list[int], **fields: Any) -> Request:
        return self.request(tokens, 0, 0, 0, Sampling(), 0, is_context=True, most_guesses=0, **fields)

    def request(
        self,
        tokens: list[int],
        index: int,
        sample: int,
        seed: int,
        sampling: Sampling,
        limit: int,
        **fields: Any,
    ) -> Request:
        size = self._core.runner.cache.prompt_bytes(len(tokens), self._is_quantized)
        return Request(
            list(tokens),
            self.prompts.text.pieces,
            self.outbox,
            index=index,
            sample=sample,
            sampling=sampling,
            seed=seed,
            limit=limit,
            end_tokens=self._end_tokens,
            is_quantized=self._is_quantized,
            **{"most_guesses": self.guesses, "cache_bytes": (size, size), **fields},
        )


def never_held(press: Any, tokens: int) -> int:
    """How many fewer tokens than a prefill's the cache must have room for."""
    limit = press.prefill_limit(tokens) if press else None
    return 0 if limit is None else max(tokens - limit, 0)


def seeds_of(sampling: Sampling) -> list[int]:
    first = sampling.seed
    if first is None:
        first = secrets.randbits(62) if sampling.temperature else 0
    return [(int(first) + sample + 2**63) % 2**64 - 2**63 for sample in range(sampling.n)]
