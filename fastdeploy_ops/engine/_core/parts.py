"""Makes the scheduler and the runner for a model. A failed step is followed by new ones."""

import functools

from fastdeploy_ops.cache._elastic import BLOCK_SIZE, ElasticCache, free_gpu_bytes
from fastdeploy_ops.engine._compression.compressor import Compressor
from fastdeploy_ops.engine._compression.replay import Encode, new_context
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._runner.forward import Forward
from fastdeploy_ops.engine._runner.proposers import NgramProposer
from fastdeploy_ops.engine._runner.runner import Runner
from fastdeploy_ops.engine._scheduler.block_manager import BlockManager
from fastdeploy_ops.engine._scheduler.layout import Layout
from fastdeploy_ops.engine._scheduler.pools import Budget
from fastdeploy_ops.engine._scheduler.scheduler import Scheduler, StepLimits


class Parts:
    """It never changes, so any thread may read it.

    Attributes:
        trial_context: Gives a press's job a context on an empty cache, for its checks.
    """

    def __init__(
        self,
        model: Model,
        encode: Encode,
        limits: StepLimits,
        max_cache_tokens: int | None,
        caches_prefixes: bool,
    ) -> None:
        self.model, self.limits, self.max_cache_tokens = model, limits, max_cache_tokens
        self._encode, self._caches_prefixes = encode, caches_prefixes
        self.is_on_gpu = model.embeddings.place.is_gpu_place()
        empty = self._forward(slots=1, most_bytes=0)
        self.trial_context = functools.partial(new_context, empty, encode)
        self.layout = Layout(BLOCK_SIZE, model.config.layers, model.config.kv_heads, *empty.cache.block_bytes)
        free = free_gpu_bytes(model.embeddings) if self.is_on_gpu else None
        self.budget = Budget.of(self.layout, max_cache_tokens, free)

    def scheduler(self) -> Scheduler:
        return Scheduler(BlockManager(self.layout, self.budget, self._caches_prefixes), self._slots)

    def runner(self) -> Runner:
        forward = self._forward(self._slots, self.budget.most_bytes)
        return Runner(forward, NgramProposer(), [Compressor(forward, self._encode)])

    @property
    def _slots(self) -> int:
        return self.limits.sequences + 1

    def _forward(self, slots: int, most_bytes: int) -> Forward:
        config = self.model.config
        cache = ElasticCache(
            self.model.embeddings,
            layers=config.layers,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            slots=slots,
            most_bytes=most_bytes,
        )
        return Forward(self.model, cache)
