"""These hooks on FastDeploy's runner let a request keep its seed, its output and its grammar.

The runner advances every slot's seed in each step, and resumes a preempted request as a longer prompt.
"""

import copy
from collections.abc import Collection
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._drop_in.hooks import after_method
from fastdeploy_ops._transfers import write_row

# A sampler has this attribute if the runner leaves its seeds as the requests gave them.
_HAS_STEADY_SEEDS = "_fastdeploy_ops_steady_seeds"
# FastDeploy's draws use up this many seeds.
_SEEDS_OF_TOKEN = 4


def for_their_sampler(sampler: Any, metadata: Any) -> Any:
    """FastDeploy's draws need another seed for each token."""
    if not vars(sampler).get(_HAS_STEADY_SEEDS):
        return metadata
    seeds, metadata = metadata.seed, copy.copy(metadata)
    steps = metadata.step_idx.reshape(seeds.shape)._copy_to(seeds.place, False)
    metadata.seed = seeds + _SEEDS_OF_TOKEN * steps
    return metadata


def keep_settings(module: ModuleType, samplers: Collection[type]) -> None:
    """`samplers` are the classes that we serve."""
    runner_class = getattr(module, "GPUModelRunner", None)
    if not hasattr(runner_class, "insert_tasks_v1"):
        return

    def steady_seeds(self: Any, *arguments: Any, **keywords: Any) -> None:
        if type(self.sampler) in samplers:
            increments = self.infer_seed_increment
            self.infer_seed_increment = paddle.to_tensor(
                np.zeros(increments.shape, np.int64), place=increments.place
            )
            vars(self.sampler)[_HAS_STEADY_SEEDS] = True
            if grammars := _grammars_of(self):
                _keep_parked_grammars(grammars, self)

    def resume(self: Any, req_dicts: Any, *arguments: Any, **keywords: Any) -> None:
        if type(self.sampler) in samplers and self.scheduler_config.splitwise_role == "mixed":
            for request in filter(_resumes_now, req_dicts):
                _resume(self, request)

    after_method(runner_class, "__init__", steady_seeds)
    after_method(runner_class, "insert_tasks_v1", resume)


def _resumes_now(request: Any) -> bool:
    """Return whether this is the last chunk of a request that had output when it was preempted."""
    if request.task_type.name != "PREFILL" or not request.output_token_ids:
        return False
    return bool(request.prefill_end_index >= len(request.prompt_token_ids) + len(request.output_token_ids))


def _resume(runner: Any, request: Any) -> None:
    """Leave the slot's history as it would be if the request had never been preempted."""
    state, prompt, output = runner.share_inputs, request.prompt_token_ids, list(request.output_token_ids)
    slot = getattr(state, "get_index_by_batch_id", int)(request.idx)
    if hasattr(state, "token_ids_all"):
        # Only the speculative step of 2.6 leaves no hole before the output.
        history, row = (
            state["token_ids_all"],
            [*prompt, *([] if runner.speculative_decoding else [-1]), *output],
        )
    else:
        history, row = state["pre_ids"], [-1, *output]
    write_row(history, slot, np.array(row[: history.shape[1]], np.int64))
    write_row(state["prompt_lens"], slot, np.array([len(prompt)], np.int64))

    grammars = _grammars_of(runner)
    if grammars and grammars.logits_processors[slot] is not None:
        _replay(grammars, slot, output)


def _grammars_of(runner: Any) -> Any:
    """2.3 keeps its grammars in another way."""
    grammars = getattr(runner.sampler, "guided_decoding", None)
    return grammars if hasattr(grammars, "_prefill_done_idxs") else None


def _replay(grammars: Any, slot: int, output: list[int]) -> None:
    processors = grammars.logits_processors
    if isinstance(processors[slot], Future):
        processors[slot] = processors[slot].result()
    grammars._prefill_done_idxs[slot] = True
    for token in output:
        # FastDeploy drops a grammar that has ended.
        if processors[slot] is not None:
            grammars._accept_token(slot, token)


def _keep_parked_grammars(grammars: Any, runner: Any) -> None:
    """A parked slot has no token, which FastDeploy would take for the end of its request."""
    advance = grammars.update_output_tokens

    def advance_all_but_parked(next_tokens: Tensor) -> None:
        is_running = grammars._prefill_done_idxs
        if not any(is_running):
            return advance(next_tokens)  # type: ignore[no-any-return]
        has_no_token = next_tokens.numpy().ravel() < 0
        is_parked = runner.share_inputs["is_block_step"].numpy().ravel()[: len(has_no_token)]
        waiting = [slot for slot in np.flatnonzero(has_no_token & is_parked) if is_running[slot]]
        for slot in waiting:
            is_running[slot] = False
        advance(next_tokens)
        for slot in waiting:
            is_running[slot] = True

    grammars.update_output_tokens = advance_all_but_parked
