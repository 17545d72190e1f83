"""Counts the blocks that sequences and the prefix cache hold, and notes the changes for a runner."""

from fastdeploy_ops.cache._elastic import SlotSize
from fastdeploy_ops.engine._scheduler import plan
from fastdeploy_ops.engine._scheduler.layout import Blocks, Layout
from fastdeploy_ops.engine._scheduler.policies import Route
from fastdeploy_ops.engine._scheduler.pools import Budget, Pools
from fastdeploy_ops.engine._scheduler.prefix_cache import CachedPage, PrefixCache, extend_keys
from fastdeploy_ops.engine._scheduler.sequence import Holding, Sequence


class BlockManager:
    """A sequence is charged its policy's need when a step is planned, and what it holds once that has run."""

    def __init__(self, layout: Layout, budget: Budget, caches_prefixes: bool) -> None:
        self._layout, self._caches_prefixes = layout, caches_prefixes
        self._prefixes = PrefixCache()
        self._charged = Blocks()
        self._changes: list[plan.Change] = []
        self.pools = Pools(layout, budget)

    @property
    def idle(self) -> Blocks:
        """The blocks that only the prefix cache holds."""
        return Blocks(plain=self._prefixes.idle_pages * self._layout.page_blocks)

    @property
    def busy(self) -> Blocks:
        pages = self._prefixes.pages - self._prefixes.idle_pages
        return self._charged.plus(Blocks(plain=pages * self._layout.page_blocks))

    def take_changes(self) -> list[plan.Change]:
        changes, self._changes = self._changes, []
        return changes

    def has_room(self, need: Blocks) -> bool:
        return not any(need) or self.pools.can_hold(self.busy.plus(need))

    def lacks_only_packed_blocks(self, need: Blocks) -> bool:
        """Whether the budget has room, and only the 4-bit pool's share of it is too small."""
        busy = self.busy.plus(need)
        return busy.plain <= self.pools.sizes.plain and self.pools.are_within_budget(busy)

    def need_to_admit(self, sequence: Sequence, ahead: Blocks) -> Blocks:
        """All its tokens must fit, beside the blocks that other prompts have `ahead` of them."""
        policy, context, layout = sequence.policy, sequence.context, self._layout
        sequence.shares_pages = (
            self._caches_prefixes
            and not context
            and policy.shareable_tokens > 0
            and self.has_room(policy.need_to_share(sequence.prompt_length))
        )
        if context:
            cached, forked = context.length, _blocks_of(context.size)
            need = forked.minus(policy.inherited(forked))
        else:
            hits = self._hits(sequence)
            cached = len(hits) * layout.page_tokens
            need = Blocks(plain=sum(not page.users for page in hits) * layout.page_blocks)
        return need.plus(ahead).plus(policy.need_ahead(sequence, cached))

    def admit(self, sequence: Sequence) -> None:
        """It follows `need_to_admit`, and `provide` must follow it."""
        context = sequence.context
        self._changes.append(
            plan.Admit(
                sequence.slot,
                sequence.id,
                list(sequence.tokens),
                sequence.prompt_length,
                sequence.setup,
                context.slot if context else None,
            )
        )
        sequence.holding = holding = Holding()
        if not context:
            self.reuse_prefix(sequence)
            return
        forked = _blocks_of(context.size)
        holding.inherited = sequence.policy.inherited(forked)
        if any(holding.inherited):
            holding.parent = _holding_of(context)
            holding.parent.users += 1
        sequence.fed = sequence.measured_at = context.fed
        # A press may change the heads' lengths before the sequence's first tokens come.
        sequence.size = context.size._replace(room=0)
        self._charge(holding, forked.minus(holding.inherited).plus(sequence.policy.need_to_fork()))

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Skip the next pages of a prefill, as far as the prefix cache has them."""
        if not (hits := self._hits(sequence)):
            return
        holding, layout = _holding_of(sequence), self._layout
        self._prefixes.acquire(hits)
        first_column = sequence.fed // layout.page_tokens
        self._changes.append(plan.AttachPages(sequence.slot, [page.id for page in hits], first_column))
        holding.pages += hits
        sequence.fed = sequence.measured_at = fed = sequence.fed + len(hits) * layout.page_tokens
        sequence.size = SlotSize(layout.blocks(fed), plain_tokens=fed, tokens=fed)
        holding.offered_pages = fed // layout.page_tokens
        if sequence.admissions == 1:
            sequence.cached_tokens += len(hits) * layout.page_tokens

    def provide(self, need: Blocks, evicts: bool = True) -> None:
        """Get the pools ready for more blocks, as far as the budget allows.

        A need that lies some steps ahead `evicts` no idle page yet.
        """
        pools, busy = self.pools, self.busy.plus(need)
        before, were_full = pools.sizes, pools.are_full
        if busy.plus(self.idle).fits_in(before):
            return
        wanted = busy.plus(Blocks(plain=pools.blocks_to_keep(busy, self.idle.plain)))
        if not wanted.fits_in(before):
            pools.grow_for(wanted)
        if pools.sizes == before:
            self._evict_down_to(before.plain - (busy if evicts else self.busy).plain)
            return
        # Full pools have no room for a copy of their idle pages.
        self._evict_down_to(0 if were_full else pools.sizes.plain - busy.plain)
        self._changes.append(plan.Resize(pools.sizes))

    def take(self, sequence: Sequence, count: int, need: Blocks, route: Route) -> None:
        """Charge a sequence for its next tokens."""
        self.provide(need)
        self._charge(_holding_of(sequence), need)
        # The ordinary pass comes first, and writes all its keys before it reads any. So its pages can serve
        # other sequences of the same step.
        self._offer_pages(sequence, count, is_ready=route is Route.ORDINARY)

    def stop_sharing(self, sequence: Sequence) -> None:
        """A press has acted. The prompt's pages stay for others, and the sequence holds none of them."""
        holding = _holding_of(sequence)
        for page in holding.pages:
            page.is_ready = True
        self._prefixes.release(holding.pages)
        holding.pages, sequence.shares_pages = [], False

    def note_size(self, sequence: Sequence, size: SlotSize) -> None:
        holding = _holding_of(sequence)
        sequence.size, sequence.measured_at = size, sequence.fed
        shared = holding.inherited.plus(Blocks(plain=len(holding.pages) * self._layout.page_blocks))
        self._charge(holding, _blocks_of(size).minus(shared).minus(holding.charged))

    def rewind(self, sequence: Sequence, count: int) -> None:
        """Drop its newest tokens. It stays charged for their blocks, which it will soon need again."""
        self._changes.append(plan.Rewind(sequence.slot, count))
        sequence.fed -= count
        sequence.slack = sequence.policy.slack(sequence)

    def release(self, sequence: Sequence) -> None:
        self._offer_pages(sequence, 0, is_ready=True)
        self._changes.append(plan.Release(sequence.slot))
        holding = sequence.holding
        while holding:
            holding.users -= 1
            if holding.users:
                break
            self._charged = self._charged.minus(holding.charged)
            self._prefixes.release(holding.pages)
            holding = holding.parent

    def _charge(self, holding: Holding, blocks: Blocks) -> None:
        holding.charged, self._charged = holding.charged.plus(blocks), self._charged.plus(blocks)

    def _evict_down_to(self, idle_blocks: int) -> None:
        kept = max(idle_blocks, 0) // self._layout.page_blocks
        if ids := [self._prefixes.evict() for _ in range(self._prefixes.idle_pages - kept)]:
            self._changes.append(plan.DropPages(ids))

    def _hits(self, sequence: Sequence) -> list[CachedPage]:
        page_tokens = self._layout.page_tokens
        first, inside = divmod(sequence.fed, page_tokens)
        if inside or not sequence.shares_pages:
            return []
        # The last token must run, for its logits.
        last = sequence.unscored.start if sequence.unscored else sequence.length - 1
        end = min(last, sequence.policy.shareable_tokens) // page_tokens
        extend_keys(sequence.page_keys, sequence.root_key, sequence.tokens, end, page_tokens)
        return self._prefixes.match(sequence.page_keys[first:end])

    def _offer_pages(self, sequence: Sequence, coming: int, is_ready: bool) -> None:
        holding, layout = _holding_of(sequence), self._layout
        end = min(sequence.fed + coming, len(sequence.tokens)) // layout.page_tokens
        if end <= holding.offered_pages or not sequence.shares_pages:
            return
        extend_keys(sequence.page_keys, sequence.root_key, sequence.tokens, end, layout.page_tokens)
        columns = {}
        for column in range(holding.offered_pages, end):
            if page := self._prefixes.add(sequence.page_keys[column], is_ready):
                holding.pages.append(page)
                columns[page.id] = column
        holding.offered_pages = end
        if columns:
            self._charge(holding, Blocks(plain=-len(columns) * layout.page_blocks))
            self._changes.append(plan.KeepPages(sequence.slot, columns, coming))


def _holding_of(sequence: Sequence) -> Holding:
    assert sequence.holding
    return sequence.holding


def _blocks_of(size: SlotSize) -> Blocks:
    return Blocks(size.plain_blocks, size.packed_blocks)
