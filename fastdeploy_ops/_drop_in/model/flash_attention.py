"""`ragged_attention` serves where FastDeploy calls Paddle's flash attention.

That is in the vision encoders, and in the prefill of MLA and of the flash backend.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.hooks import after_method
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import Mismatch, report
from fastdeploy_ops._drop_in.settings import Mode
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords, wrap
from fastdeploy_ops._upstream.differences import row_difference
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.modules import FLASH_ATTENTION, MODELS_MODULE
from fastdeploy_ops._upstream.records.attention.backends import LATENT_OP
from fastdeploy_ops._upstream.records.attention.comparison import SERVING_TOLERANCE

_BACKENDS = "fastdeploy.model_executor.layers.attention"
_READ = {"causal", "scale", "softmax_scale", "attn_mask_q"}
_UNREAD = {"max_seqlen_q", "max_seqlen_k", "training", "num_heads", "kv_num_heads", "head_dim"}
# The queries, keys and values, where their sequences start, and the two longest.
_MOST_POSITIONAL = 7
_MOST_HEADS_OF_THEIR_MLA = 64
# These are places in a plan's maxima.
_LONGEST_PREFILL, _MOST_CACHED = 1, 2


@dataclass(frozen=True)
class _KeyRanges:
    """It stands for the mask of Paddle's attention, which is made only if that runs."""

    ranges: Tensor | None
    as_theirs: Callable[[], Tensor]


class _Replacement:
    """With a `value_size`, only so many channels of a value are not padding."""

    refusals: tuple[type[Exception], ...] = (TypeError, ValueError)

    def __init__(self, theirs: Function, value_size: int | None) -> None:
        self._paddles, self._value_size = theirs, value_size
        self.theirs: Function | None = self._call_theirs
        self.tally = report.tally_of(FLASH_ATTENTION)
        self.tally.form = "ragged_attention"

    def _call_theirs(self, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(mask := keywords.get("attn_mask_q"), _KeyRanges):
            keywords["attn_mask_q"] = mask.as_theirs()
        return self._paddles(*arguments, **keywords)

    def serve(self, arguments: Arguments, keywords: Keywords) -> tuple[Tensor, None]:
        mask = keywords.get("attn_mask_q")
        if len(arguments) > _MOST_POSITIONAL or keywords.keys() - _READ - _UNREAD or isinstance(mask, Tensor):
            raise DelegatedError("unknown arguments")
        q, k, v, query_starts, key_starts = arguments[:5]
        padding = v.shape[-1] - (self._value_size or v.shape[-1])
        out = _ops.ragged_attention(
            q,
            k,
            v[..., : self._value_size] if padding else v,
            query_starts,
            key_starts,
            causal=bool(keywords.get("causal")),
            scale=keywords.get("scale") or keywords.get("softmax_scale") or 0.0,
            key_ranges=mask and mask.ranges,
        )
        # FastDeploy cuts these channels off again, so any numbers do.
        return paddle.concat([out, v[..., -padding:]], -1) if padding else out, None

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        ours = self.serve(arguments, keywords)[0].numpy()

        def judge(result: Any) -> Mismatch | None:
            theirs = result[0].numpy().reshape(ours.shape)
            found = row_difference(theirs, ours, ours.shape[-1], SERVING_TOLERANCE, "heads")
            return Mismatch("out", f"'out' differs {found}") if found else None

        return judge


class _Takeover:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def _ours(self, theirs: Function, value_size: int | None = None) -> Function:
        if self._plan.settings.excludes(FLASH_ATTENTION):
            report.add(FLASH_ATTENTION, left_alone="excluded")
            return theirs
        return wrap(_Replacement(theirs, value_size), FLASH_ATTENTION, self._plan.mode, self._plan.settings)

    def _serves(self, op: str) -> bool:
        return self._plan.mode is not Mode.SHADOW and op in self._plan.chosen()

    def _serves_mla(self) -> bool:
        return self._serves(LATENT_OP) and os.environ.get("USE_FLASH_MLA", "0") == "0"

    def encoder(self, module: ModuleType) -> None:
        vars(module).update(flash_attn_varlen_func=self._ours(module.flash_attn_varlen_func))

    def siglip(self, module: ModuleType) -> None:
        def adapt(layer: Any, *unused: Any, **more: Any) -> None:
            layer.flash_attn_func = self._ours(layer.flash_attn_func)

        after_method(module.SiglipAttention, "__init__", adapt)

    def mla_backend(self, module: ModuleType) -> None:
        def adapt(backend: Any, fd_config: Any, *unused: Any, **more: Any) -> None:
            backend.flash_attn_func = self._ours(backend.flash_attn_func, fd_config.model_config.v_head_dim)
            if self._serves_mla():
                # The backend reads it only to refuse what FastDeploy's own kernel cannot do.
                backend.num_heads = min(backend.num_heads, _MOST_HEADS_OF_THEIR_MLA)

        after_method(module.MLAAttentionBackend, "__init__", adapt)
        plan_step = module.MLAAttentionBackend.init_attention_metadata

        def plan_even_an_idle_step(backend: Any, forward_meta: Any) -> None:
            """An overlapped step can follow the last request, and the model has no branch for it."""
            plan_step(backend, forward_meta)
            maxima = forward_meta.max_len_tensor_cpu
            if not maxima.numpy()[_LONGEST_PREFILL : _MOST_CACHED + 1].any():
                maxima[_MOST_CACHED] = 1

        if self._serves_mla():
            module.MLAAttentionBackend.init_attention_metadata = plan_even_an_idle_step

    def mla_model(self, module: ModuleType) -> None:
        """FastDeploy's prefill does not see cached tokens, so a slot with any takes the decoder's rows."""
        merge = getattr(module, "merge_prefill_decode_output", None)
        if merge is None or not self._serves_mla():
            return

        def merge_all_with_cached_tokens(
            of_prefills: Tensor, of_decodes: Tensor, prefilled: Tensor, *rest: Any
        ) -> Any:
            return merge(of_prefills, of_decodes, paddle.zeros_like(prefilled), *rest)

        vars(module).update(merge_prefill_decode_output=merge_all_with_cached_tokens)

    def flash_backend(self, module: ModuleType) -> None:
        self.without_second_prefill(module)
        theirs, make_mask = getattr(module, "flash_attn_func", None), getattr(module, "get_attn_mask_q", None)
        if theirs is None or (ours := self._ours(theirs)) is theirs:
            return

        def key_ranges(**keywords: Any) -> _KeyRanges:
            return _KeyRanges(keywords["attn_mask_kv"], functools.cache(lambda: make_mask(**keywords)))  # type: ignore[misc]

        vars(module).update(flash_attn_func=ours, get_attn_mask_q=key_ranges)

    def without_second_prefill(self, module: ModuleType) -> None:
        """These backends hide the prefills from `append_attention` in its plan, which ours does not read."""
        attend = module.append_attention
        if not self._serves("append_attention"):
            return

        def attend_for_decodes(*arguments: Any, **keywords: Any) -> Any:
            qkv, keys, values, prefilled, cached, added, *rest = arguments
            if qkv.shape[0] > added.shape[0]:
                decodes = prefilled[: added.shape[0]].reshape(added.shape) <= 0
                added = added * decodes.astype(added.dtype)
            return attend(qkv, keys, values, prefilled, cached, added, *rest, **keywords)

        vars(module).update(append_attention=attend_for_decodes)


def take_over_flash_attention(plan: Plan) -> None:
    takeover = _Takeover(plan)
    after_import(f"{MODELS_MODULE}.ernie4_5_vl.dfnrope.modeling", takeover.encoder)
    after_import(f"{MODELS_MODULE}.qwen2_5_vl.dfnrope.modeling", takeover.encoder)
    after_import(f"{MODELS_MODULE}.paddleocr_vl.siglip", takeover.siglip)
    after_import(f"{MODELS_MODULE}.deepseek_v3", takeover.mla_model)
    after_import(f"{_BACKENDS}.mla_attention_backend", takeover.mla_backend)
    after_import(f"{_BACKENDS}.flash_attn_backend", takeover.flash_backend)
    after_import(f"{_BACKENDS}.flash_mask_attn_backend", takeover.without_second_prefill)
