"""A fused layer's attention goes through FastDeploy's backend, which has the cache and the step's state.

The backend passes its `qkv` on unread. So a `LayerQkv` takes that place, and tells our op about the layer.
"""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.meaning import Meaning
from fastdeploy_ops._drop_in.model.trials import numbers_of
from fastdeploy_ops._drop_in.model.weights import refuse_unless
from fastdeploy_ops._drop_in.op_replacement import OpReplacement
from fastdeploy_ops._drop_in.wrapper import Arguments, Keywords
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.methods import UnknownError, known

OP = "append_attention"
CALLING_MODULE = "fastdeploy.model_executor.layers.attention.ops.append_attention"
# `layer_attention` has this form's arguments.
_FORM = "sink_size"


class HeadNorms:
    """These are Qwen3's norms of each query and key head."""

    def __init__(self, layer: Any, dtype: Any) -> None:
        known(layer.forward, "QKRMSNorm.forward")
        for norm in (layer.q_norm, layer.k_norm):
            refuse_unless(norm, bias=None, quant_scale=None, eps=layer.eps)
            refuse_unless(norm.weight, dtype=dtype)
        self.layer, self._parameters = layer, (layer.q_norm._parameters, layer.k_norm._parameters)

    def arguments(self) -> tuple[Tensor, Tensor, float]:
        return self._parameters[0]["weight"], self._parameters[1]["weight"], self.layer.eps


class LayerQkv(NamedTuple):
    """It holds the result of our GEMM, which is the stream's latest kernel."""

    rows: Tensor
    norms: HeadNorms | None
    forward_meta: Any

    def for_fastdeploy(self) -> Tensor:
        return self.norms.layer(self.rows, self.forward_meta) if self.norms else self.rows

    def numbers(self) -> NDArray[np.float64]:
        """Return what our op will rotate, for a layer's trial."""
        rows = numbers_of(self.rows)
        if self.norms:
            *gains, epsilon = self.norms.arguments()
            ends = np.cumsum([self.norms.layer.q_size, self.norms.layer.kv_size])
            for columns, gain in zip(np.hsplit(rows, ends), map(numbers_of, gains), strict=False):
                heads = columns.reshape(len(rows), -1, len(gain))
                normed = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * gain
                columns[:] = normed.reshape(columns.shape)
        return rows


def _taking_layer_qkv(theirs: Function) -> Function:
    @functools.wraps(theirs)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if arguments and type(arguments[0]) is LayerQkv:
            arguments = arguments[0].for_fastdeploy(), *arguments[1:]
        return theirs(*arguments, **keywords)

    return call


class AttentionReplacement(OpReplacement):
    def __init__(self, meaning: Meaning, *rest: Any) -> None:
        super().__init__(meaning, *rest)
        self.theirs = self.theirs and _taking_layer_qkv(self.theirs)

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        if not arguments or type(given := arguments[0]) is not LayerQkv:
            return super().serve(arguments, keywords)
        values = given.rows, *arguments[1:]
        if self._form and self._configuration_of:
            self._require_trial(self._form, values)
        norms = given.norms.arguments() if given.norms else (None, None, 0.0)
        return entry_points().layer_attention(*values, *norms, True)


class LayerAttention:
    """This calls a decoder layer's attention. `op_form` is the form of our op, if ours is in place."""

    def __init__(self, layer: Any, norms: HeadNorms | None, op_form: str | None) -> None:
        self._layer, self._norms, self._has_our_op = layer, norms, op_form == _FORM
        self._backend, self._takes_layer_qkv = None, False
        try:
            known(layer.forward, "Attention.forward")
        except UnknownError:
            self._has_our_op = False

    def _reaches_our_op(self, backend: Any) -> bool:
        if not self._has_our_op or type(backend).__name__ != "AppendAttentionBackend":
            return False
        try:
            for method in (backend.forward, backend.forward_mixed, getattr(sys.modules[CALLING_MODULE], OP)):
                known(method)
            # With these, FastDeploy's Python reads `qkv`.
            refuse_unless(backend, use_output=False, head_wise_swa_ratio=0)
        except UnknownError:
            return False
        return True

    def __call__(self, rows: Tensor, forward_meta: Any) -> Tensor:
        if forward_meta.attn_backend is not self._backend:
            self._backend = forward_meta.attn_backend
            self._takes_layer_qkv = self._reaches_our_op(self._backend)
        qkv = LayerQkv(rows, self._norms, forward_meta)
        attended: Tensor = self._layer(
            qkv=qkv if self._takes_layer_qkv else qkv.for_fastdeploy(), forward_meta=forward_meta
        )
        return attended
