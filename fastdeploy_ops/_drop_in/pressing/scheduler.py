"""FastDeploy's scheduler goes on counting a request's tokens, but holds blocks only for those that stay."""

import copy
import sys
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_ops._drop_in.hooks import override
from fastdeploy_ops._drop_in.pressing.cuts import Cut, cut_of, plan_cut
from fastdeploy_ops._drop_in.pressing.openings import opening_of
from fastdeploy_ops._drop_in.report import Tally
from fastdeploy_ops.presses import ScorerPress

# `schedule` must go through these.
STEPS = (
    "allocated_slots",
    "get_new_block_nums",
    "_get_num_new_tokens",
    "_get_can_schedule_prefill_threshold_block",
    "_prepare_prefill_task",
    "_trigger_preempt",
    "_free_blocks",
)
_RESERVE_OF_2_6 = "_get_running_request_reserve_blocks"


@dataclass
class _Pressed:
    """This is a request whose prompt's last chunk has been scheduled.

    Attributes:
        evicted: It is 0 until that task has been sent, and the table shortened.
        aside: The table's end waits here, until a new token shows that the workers have compacted.
    """

    request: Any
    cut: Cut
    evicted: int = 0
    aside: list[int] = field(default_factory=list)


class Scheduler:
    """It overrides these methods of a `ResourceManagerV1`, whose lock guards its state."""

    def __init__(self, manager: Any, press: ScorerPress, min_tokens: int, tally: Tally) -> None:
        self._manager, self._press, self._min_tokens, self._tally = manager, press, min_tokens, tally
        self._block_size: int = manager.config.cache_config.block_size
        names = [*STEPS, "add_request", "schedule", "cache_output_tokens"]
        if hasattr(manager, _RESERVE_OF_2_6):
            names.append(_RESERVE_OF_2_6)
        self._theirs = override(manager, self, *names)
        _PrefixCache(manager.cache_manager)
        self._pressed: dict[int, _Pressed] = {}  # By `id`, since a request has no hash.
        self._admits = True

    def add_request(self, request: Any) -> None:
        plan_cut(request, self._press, self._min_tokens, opening_of(request))
        self._theirs.add_request(request)

    def schedule(self) -> Any:
        with self._manager.lock:
            for pressed in self._pressed.values():
                # A task is the request itself, so its table could not change before it was sent.
                if not pressed.evicted:
                    self._shorten_table(pressed)
                if pressed.aside and pressed.request.num_total_tokens > pressed.request.need_prefill_tokens:
                    self._return_blocks(pressed)
        self._admits = True
        return self._theirs.schedule()

    def allocated_slots(self, request: Any) -> int:
        return int(self._theirs.allocated_slots(request)) + self._evicted_of(request)

    def get_new_block_nums(self, request: Any, num_new_tokens: int) -> int:
        return int(self._theirs.get_new_block_nums(request, num_new_tokens - self._evicted_of(request)))

    def _get_num_new_tokens(self, request: Any, token_budget: int) -> int:
        """The output of a preempted request must see the pressed prompt again, so it gets another chunk."""
        count: int = self._theirs._get_num_new_tokens(request, token_budget)
        if (cut := cut_of(request)) and request.num_computed_tokens < cut.tokens:
            return min(count, cut.tokens - int(request.num_computed_tokens))
        return count

    def _prepare_prefill_task(self, request: Any, new_token_num: int) -> Any:
        task = self._theirs._prepare_prefill_task(request, new_token_num)
        if (cut := cut_of(request)) and request.prefill_end_index == cut.tokens:
            self._pressed[id(request)] = _Pressed(request, cut)
            # Two unfinished prefills could wait for each other's blocks for ever.
            self._admits &= request.need_prefill_tokens == cut.tokens
        return task

    def _get_can_schedule_prefill_threshold_block(self, *arguments: Any) -> int:
        if not self._admits:
            return sys.maxsize
        return int(self._theirs._get_can_schedule_prefill_threshold_block(*arguments))

    def _get_running_request_reserve_blocks(self, request: Any) -> int:
        """FastDeploy reserves room for likely output that may have it already, which would eat the gain."""
        blocks: int = self._theirs._get_running_request_reserve_blocks(request)
        if not self._evicted_of(request):
            return blocks
        spare = max(self.allocated_slots(request) - int(request.num_total_tokens), 0) // self._block_size
        return max(blocks - spare, 0)

    def _trigger_preempt(self, request: Any, num_new_blocks: int, *lists: Any) -> bool:
        """Nothing is preempted for want of blocks that are a step away."""
        for pressed in self._pressed.values():
            if pressed.aside and pressed.request.num_computed_tokens >= pressed.request.need_prefill_tokens:
                return False
        return bool(self._theirs._trigger_preempt(request, num_new_blocks, *lists))

    def _free_blocks(self, request: Any) -> None:
        pressed = self._pressed.pop(id(request), None)
        if pressed and pressed.aside:
            self._return_blocks(pressed)
        self._theirs._free_blocks(request)

    def cache_output_tokens(self, request: Any) -> None:
        if not cut_of(request):
            self._theirs.cache_output_tokens(request)

    def _evicted_of(self, request: Any) -> int:
        pressed = self._pressed.get(id(request))
        return pressed.evicted if pressed else 0

    def _shorten_table(self, pressed: _Pressed) -> None:
        request, cut = pressed.request, pressed.cut
        freed = cut.freed_blocks(self._block_size, request.need_prefill_tokens - cut.tokens)
        end = len(request.block_tables) - freed
        request.block_tables, pressed.aside = request.block_tables[:end], request.block_tables[end:]
        pressed.evicted = cut.evicted
        self._tally.count("prompts")
        self._tally.count("tokens_evicted", cut.evicted)

    def _return_blocks(self, pressed: _Pressed) -> None:
        blocks, pressed.aside = pressed.aside, []
        self._manager.cache_manager.recycle_gpu_blocks(blocks, pressed.request.request_id)
        self._tally.count("blocks_returned", len(blocks))


class _PrefixCache:
    """Of a prompt with a cut, the prefix cache sees only the opening, whose whole blocks never change."""

    def __init__(self, cache_manager: Any) -> None:
        self._theirs = override(cache_manager, self, "request_match_blocks", "update_cache_blocks")

    def request_match_blocks(self, task: Any, block_size: int, *rest: Any) -> Any:
        if not (cut := cut_of(task)):
            return self._theirs.request_match_blocks(task, block_size, *rest)
        opening = copy.copy(task)
        # One more token completes no block, and FastDeploy divides by the length.
        opening.prompt_token_ids = task.prompt_token_ids[: cut.opening - cut.opening % block_size + 1]
        opening.output_token_ids = []
        found = self._theirs.request_match_blocks(opening, block_size, *rest)
        task.num_cached_blocks = opening.num_cached_blocks
        return found

    def update_cache_blocks(self, task: Any, block_size: int, num_computed_tokens: int) -> None:
        if cut := cut_of(task):
            num_computed_tokens = min(num_computed_tokens, cut.opening)
        self._theirs.update_cache_blocks(task, block_size, num_computed_tokens)
