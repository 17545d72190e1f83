"""The scheduler's view of the cache: what a request needs, whether that fits, and what it can reuse."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.cache._ledger import FULL_RESIDUAL, Ledger
from fastdeploy_ops.engine._prefix_cache import CachedPage, PrefixCache, extend_keys
from fastdeploy_ops.engine._request import Request


@dataclass
class Budget:
    """The most blocks of each pool. Past `kept` full-precision ones, idle pages make way for new ones."""

    plain: int
    packed: int
    kept: int


class Need(NamedTuple):
    plain: int = 0
    packed: int = 0

    def plus(self, other: "Need") -> "Need":
        return Need(self.plain + other.plain, self.packed + other.packed)


class BlockManager:
    def __init__(self, plain: Ledger, packed: Ledger | None, budget: Budget, caches_prefixes: bool) -> None:
        self._plain, self._packed, self._budget = plain, packed, budget
        self._page_tokens, self._page_blocks = plain.block_size, plain.page_blocks
        self._caches_prefixes = caches_prefixes
        self._prefixes = PrefixCache(plain.blocks)
        # Blocks that the planned step will take as it runs.
        self._promised = Need()

    @property
    def idle_blocks(self) -> int:
        return self._prefixes.idle_pages * self._page_blocks

    def start_step(self) -> list[int]:
        """Return how many tokens each slot can add without a new block."""
        self._promised = Need()
        slack: list[int] = self._plain.slack.tolist()
        return slack

    def can_admit(self, request: Request, prefilling: Iterable[Request]) -> bool:
        """Whether all its tokens fit beside those of the prompts that have yet to be fed."""
        self._decide_sharing(request)
        hits = self._hits(request)
        need = self._need_to_prefill(request, len(hits) * self._page_tokens)
        need = need.plus(Need(sum(not page.users for page in hits) * self._page_blocks))
        for other in prefilling:
            need = need.plus(self._need_to_prefill(other, other.fed))
        return self._fits(need)

    def admit(self, request: Request) -> None:
        self._decide_sharing(request)
        if context := request.context:
            for ledger in self._ledgers_of(request):
                ledger.fork(context.slot, request.slot)
            request.fed = context.fed
        self.reuse_prefix(request)

    def reuse_prefix(self, request: Request) -> None:
        """Skip the next pages of a prefill, as far as the prefix cache has them."""
        if hits := self._hits(request):
            self._prefixes.acquire(hits)
            self._plain.append_pages(request.slot, np.stack([page.blocks for page in hits]))
            request.cached_pages += hits
            request.fed += len(hits) * self._page_tokens
            request.offered_pages = request.fed // self._page_tokens
            if request.admissions == 1:
                request.cached_tokens += len(hits) * self._page_tokens

    def most_tokens(self, request: Request) -> int:
        """The longest run of output that a 4-bit cache packs just as it would pack single tokens."""
        return max(FULL_RESIDUAL - self._plain.lengths.item(request.slot), 1)

    def held_tokens(self, request: Request) -> int:
        return int(
            np.sum([ledger.head_lengths(request.slot) for ledger in self._ledgers_of(request)], 0).max()
        )

    def offer_prompt(self, request: Request) -> None:
        """A press is about to act on the prompt, whose last chunk has run."""
        self._offer_pages(request, request.prompt_length)

    def leave_prefix_cache(self, request: Request) -> None:
        """The press has acted. The prompt's pages stay for others, and the request holds none of them."""
        if request.shares_pages:
            self._plain.unshare(request.slot)
            self._prefixes.release(request.cached_pages)
            request.cached_pages, request.shares_pages = [], False

    def has_room(self, request: Request, count: int) -> bool:
        return self._fits(self._need(request, count))

    def take(self, request: Request, count: int) -> None:
        """Get the blocks for `count` more tokens, even past the budget."""
        need = self._need(request, count)
        limit = min(self._budget.plain, self._budget.kept) - self._promised.plain - need.plain
        while need.plain and self._plain.blocks.used > limit and self._prefixes.idle_pages:
            self._prefixes.evict()
        if not request.is_ordinary(count):
            self._promised = self._promised.plus(need)
            return
        self._promised = self._promised.plus(Need(packed=need.packed))
        self._plain.reserve(request.slot, count)
        # A step writes all its keys before it reads any, so later requests of the same step can hit these.
        self._offer_pages(request, request.fed + count)

    def rewind(self, request: Request, count: int) -> None:
        """Drop the newest tokens, which are never packed ones."""
        ledger, slot = self._plain, request.slot
        lengths = ledger.head_lengths(slot) if slot in ledger.shortfalls else ledger.lengths.item(slot)
        ledger.truncate(slot, lengths - count)
        request.fed -= count

    def release(self, request: Request) -> None:
        self._offer_pages(request, request.fed)
        self._prefixes.release(request.cached_pages)
        for ledger in self._ledgers_of(request):
            ledger.truncate(request.slot, 0)
        request.fed, request.offered_pages, request.cached_pages = 0, 0, []

    def _ledgers_of(self, request: Request) -> list[Ledger]:
        return [self._plain, self._packed] if self._packed and request.is_quantized else [self._plain]

    def _decide_sharing(self, request: Request) -> None:
        """A press leaves shared pages as they are, so it needs room for a copy of them."""
        request.shares_pages = self._caches_prefixes and not request.context
        if request.shares_pages and request.is_compressed:
            twice = self._blocks(2 * request.prompt_length + sum(request.extra_tokens)) + self._page_blocks
            request.shares_pages = bool(request.whole_from) and self._fits(Need(twice))

    def _hits(self, request: Request) -> list[CachedPage]:
        first, inside = divmod(request.fed, self._page_tokens)
        if inside or not request.shares_pages:
            return []
        # The last token must run, for its logits.
        last = request.unscored.start if request.unscored else request.length - 1
        end = (min(last, request.whole_from) if request.is_compressed else last) // self._page_tokens
        extend_keys(request.page_keys, request.tokens, end, self._page_tokens)
        return self._prefixes.match(request.page_keys[first:end])

    def _offer_pages(self, request: Request, fed: int) -> None:
        end = min(fed, len(request.tokens)) // self._page_tokens
        if end <= request.offered_pages or not request.shares_pages:
            return
        extend_keys(request.page_keys, request.tokens, end, self._page_tokens)
        for column in range(request.offered_pages, end):
            if page := self._prefixes.add(
                request.page_keys[column], self._plain.tables[request.slot][column]
            ):
                request.cached_pages.append(page)
        request.offered_pages = end

    def _fits(self, need: Need) -> bool:
        plain = self._plain.blocks.used - self.idle_blocks + self._promised.plain + need.plain
        packed = (self._packed.blocks.used if self._packed else 0) + self._promised.packed + need.packed
        return (not need.plain or plain <= self._budget.plain) and (
            not need.packed or packed <= self._budget.packed
        )

    def _need(self, request: Request, count: int) -> Need:
        if request.fed < request.prompt_length and not request.is_ordinary(count):
            return self._need_to_compress(request, count)
        plain = self._plain.most_blocks_for(request.slot, count)
        residual = self._plain.lengths.item(request.slot)
        if not request.is_quantized or residual < FULL_RESIDUAL:
            return Need(plain)
        return Need(plain, self._blocks(residual + count) + self._page_blocks)

    def _need_to_prefill(self, request: Request, cached: int) -> Need:
        fed = max(cached, request.context.length if request.context else 0)
        if request.is_compressed:
            unfed = request.length - fed
            if request.prefill_limit:
                unfed = min(unfed, request.prefill_limit + request.length - request.prompt_length)
            return self._need_to_compress(request, unfed)
        # A context's last page is copied.
        shared = fed - fed % self._page_tokens if request.context else fed
        return Need(self._blocks(request.length) - self._blocks(shared))

    def _need_to_compress(self, request: Request, count: int) -> Need:
        passing, staying = request.extra_tokens
        layers = self._plain.heads_shape[0]
        if request.context:
            # Its own press copies the context, and any request copies the last page.
            copied = request.context.length if request.pressing else self._page_tokens
            own, one_layer = self._blocks(count + staying), self._blocks(passing) // layers
            if request.is_quantized:
                return Need(own + one_layer, self._blocks(copied))
            return Need(own + one_layer + self._blocks(copied))
        if request.is_quantized:
            return Need(
                self._blocks(max(count, passing)) // layers + self._blocks(staying), self._blocks(count)
            )
        copied = self._blocks(request.prompt_length) if request.shares_pages else 0
        return Need(self._blocks(count + staying) + self._blocks(passing) // layers + copied)

    def _blocks(self, tokens: int) -> int:
        return blocks_for(tokens, self._page_tokens) * self._page_blocks
