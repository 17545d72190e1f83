"""A sequence's cache policy says how it is chunked, what blocks it needs and what it may share.

A need is never less than what the runner takes, so the scheduler's count keeps the pools within their limit.
"""

import enum
import sys
from dataclasses import dataclass

from fastdeploy_ops.cache._elastic import SlotSize
from fastdeploy_ops.cache._ledger import FULL_RESIDUAL
from fastdeploy_ops.engine._scheduler.layout import Blocks, Layout

# From this length on, a faster attention kernel saves a prompt more than a second read of the weights costs.
_LONG_PROMPT = 4096


class Route(enum.Enum):
    """The forward passes of a step, in the order in which they run."""

    ORDINARY = enum.auto()
    APART = enum.auto()
    OBSERVED = enum.auto()
    BY_LAYER = enum.auto()


@dataclass(eq=False, slots=True, kw_only=True)
class Progress:
    """How far a sequence has come.

    Attributes:
        length: Its tokens, including those that the device is still drawing or verifying.
        fed: The tokens that have gone through the model, or are on their way.
        size: What its slot held when `fed` was `measured_at`.
        shares_pages: It takes pages from the prefix cache, and leaves its own there.
    """

    prompt_length: int
    length: int
    fed: int = 0
    size: SlotSize = SlotSize()  # noqa: RUF009  It is immutable.
    measured_at: int = 0
    shares_pages: bool = False

    @property
    def unfed(self) -> int:
        return self.length - self.fed

    @property
    def room(self) -> int:
        return self.size.room - (self.fed - self.measured_at)

    @property
    def plain_tokens(self) -> int:
        return self.size.plain_tokens + (self.fed - self.measured_at)


@dataclass(frozen=True)
class CachePolicy:
    """This base class is the policy of the plain cache."""

    layout: Layout

    @property
    def shareable_tokens(self) -> int:
        """How many of its first tokens can come from the prefix cache."""
        return sys.maxsize

    def need_to_share(self, prompt_length: int) -> Blocks:
        """It uses the prefix cache only if this many blocks are free."""
        return Blocks()

    def copies(self, progress: Progress) -> Blocks:
        """What it will need to stop sharing."""
        return Blocks()

    def need_ahead(self, progress: Progress, cached: int) -> Blocks:
        """What it needs to feed all its tokens, once its first ones are cached."""
        return self.footprint(cached, progress.prompt_length, progress.length).plus(self.copies(progress))

    def stored(self, blocks: int) -> Blocks:
        """Put a count in the pool that holds its prompt."""
        return Blocks(plain=blocks)

    def inherited(self, context: Blocks) -> Blocks:
        """The blocks of its context that it never copies. Those are all but each head's last."""
        return Blocks(plain=max(context.plain - self.layout.page_blocks, 0))

    def need_to_fork(self) -> Blocks:
        """What it needs when it joins its context, besides the copies."""
        return Blocks()

    def footprint(self, cached: int, prompt_length: int, length: int) -> Blocks:
        """What it needs to reach a length, once its first tokens are cached."""
        return Blocks(plain=self.layout.blocks(length) - self.layout.blocks(cached))

    def need(self, progress: Progress, count: int) -> Blocks:
        """The most new blocks that it holds while it feeds its next tokens."""
        return Blocks(plain=self.layout.blocks(count - progress.room))

    def slack(self, progress: Progress) -> int:
        """How many tokens it can decode in the ordinary pass, without a need."""
        return progress.room

    def chunk(self, progress: Progress, budget: int, may_exceed: bool) -> int:
        """How many tokens it prefills next. 0 means that it waits for a step with a larger budget."""
        return min(progress.unfed, budget)

    def most_guesses(self, progress: Progress) -> int:
        return sys.maxsize

    def route(self, progress: Progress, count: int) -> tuple[Route, int]:
        """The pass that takes its next tokens, and of how many of them the observers see the inputs."""
        return Route.ORDINARY, 0

    def ends_sharing(self, progress: Progress, count: int) -> bool:
        """Whether its pages differ from those of the prefix cache after its next tokens."""
        return False


@dataclass(frozen=True)
class QuantizedPolicy(CachePolicy):
    """The 4-bit cache packs a slot's first step, and later a full residual. So the cuts change its codes."""

    @property
    def shareable_tokens(self) -> int:
        return 0

    def stored(self, blocks: int) -> Blocks:
        return Blocks(packed=blocks)

    def inherited(self, context: Blocks) -> Blocks:
        return Blocks(packed=max(context.packed - self.layout.page_blocks, 0))

    def footprint(self, cached: int, prompt_length: int, length: int) -> Blocks:
        layout = self.layout
        first_step = 0 if cached else prompt_length
        packed_first = cached + first_step
        # A question waits at full precision, however long it is.
        residual = min(length - packed_first, max(prompt_length - packed_first, FULL_RESIDUAL) + 1)
        packed = length if residual > FULL_RESIDUAL else packed_first
        return Blocks(
            max(layout.layer_blocks(first_step), layout.blocks(residual)),
            layout.blocks(packed) - layout.blocks(cached),
        )

    def need(self, progress: Progress, count: int) -> Blocks:
        layout = self.layout
        if not progress.fed:
            # Each layer's tokens are packed before the next layer has any.
            return Blocks(layout.layer_blocks(count), layout.blocks(count))
        packs = progress.plain_tokens >= FULL_RESIDUAL
        packed = layout.blocks(progress.plain_tokens + count) if packs else 0
        return Blocks(layout.blocks(count - progress.room), packed)

    def slack(self, progress: Progress) -> int:
        return min(progress.room, max(FULL_RESIDUAL - progress.plain_tokens, 0))

    def chunk(self, progress: Progress, budget: int, may_exceed: bool) -> int:
        if progress.fed < progress.prompt_length:
            return _whole(progress.prompt_length - progress.fed, budget, may_exceed)
        return min(progress.unfed, budget, self._longest_run(progress))

    def most_guesses(self, progress: Progress) -> int:
        return self._longest_run(progress) - 1

    def route(self, progress: Progress, count: int) -> tuple[Route, int]:
        # Beside packed tokens, a prompt would get the slower attention kernel.
        is_long_prompt = not progress.fed and count >= _LONG_PROMPT
        return (Route.APART if is_long_prompt else Route.ORDINARY), 0

    @staticmethod
    def _longest_run(progress: Progress) -> int:
        """The cache packs a run of this length just as it would pack single tokens."""
        return max(FULL_RESIDUAL - progress.plain_tokens, 1)


@dataclass(frozen=True, kw_only=True)
class PressedPolicy(CachePolicy):
    """The policy of a sequence on which a press acts.

    Attributes:
        storage: The plain or the 4-bit policy.
        pressed_tokens: The press acts once these are fed. With 0, it acts when the sequence joins a context.
        read_tokens: Of how many of the last of those it reads the inputs. None is all.
        passing_tokens: What it adds to each head, in one layer at a time.
        staying_tokens: What it adds for good.
        prefill_limit: It evicts between chunks, none of which may leave a head with more tokens than this.
    """

    storage: CachePolicy
    pressed_tokens: int
    read_tokens: int | None = None
    passing_tokens: int = 0
    staying_tokens: int = 0
    prefill_limit: int | None = None
    acts_while_decoding: bool = False

    @property
    def chunkable_tokens(self) -> int:
        """This many first tokens are prefilled like any others. The press needs the rest in one step."""
        if self.read_tokens is None or self.prefill_limit or isinstance(self.storage, QuantizedPolicy):
            return 0
        return max(self.pressed_tokens - max(self.read_tokens, 1), 0)

    @property
    def shareable_tokens(self) -> int:
        return self.chunkable_tokens

    def need_to_share(self, prompt_length: int) -> Blocks:
        return Blocks(plain=2 * self.layout.blocks(prompt_length)).plus(self._extra)

    def copies(self, progress: Progress) -> Blocks:
        # The press leaves shared pages as they are.
        return Blocks(plain=self.layout.blocks(self.pressed_tokens) if progress.shares_pages else 0)

    def stored(self, blocks: int) -> Blocks:
        return self.storage.stored(blocks)

    def inherited(self, context: Blocks) -> Blocks:
        return Blocks()

    def need_to_fork(self) -> Blocks:
        return self._extra

    def footprint(self, cached: int, prompt_length: int, length: int) -> Blocks:
        evicted = max(self.pressed_tokens - self.prefill_limit, 0) if self.prefill_limit else 0
        cached = max(cached - evicted, 0)
        prompt_length, length = prompt_length - evicted, length - evicted
        prompt = self.storage.footprint(cached, prompt_length, prompt_length).plus(self._extra)
        whole = self.storage.footprint(cached, prompt_length, length + self.staying_tokens)
        # Chunks after the first wait at full precision, in the 4-bit cache too.
        waiting = self.layout.blocks(min(prompt_length - cached, FULL_RESIDUAL)) if evicted else 0
        return Blocks(max(prompt.plain, whole.plain, waiting), max(prompt.packed, whole.packed))

    def need(self, progress: Progress, count: int) -> Blocks:
        need = self.storage.need(progress, count)
        if not self.ends_sharing(progress, count):
            return need
        return need.plus(self._extra).plus(self.copies(progress))

    def slack(self, progress: Progress) -> int:
        return 0 if self.acts_while_decoding else self.storage.slack(progress)

    def chunk(self, progress: Progress, budget: int, may_exceed: bool) -> int:
        if progress.fed >= self.pressed_tokens:
            if not self.acts_while_decoding:
                return self.storage.chunk(progress, budget, may_exceed)
            # The press counts steps, so a question is one, and so is each token that is computed again.
            return _whole(max(progress.prompt_length - progress.fed, 1), budget, may_exceed)
        piece = self.pressed_tokens - progress.fed
        if self.prefill_limit:
            piece = min(piece, max(self.prefill_limit - progress.size.tokens, 1))
            if not isinstance(self.storage, QuantizedPolicy):
                return min(piece, budget)
        if piece > budget and progress.fed < self.chunkable_tokens:
            return min(budget, self.chunkable_tokens - progress.fed)
        return _whole(piece, budget, may_exceed)

    def most_guesses(self, progress: Progress) -> int:
        return self.storage.most_guesses(progress)

    def route(self, progress: Progress, count: int) -> tuple[Route, int]:
        if progress.fed >= self.pressed_tokens:
            if self.acts_while_decoding:
                return Route.OBSERVED, count
            return self.storage.route(progress, count)
        if progress.fed + count <= self.chunkable_tokens:
            return Route.ORDINARY, 0
        if self.prefill_limit:
            return Route.OBSERVED, count
        if self.read_tokens is None:
            # The inputs of all layers would take more memory than the cache.
            return Route.BY_LAYER, count
        return Route.OBSERVED, min(self.read_tokens, count)

    def ends_sharing(self, progress: Progress, count: int) -> bool:
        return progress.fed < self.pressed_tokens <= progress.fed + count

    @property
    def _extra(self) -> Blocks:
        layout = self.layout
        return Blocks(plain=layout.layer_blocks(self.passing_tokens) + layout.blocks(self.staying_tokens))


def _whole(piece: int, budget: int, may_exceed: bool) -> int:
    return piece if piece <= budget or may_exceed else 0
