"""These replacements stand for Paddle's calls after a forward pass: the output head, and the step's count."""

from collections.abc import Hashable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.model.replacements import MOST_ROWS, Replacement, differs, with_attributes
from fastdeploy_ops._drop_in.model.trials import numbers_of, random_rows, rows_differ
from fastdeploy_ops._drop_in.wrapper import DelegatedError
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.methods import names_in

_STEP_OPS = "limit_thinking_content_length", "set_stop_value_multi_ends", "update_inputs_v1"
_THINKING_STATE = (
    "max_think_lens",
    "max_reply_lens",
    "step_idx",
    "limit_think_status",
    "stop_flags",
    "eos_token_id",
    "inject_token_ids",
)
# Every mix of a slot that has stopped or not, and is two, one or no steps from its limit.
_TRIAL_STOPS, _TRIAL_STEPS, _TRIAL_LIMIT = [False, True] * 3, [3, 3, 4, 4, 5, 5], 5


class HeadReplacement(Replacement):
    """This stands for the function with which Paddle's parallel layer multiplies by the output head."""

    refusals = TypeError, ValueError

    def _configuration(self) -> Hashable:
        return "the output head"

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out: Tensor = entry_points().fused_linear(
            x, weight, bias, None, 0.0, False, None, "columns", None, None
        )
        return out

    def _difference(self, x: Tensor, *context: Any) -> str:
        assert self.theirs
        rows = random_rows(np.random.default_rng(0), x.shape[1], x)
        return differs(rows_differ(self.theirs(rows, *context), self._multiply(rows, *context)))

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None) -> Tensor:
        if x.ndim != 2:
            raise DelegatedError("not a matrix")
        if not self._has_passed:
            self._require_trial(x, weight, bias)
        if x.shape[0] > MOST_ROWS:
            raise DelegatedError("many rows")
        return self._multiply(x, weight, bias)


class LogitsReplacement(Replacement):
    """This stands for a model's `compute_logits`."""

    def __init__(self, model: Any, *rest: Any) -> None:
        super().__init__(*rest)
        self._model = model

    def _configuration(self) -> Hashable:
        return type(self._model).__name__

    def _logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = entry_points().widen_logits(
            self._model.lm_head(hidden_states), self._model.ori_vocab_size
        )
        return logits

    def _difference(self, x: Tensor, *context: Any) -> str:
        """The head would wait for the other ranks, so a stand-in takes its place."""
        assert self.theirs
        width = self._model.ori_vocab_size + 1
        with with_attributes(
            [self._model.lm_head], forward=lambda _: random_rows(np.random.default_rng(0), width, x, 2)
        ):
            theirs, ours = self.theirs(x, *context[0], **context[1]), self._logits(x)
        is_same = theirs.dtype == ours.dtype and np.array_equal(numbers_of(theirs), numbers_of(ours))
        return "" if is_same else "gave other logits"

    def _run(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if hidden_states.ndim != 2:
            raise DelegatedError("not a matrix")
        if not self._has_passed:
            self._require_trial(hidden_states, arguments, keywords)
        return self._logits(hidden_states)


class PostProcessReplacement(Replacement):
    """This stands for `post_process_normal`. It calls the same ops, and counts the step in one kernel."""

    def __init__(self, module: ModuleType, theirs: Function, *rest: Any) -> None:
        super().__init__(theirs, *rest)
        self._module = module
        has_whole_history = "token_ids_all" in names_in(theirs.__code__)
        self._history = ("token_ids_all", "prompt_lens") if has_whole_history else ("pre_ids",)

    def _configuration(self) -> Hashable:
        return ()

    def _process(
        self,
        sampler_output: Any,
        state: Any,
        shared: Any,
        sampling_metadata: Any,
        block_size: int,
        think_end_id: int,
        is_decoder: bool,
    ) -> None:
        ops, tokens = self._module, sampler_output.sampled_token_ids
        if think_end_id > 0:
            thinking = (shared[name] for name in _THINKING_STATE)
            ops.limit_thinking_content_length(tokens, *thinking, think_end_id, is_decoder)
        entry_points().count_step(state.step_idx, state.stop_flags, state.max_dec_len)
        ops.set_stop_value_multi_ends(
            tokens,
            state.stop_flags,
            state.seq_lens_this_time,
            state.eos_token_id,
            state.next_tokens,
            *(getattr(state, name) for name in self._history),
            state.step_idx,
            state.stop_token_ids,
            state.stop_seqs_len,
            state.min_tokens,
            False,
        )
        ops.update_inputs_v1(
            state.stop_flags,
            state.not_need_stop_device,
            state.seq_lens_this_time,
            state.seq_lens_encoder,
            state.seq_lens_decoder,
            shared["step_seq_lens_decoder"],
            shared["prompt_lens"],
            tokens,
            state.input_ids,
            shared["block_tables"],
            state.next_tokens,
            state.is_block_step,
            block_size,
        )

    def _calls_of(self, process: Function, sampler_output: Any, real: Any, *context: Any) -> list[Any]:
        """The ops only note their arguments, and the counts that they would see."""

        def column(values: list[Any]) -> Tensor:
            return paddle.to_tensor(np.array(values).reshape(-1, 1), place=real.step_idx.place)

        own = {
            "step_idx": column(_TRIAL_STEPS),
            "stop_flags": column(_TRIAL_STOPS),
            "max_dec_len": column([_TRIAL_LIMIT] * len(_TRIAL_STEPS)),
        }
        state, names, calls = (
            SimpleNamespace(**vars(real) | own),
            {id(one): name for name, one in own.items()},
            [],
        )

        def noting(op: str) -> Function:
            def note(*arguments: Any) -> None:
                given = [names.get(id(one), id(one)) if paddle.is_tensor(one) else one for one in arguments]
                calls.append((op, given, [one.numpy().tolist() for one in own.values()]))

            return note

        with with_attributes([self._module], **{op: noting(op) for op in _STEP_OPS}):
            process(sampler_output, state, *context)
        return calls

    def _difference(self, x: Tensor, *context: Any) -> str:
        assert self.theirs
        theirs, ours = (
            self._calls_of(self.theirs, *context, False, None),
            self._calls_of(self._process, *context),
        )
        return "" if theirs == ours else "made other calls"

    def _run(
        self,
        sampler_output: Any,
        model_output: Any,
        share_inputs: Any,
        sampling_metadata: Any,
        block_size: int,
        think_end_id: int,
        splitwise_role_is_decode: bool,
        enable_entropy: bool,
        routing_replay_manager: Any,
    ) -> None:
        if (
            enable_entropy
            or routing_replay_manager
            or getattr(sampler_output, "logz_per_batch", None) is not None
        ):
            raise DelegatedError("reports more than the tokens")
        if not self._module.envs.ENABLE_V1_KVCACHE_SCHEDULER:
            raise DelegatedError("the older scheduler")
        first = sampler_output, model_output, share_inputs, sampling_metadata, block_size
        if not self._has_passed:
            self._require_trial(model_output.step_idx, *first, 1, splitwise_role_is_decode)
        self._process(*first, think_end_id, splitwise_role_is_decode)
