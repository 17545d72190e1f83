"""From a call's arguments to checked requests. Nothing here changes the engine, so it needs no turn."""

import contextlib
import dataclasses
import secrets
from collections import abc
from typing import Any, NamedTuple

from fastdeploy_ops._checks import check_keywords, checked_integer, refuse
from fastdeploy_ops.engine._compression.jobs import (
    Framing,
    PressJob,
    checked_press,
    counts_steps,
    evicted_in_prefill,
    policy_for,
)
from fastdeploy_ops.engine._core.outbox import Outbox
from fastdeploy_ops.engine._core.parts import Parts
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._sampling import Sampling
from fastdeploy_ops.engine._scheduler.pacing import MOST_ADAPTED_GUESSES
from fastdeploy_ops.engine._scheduler.plan import Report, Setup
from fastdeploy_ops.engine._scheduler.policies import CachePolicy, QuantizedPolicy
from fastdeploy_ops.engine._scheduler.prefix_cache import root_key
from fastdeploy_ops.engine._scheduler.sequence import Sequence
from fastdeploy_ops.engine._text import chat
from fastdeploy_ops.engine._text.prompts import Prompts

_MOST_GUESSES = 64
_SETTINGS = {field.name for field in dataclasses.fields(Sampling)}
# These never arrive among the settings, but a misspelling of them can.
_CALL_KEYWORDS = "guesses", "end_tokens", "press", "cache"


class Forced(NamedTuple):
    """The tokens that a request is fed as if it had drawn them. It draws none, and keeps its logits.

    Attributes:
        with_prompt: It keeps the logits after every token of the prompt, and not only after the last.
    """

    output: list[int]
    with_prompt: bool = False


class Tokenised(NamedTuple):
    """What the samples of one prompt or question have in common.

    Attributes:
        argument: The name under which a refusal speaks of it.
        tokens: They start with the context's.
    """

    index: int  # type: ignore[assignment]
    argument: str
    tokens: list[int]
    sampling: Sampling
    forced: Forced | None = None


def each(caller: str, argument: str, given: Any, count: int) -> list[Any]:
    """Return a list with a value for each request, from one value for all or from such a list."""
    if isinstance(given, str) or not isinstance(given, abc.Sequence):
        return [given] * count
    if len(given) != count:
        refuse(caller, argument, f"one for all, or a list of {count}", f"a list of {len(given)}")
    return list(given)


@contextlib.contextmanager
def naming(argument: str) -> abc.Iterator[None]:
    """Make a refusal say which of a call's requests it is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError) and f"'{argument}'" not in str(error):
            error.args = (f"{error}, for {argument}",)
        raise


class Intake:
    """It holds the options that all of a call's requests share."""

    def __init__(
        self,
        prompts: Prompts,
        parts: Parts,
        outbox: Outbox,
        settings: abc.Mapping[str, Any],
        guesses: int | None = None,
        end_tokens: abc.Iterable[int] | None = None,
        cache: str | None = None,
    ) -> None:
        self.caller = caller = outbox.caller
        check_keywords(caller, settings, {*_SETTINGS, *chat.KEYWORDS, *_CALL_KEYWORDS}, "a field of Sampling")
        self.outbox, self._parts = outbox, parts
        self.prompts = dataclasses.replace(prompts, chat=chat.chat_options(caller, settings, prompts.text))
        self._settings = {name: settings[name] for name in settings.keys() & _SETTINGS}
        self.guesses = 0 if guesses is None else checked_integer(caller, "guesses", guesses, 0, _MOST_GUESSES)
        self._adapts_guesses = guesses is None and parts.draft is not None
        ends = prompts.end_tokens if end_tokens is None else prompts.ids(caller, "end_tokens", end_tokens)
        self._end_tokens = frozenset(ends)
        if cache not in ("dynamic", "quantized", None):
            refuse(caller, "cache", "'dynamic' or 'quantized'", cache)
        self._is_quantized = cache == "quantized"
        if self._is_quantized and not parts.layout.packed_block_bytes:
            expected = f"'dynamic', since heads of {prompts.config.head_size} are no multiple of 64"
            refuse(caller, "cache", expected, cache)
        self._storage = (QuantizedPolicy if self._is_quantized else CachePolicy)(parts.layout)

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
        self,
        index: int,
        argument: str,
        given: Any,
        sampling: Sampling,
        press: Any,
        forced: Forced | None = None,
    ) -> list[Request]:
        """Return a request for each sample of a prompt that follows no context."""
        press, question = checked_press(self.caller, "press", press, self.guesses), 0
        if press and press.reads_question:
            tokens, question = self.prompts.with_question(
                self.caller, argument, given, press.question_delimiter
            )
        else:
            tokens = self.prompts.tokens(self.caller, argument, given)
        prompt, requests = Tokenised(index, argument, tokens, sampling, forced), []
        framing = Framing(self.prompts.opening(given, tokens) if press else 0)
        for sample, seed in enumerate(seeds_of(sampling)):
            job = PressJob(press, tokens, framing, seed, question, sampling.kept_tokens) if press else None
            requests.append(self.request(prompt, sample, seed, job))
        return requests

    def context(self, tokens: list[int], samplings: abc.Iterable[Sampling], job: PressJob | None) -> Sequence:
        """Return a sequence that requests with these settings can follow."""
        policy = self._policy(job)
        self._check_room("context", policy, None, len(tokens), len(tokens))
        return Sequence(
            tokens=tokens,
            prompt_length=len(tokens),
            length=len(tokens),
            end=None,
            policy=policy,
            setup=Setup(Sampling(), is_quantized=self._is_quantized, observer_job=job),
            root_key=root_key(sampling.cache_salt for sampling in samplings),
        )

    def request(
        self, prompt: Tokenised, sample: int, seed: int, job: PressJob | None, context: Sequence | None = None
    ) -> Request:
        sampling, forced, prompt_length = prompt.sampling, prompt.forced, len(prompt.tokens)
        policy = self._policy(job)
        tokens, end = list(prompt.tokens), prompt_length + self._most_output(prompt, policy, job, context)
        cached = context.length if context else 0
        unscored = range(0) if sampling.prompt_logprobs is None else range(cached, prompt_length - 1)
        if forced:
            if prompt_length + len(forced.output) > end:
                expected = f"at most {end - prompt_length:,} tokens after this prompt"
                refuse(self.caller, "continuation", expected, len(forced.output))
            tokens += forced.output
            end = len(tokens)
            unscored = range(0 if forced.with_prompt else prompt_length - 1, end)
        sequence = Sequence(
            tokens=tokens,
            prompt_length=prompt_length,
            length=len(tokens),
            end=end,
            policy=policy,
            setup=self._setup(prompt, seed, job),
            root_key=root_key([sampling.cache_salt]),
            context=context,
            unscored=unscored,
        )
        layout = self._parts.layout
        size = layout.bytes(self._storage.stored(layout.blocks(cached or prompt_length)))
        report = Report(cache_bytes=(size, size))
        return Request(
            sequence, sampling, self.prompts.text.pieces, self.outbox, prompt.index, sample, report
        )

    def _policy(self, job: PressJob | None) -> CachePolicy:
        return policy_for(job, self._storage, self._parts.trial_context) if job else self._storage

    def _setup(self, prompt: Tokenised, seed: int, job: PressJob | None) -> Setup:
        sampling, is_masked = prompt.sampling, prompt.sampling.token_mask is not None
        adapts_guesses = self._adapts_guesses and not (job and counts_steps(job.press))
        return Setup(
            dataclasses.replace(sampling, token_mask=None) if is_masked else sampling,
            seed,
            self._end_tokens,
            is_masked,
            MOST_ADAPTED_GUESSES if adapts_guesses else self.guesses,
            adapts_guesses,
            self._is_quantized,
            keeps_logits=prompt.forced is not None,
            observer_job=job,
        )

    def _most_output(
        self, prompt: Tokenised, policy: CachePolicy, job: PressJob | None, context: Sequence | None
    ) -> int:
        """Return the most tokens that it may draw, and refuse a request that cannot fit even alone."""
        length, parts = len(prompt.tokens), self._parts
        window = self.prompts.config.rope.window
        if length > window:
            refuse(self.caller, prompt.argument, f"at most {window:,} tokens with its question", length)
        # The last token that it draws is never fed.
        output = min(prompt.sampling.max_new_tokens, window + 1 - length)
        if not parts.max_cache_tokens:
            spare = self._check_room(prompt.argument, policy, context, length, length)
            page_bytes = parts.layout.bytes(self._storage.stored(parts.layout.page_blocks))
            page_tokens = parts.layout.page_tokens
            return min(output, spare // page_bytes * page_tokens + -length % page_tokens + 1)
        held = length - _evicted(context.setup.observer_job if context else job)
        if held + output > parts.max_cache_tokens:
            expected = f"at most max_cache_tokens = {parts.max_cache_tokens:,} tokens with its output"
            refuse(self.caller, prompt.argument, expected, held + output)
        self._check_room(prompt.argument, policy, context, length, length + max(output - 1, 0))
        return output

    def _check_room(
        self, argument: str, policy: CachePolicy, context: Sequence | None, prompt_length: int, length: int
    ) -> int:
        """Return the bytes that the cache has left beside a sequence of this length."""
        layout, most = self._parts.layout, self._parts.budget.most_bytes
        evicted = _evicted(context.setup.observer_job) if context else 0
        cached = context.length - evicted if context else 0
        blocks = policy.footprint(cached, prompt_length - evicted, length - evicted)
        needed = layout.bytes(blocks.plus(self._storage.stored(layout.blocks(cached))))
        if needed > most:
            token_bytes = layout.page_blocks * layout.plain_block_bytes // layout.page_tokens
            is_given = layout.blocks(self._parts.max_cache_tokens or 0) * layout.plain_block_bytes == most
            limit = "max_cache_tokens" if is_given else "the GPU's memory"
            raise ValueError(
                f"{self.caller}: argument '{argument}': expected a request within {limit}, which is "
                f"{most // token_bytes:,} tokens at full precision, got one that needs the room of "
                f"{-(-needed // token_bytes):,}"
            )
        return most - needed


def _evicted(job: object) -> int:
    return evicted_in_prefill(job.press, len(job.tokens)) if isinstance(job, PressJob) else 0


def seeds_of(sampling: Sampling) -> list[int]:
    first = sampling.seed
    if first is None:
        first = secrets.randbits(62) if sampling.temperature else 0
    return [(int(first) + sample + 2**63) % 2**64 - 2**63 for sample in range(sampling.n)]
