"""Makes the scheduler and the runner for a model. A failed step is followed by new ones."""

import functools
from typing import TypeVar

from fastdeploy_ops.cache._elastic import BLOCK_SIZE, ElasticCache, free_gpu_bytes
from fastdeploy_ops.engine._compression.compressor import Compressor
from fastdeploy_ops.engine._compression.replay import Encode, new_context
from fastdeploy_ops.engine._drafts import Draft
from fastdeploy_ops.engine._models.mtp import Mtp
from fastdeploy_ops.engine._models.transformer import Model, weights_for_a_token
from fastdeploy_ops.engine._runner.drafts.cache import DraftCache
from fastdeploy_ops.engine._runner.drafts.drafter import Drafter
from fastdeploy_ops.engine._runner.drafts.mtp import MtpDrafter
from fastdeploy_ops.engine._runner.drafts.small_model import SmallModelDrafter
from fastdeploy_ops.engine._runner.forward import Forward
from fastdeploy_ops.engine._runner.runner import Runner
from fastdeploy_ops.engine._runner.sampler import Sampler
from fastdeploy_ops.engine._scheduler.block_manager import BlockManager
from fastdeploy_ops.engine._scheduler.layout import Layout
from fastdeploy_ops.engine._scheduler.pacing import Pacer
from fastdeploy_ops.engine._scheduler.pools import Budget
from fastdeploy_ops.engine._scheduler.scheduler import Scheduler, StepLimits

Cache = TypeVar("Cache", bound=ElasticCache)


class Parts:
    """It never changes, so any thread may read it.

    Attributes:
        trial_context: Gives a press's job a context on an empty cache, for its checks.
    """

    def __init__(
        self,
        model: Model,
        draft: Draft | None,
        encode: Encode,
        limits: StepLimits,
        max_cache_tokens: int | None,
        caches_prefixes: bool,
    ) -> None:
        self.model, self.draft, self.limits, self.max_cache_tokens = model, draft, limits, max_cache_tokens
        self._encode, self._caches_prefixes = encode, caches_prefixes
        self.is_on_gpu = model.embeddings.place.is_gpu_place()
        empty = self._forward(slots=1, most_bytes=0)
        self.trial_context = functools.partial(new_context, empty, encode)
        self.layout = Layout(BLOCK_SIZE, model.config.layers, model.config.kv_heads, *empty.cache.block_bytes)
        free = None
        if self.is_on_gpu:
            # Both caches get room for as many tokens.
            page_bytes = _page_bytes(model)
            share = page_bytes / (page_bytes + _page_bytes(draft)) if draft else 1
            free = int(free_gpu_bytes(model.embeddings) * share)
        self.budget = Budget.of(self.layout, max_cache_tokens, free)

    def scheduler(self) -> Scheduler:
        pacer = None
        if self.draft:
            of_draft, of_model = (weights_for_a_token(x.layers, x.config) for x in (self.draft, self.model))
            pacer = Pacer(of_draft / of_model)
        return Scheduler(BlockManager(self.layout, self.budget, self._caches_prefixes), self._slots, pacer)

    def runner(self) -> Runner:
        forward = self._forward(self._slots, self.budget.most_bytes)
        sampler = Sampler(self._slots, self.model.config.vocab, forward.place)
        drafter = self._drafter(self.draft, sampler) if self.draft else None
        return Runner(forward, sampler, drafter, [Compressor(forward, self._encode)])

    @property
    def _slots(self) -> int:
        return self.limits.sequences + 1

    def _forward(self, slots: int, most_bytes: int) -> Forward:
        return Forward(self.model, _new_cache(ElasticCache, self.model, slots, most_bytes))

    def _drafter(self, draft: Draft, sampler: Sampler) -> Drafter:
        pages = self.budget.most_bytes // _page_bytes(self.model) + self._slots
        cache = _new_cache(DraftCache, draft, self._slots, pages * _page_bytes(draft))
        arguments = draft, cache, sampler, self.layout.page_blocks
        if isinstance(draft, Mtp):
            return MtpDrafter(*arguments)
        return SmallModelDrafter(*arguments, step_tokens=self.limits.tokens)


def _page_bytes(model: Draft) -> int:
    head_bytes = model.config.head_size * model.embeddings.element_size()
    return 2 * BLOCK_SIZE * len(model.layers) * model.config.kv_heads * head_bytes


def _new_cache(kind: type[Cache], model: Draft, slots: int, most_bytes: int) -> Cache:
    return kind(
        model.embeddings,
        layers=len(model.layers),
        kv_heads=model.config.kv_heads,
        head_size=model.config.head_size,
        slots=slots,
        most_bytes=most_bytes,
    )
