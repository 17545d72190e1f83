"""A worker presses each layer of a prompt just after that layer's attention has seen the last chunk."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._drop_in.hooks import override
from fastdeploy_ops._drop_in.pressing.cuts import Cut, cut_of
from fastdeploy_ops._drop_in.pressing.layer_cache import LayerCache
from fastdeploy_ops._drop_in.pressing.model import OutputWeights, decoder_layers, model_info
from fastdeploy_ops._drop_in.pressing.prompt import BorrowedCache, Prompt
from fastdeploy_ops._drop_in.report import Tally, log
from fastdeploy_ops._drop_in.settings import PRESS
from fastdeploy_ops._transfers import uploaded, write_row
from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.presses import KVzapPress, ScorerPress
from fastdeploy_ops.presses._context import press_seed

Call = Mapping[str, Any]
# A table's last entry is this minus the slot's evicted tokens. The ops have it in primitives/evicted.h.
NONE_EVICTED = -(2**30)
_TRIAL_TOKENS = 256


class _Chunk(NamedTuple):
    prompt: Prompt
    start: int
    end: int
    table: list[int]

    @property
    def is_last(self) -> bool:
        return self.end == self.prompt.cut.tokens


@dataclass
class _Step:
    """This is what a step with chunks has shown so far. Caches go by the address of their keys."""

    first_rows: list[int] = field(default_factory=list)
    layer_of_cache: dict[int, int] = field(default_factory=dict)
    draft_caches: dict[int, LayerCache] = field(default_factory=dict)
    seen_layers: int = 0
    hidden: Tensor | None = None


class Worker:
    """It overrides two methods of a `GPUModelRunner` that has its model. Its keys are tasks' `idx`.

    Attributes:
        chunks: Those of the coming step. Such a step has a prefill, so it is never a graph's replay.
    """

    def __init__(self, runner: Any, press: ScorerPress, tally: Tally) -> None:
        self._runner, self._press, self._tally = runner, press, tally
        self._block_size: int = runner.cache_config.block_size
        self._layers = decoder_layers(runner.model, runner.model_config.num_hidden_layers)
        attention, state = self._layers[0].self_attn.attn, runner.share_inputs
        dtype, place = getattr(paddle, runner.model_config.dtype), state["block_tables"].place
        heads = attention.kv_num_heads, attention.head_dim
        self._cache = BorrowedCache(len(self._layers), *heads, dtype, place)
        rope = state["rope_emb"], attention.use_neox_rotary_style, attention.head_dim
        self._model = model_info(*rope, OutputWeights(self._layers, dtype, place))

        self.chunks: dict[int, _Chunk] = {}
        self._prompts: dict[int, Prompt] = {}
        self._evicted: dict[int, int] = {}
        self._step = _Step()
        self._reads_hidden = any(isinstance(one, KVzapPress) or not one._is_built_in for one in press._walk())
        self._hold_trial(attention)
        self._theirs = override(runner, self, "insert_tasks_v1", "execute_model")
        for layer in self._layers if self._reads_hidden else ():
            vars(layer)["forward"] = functools.partial(self._run_layer, layer.input_layernorm, layer.forward)

    def insert_tasks_v1(self, req_dicts: Sequence[Any], *arguments: Any, **keywords: Any) -> None:
        self._theirs.insert_tasks_v1(req_dicts, *arguments, **keywords)
        for task in req_dicts:
            if task.task_type.name == "PREFILL":
                self._start_chunk(task)
            elif task.task_type.name != "DECODE":
                self._forget(task.idx)
            # FastDeploy has just written the whole row.
            if task.idx in self._evicted:
                for state in self._states():
                    self._write_table(state, task.idx, task.block_tables)

    def execute_model(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._theirs.execute_model(*arguments, **keywords)
        if self.chunks:
            self._end_step()
        return result

    def after_attention(self, call: Call) -> None:
        """Act on the step's chunks. `call` has the arguments of `append_attention`."""
        step = self._step
        if not step.first_rows:
            step.first_rows = call["cu_seqlens_q"].numpy().tolist()
            caches = self._runner.share_inputs["caches"]
            keys = caches[:: len(caches) // len(self._layers)]
            step.layer_of_cache = {pool.data_ptr(): index for index, pool in enumerate(keys)}
        cache = LayerCache.of(call)
        if (index := step.layer_of_cache.get(address := cache.pools[0].data_ptr())) is None:
            step.draft_caches[address] = cache
            return
        step.seen_layers += 1
        for number, chunk in self.chunks.items():
            prompt, slot = chunk.prompt, self._runner.share_inputs.get_index_by_batch_id(number)
            if chunk.end > prompt.first_read:
                first = step.first_rows[slot] - chunk.start
                rows = slice(first + max(chunk.start, prompt.first_read), first + chunk.end)
                prompt.add_inputs(index, call, step.hidden, rows, chunk.is_last)
            if not chunk.is_last:
                continue
            if error := prompt.press(index, cache, chunk.table):
                self._report(error)
            # The state ops, which follow, decide by the table whether the slot can go on.
            if index == len(self._layers) - 1:
                self._evicted[number] = prompt.cut.evicted
                self._write_table(self._runner.share_inputs, number, self._shortened(chunk))

    def _start_chunk(self, task: Any) -> None:
        cut, start, prompt = cut_of(task), task.prefill_start_index, self._prompts.get(task.idx)
        self._forget(task.idx)
        if cut is None:
            return
        if start >= cut.tokens:
            self._evicted[task.idx] = cut.evicted
            return
        # No prefix hit reaches past the opening, and no inputs are kept from before its end.
        if start <= cut.opening or prompt is None:
            seed = press_seed(task.get("seed") or 0, np.asarray(task.prompt_token_ids).tolist())
            prompt = Prompt(self._press, cut, self._cache, self._model, seed)
        self._prompts[task.idx] = prompt
        self.chunks[task.idx] = _Chunk(prompt, start, task.prefill_end_index, task.block_tables)

    def _forget(self, number: int) -> None:
        for by_task in (self.chunks, self._prompts, self._evicted):
            by_task.pop(number, None)

    def _end_step(self) -> None:
        if self._step.seen_layers != len(self._layers):
            raise RuntimeError(
                f"{PRESS}: expected a prefill to call our append_attention in each of the "
                f"{len(self._layers)} layers, got {self._step.seen_layers} calls"
            )
        for number, chunk in self.chunks.items():
            if not chunk.is_last:
                continue
            for cache in self._step.draft_caches.values():
                chunk.prompt.press_like_last(cache)
            for state in self._states()[1:]:
                self._write_table(state, number, self._shortened(chunk))
            self._prompts.pop(number).context._report_unscored(type(self._press).__name__)
        self.chunks, self._step = {}, _Step()

    def _states(self) -> list[Any]:
        """A draft model has a table of its own, with the same blocks."""
        has_draft_model = self._runner.speculative_config.method == "mtp"
        return [self._runner.share_inputs, *([self._runner.proposer.model_inputs] if has_draft_model else [])]

    def _shortened(self, chunk: _Chunk) -> list[int]:
        return chunk.table[: len(chunk.table) - chunk.prompt.cut.freed_blocks(self._block_size)]

    def _write_table(self, state: Any, number: int, blocks: Sequence[int]) -> None:
        tables = state["block_tables"]
        row = np.full(tables.shape[1], -1, np.int32)
        row[: len(blocks)] = blocks
        row[-1] = NONE_EVICTED - self._evicted[number]
        write_row(tables, state.get_index_by_batch_id(number), row)

    def _run_layer(
        self,
        norm: Any,
        forward: Callable[..., Any],
        forward_meta: Any,
        hidden_states: Tensor,
        residual: Tensor | None = None,
    ) -> Any:
        """A fused layer never stores its normed input, so it is made here."""
        if any(chunk.end > chunk.prompt.first_read for chunk in self.chunks.values()):
            self._step.hidden = norm(hidden_states, residual_input=residual, forward_meta=forward_meta)[0]
        return forward(forward_meta, hidden_states, residual)

    def _report(self, error: Exception) -> None:
        if not self._tally.counts.get("scorer_failures"):
            message = "fastdeploy-ops: the press's scorer failed, so a layer keeps a prompt's newest tokens."
            log.error(message, exc_info=error)
        self._tally.count("scorer_failures")

    def _hold_trial(self, attention: Any) -> None:
        """A press that cannot score this model stops the start, and not a request."""
        tokens = max(_TRIAL_TOKENS, 2 * self._press._shortest[0])
        prompt = Prompt(self._press, Cut(tokens, 0, tokens // 2), self._cache, self._model, 0)
        context, blocks, rng = prompt.context, blocks_for(tokens, self._block_size), np.random.default_rng(0)

        def drawn(*shape: int) -> Tensor:
            numbers = uploaded(rng.standard_normal(shape, np.float32), context.place)
            return Array.of(numbers).astype(context.dtype).tensor()

        pools = [drawn(blocks, context.kv_heads, self._block_size, context.head_size) for _ in range(2)]
        norms_last = attention.use_qk_norm and not attention.qk_norm_before_rope
        qkv = drawn(tokens, (attention.num_heads + 2 * context.kv_heads) * context.head_size)
        call = {"qkv": qkv, "q_norm_weight": attention.q_norm_weight if norms_last else None}
        hidden = drawn(tokens, self._runner.model_config.hidden_size) if self._reads_hidden else None
        self._press._check_scoring(context)
        for index in range(context.layers):
            if prompt.first_read < tokens:
                prompt.add_inputs(index, call, hidden, slice(prompt.first_read, tokens), is_last=True)
            if error := prompt.press(index, LayerCache("none", pools, (), ()), range(blocks)):
                raise ValueError(
                    f"{PRESS}: expected a press that can score this model, got "
                    f"{type(self._press).__name__}, which raised {error!r}"
                ) from error
