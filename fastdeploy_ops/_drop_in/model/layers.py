"""This module runs one of FastDeploy's decoder layers in few launches.

The norms, biases, SwiGLU and residuals go into the products. Under tensor parallelism the all-reduces are
FastDeploy's in number and order, so that one rank can fall back alone. The residual is then added after each,
by the next norm.
"""

import sys
from collections.abc import Hashable
from typing import Any

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.model.attention import HeadNorms, LayerAttention
from fastdeploy_ops._drop_in.model.weights import Experts, Product, refuse_unless
from fastdeploy_ops._upstream.methods import UnknownError, known

_DECODER_LAYERS = "Qwen2DecoderLayer.forward", "Qwen3DecoderLayer.forward", "Ernie4_5_DecoderLayer.forward"
_ATTENTIONS = "Qwen2Attention.forward", "Qwen3Attention.forward", "Ernie4_5_Attention.forward"
_MLPS = "Qwen2MLP.forward", "Qwen3MLP.forward", "Ernie4_5_MLP.forward"
_MIXTURES = "Qwen3MoeBlock.forward", "Ernie4_5_MoE.forward"
_COMMUNICATION_MODULE = "fastdeploy.distributed.communication"


def _check_method(method: Any, *expected: str) -> None:
    if not is_ours(method):
        known(method, *expected)


def _product(linear: Any) -> Product:
    known(linear.forward, "LinearBase.forward_cuda", "RowParallelLinear.forward_cuda")
    _check_method(linear.quant_method.apply)
    refuse_unless(linear, split_token=False, enable_all_reduce_fusion=False)
    return Product(linear)


def _summed_over_ranks(layer: Any, part: Tensor) -> Tensor:
    if not layer.reduce_results:
        return part
    total: Tensor = sys.modules[_COMMUNICATION_MODULE].tensor_model_parallel_all_reduce(part, layer.tp_group)
    return total


class _Norm:
    def __init__(self, layer: Any) -> None:
        known(layer.forward, "RMSNorm.forward")
        refuse_unless(layer, bias=None, quant_scale=None, begin_norm_axis=1, with_weight=True)
        refuse_unless(layer, split_x=False, allgather_out=False, enable_all_reduce_fusion=False)
        self._parameters, self.epsilon = layer._parameters, layer.eps

    @property
    def weight(self) -> Tensor:
        return self._parameters["weight"]  # type: ignore[no-any-return]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the normed sum, and the sum."""
        normed, total = entry_points().rms_norm(x, self.weight, self.epsilon, residual)
        return normed, x if residual is None else total


class _Mlp:
    def __init__(self, layer: Any) -> None:
        known(layer.forward, *_MLPS)
        _check_method(layer.act_fn.forward, "SiluAndMul.forward_cuda")
        refuse_unless(layer.act_fn, act_method="swiglu", bias=None, quant_scale=-1)
        refuse_unless(layer.act_fn, dequant_scales=None, shift=None, smooth=None)
        self._down_layer = layer.down_proj
        self.products = self._gate_up, self._down = _product(layer.up_gate_proj), _product(layer.down_proj)

    def added_to(self, x: Tensor, norm: _Norm) -> Tensor:
        return self._down.in_layer(self._gate_up.in_layer(x, norm.weight, norm.epsilon, True), residual=x)

    def over_ranks(self, normed: Tensor) -> Tensor:
        return _summed_over_ranks(
            self._down_layer, self._down.in_layer(self._gate_up.in_layer(normed, gated=True))
        )


class _Mixture:
    def __init__(self, layer: Any) -> None:
        self._layer, self._router = layer.experts, layer.gate._parameters
        known(self._layer.forward, "FusedMoE.forward")
        known(self._layer.forward_normal)
        _check_method(self._layer.quant_method.apply)
        known(layer.gate.forward, "LinearBase.forward_cuda")
        _check_method(layer.gate.quant_method.apply, "UnquantizedLinearMethod.apply")
        refuse_unless(layer.gate, with_bias=False, skip_quant=True)
        self.experts, self._shared = Experts(self._layer), None
        self.products: tuple[Product, ...] = ()
        if getattr(layer, "num_shared_experts", 0) > 0:
            self._shared = _Mlp(layer.shared_experts)
            self.products = self._shared.products
            for linear in (layer.shared_experts.up_gate_proj, layer.shared_experts.down_proj):
                refuse_unless(linear, with_bias=False)
            if self.products[0].format != self.products[1].format:
                raise UnknownError("the shared experts have two formats")

    def added_to(self, x: Tensor, norm: _Norm) -> Tensor:
        return self.experts.block(x, self._router["weight"], norm.weight, norm.epsilon, self.products)

    def over_ranks(self, normed: Tensor) -> Tensor:
        routed = _summed_over_ranks(self._layer, self.experts.block(normed, self._router["weight"]))
        return routed + self._shared.over_ranks(normed) if self._shared else routed


class FusedLayer:
    """A fused layer has the arguments and results of the decoder layer's `forward`.

    With one rank the first result has the residual in it, and the second is None.
    """

    def __init__(self, layer: Any, attention_form: str | None) -> None:
        self.layer, attention = layer, layer.self_attn
        known(layer.forward, *_DECODER_LAYERS)
        norms = None
        if known(attention.forward, *_ATTENTIONS) == "Qwen3Attention.forward":
            norms = HeadNorms(attention.qk_norm, layer.input_layernorm.weight.dtype)
        self._attention = LayerAttention(attention.attn, norms, attention_form)
        self._output_layer = attention.o_proj
        self._qkv, self._output = _product(attention.qkv_proj), _product(attention.o_proj)
        self._first_norm = _Norm(layer.input_layernorm)
        self._second_norm = _Norm(layer.post_attention_layernorm)
        self._mlp = _Mixture(layer.mlp) if known(layer.mlp.forward) in _MIXTURES else _Mlp(layer.mlp)
        self.experts = self._mlp.experts if isinstance(self._mlp, _Mixture) else None
        self.products = self._qkv, self._output, *self._mlp.products
        self._has_ranks = attention.o_proj.tp_size > 1
        if self._has_ranks and attention.o_proj.with_bias:
            raise UnknownError("the output projection has a bias")
        self._hooks = [
            hooks
            for part in layer.sublayers()
            for hooks in (part._forward_pre_hooks, part._forward_post_hooks)
        ]
        # A hook on the layer itself would see other results.
        self._hooks.append(layer._forward_post_hooks)

    def has_hooks(self) -> bool:
        return any(self._hooks)

    @property
    def attended_width(self) -> int:
        return self._output.inputs

    def configuration(self) -> Hashable:
        parts: list[Product | Experts] = [*self.products, *filter(None, [self.experts])]
        return (
            type(self.layer).__name__,
            self._first_norm.weight.dtype,
            *(one.configuration() for one in parts),
        )

    def __call__(
        self, forward_meta: Any, hidden_states: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if residual is None:
            x = hidden_states
            qkv = self._qkv.in_layer(x, self._first_norm.weight, self._first_norm.epsilon)
        else:
            normed, x = self._first_norm(hidden_states, residual)
            qkv = self._qkv.in_layer(normed)
        attended = self._attention(qkv, forward_meta)
        if not self._has_ranks:
            next_weight = self._mlp.products[0].weight if self._mlp.products else None
            x = self._output.in_layer(attended, residual=x, next_weight=next_weight)
            return self._mlp.added_to(x, self._second_norm), None
        normed, x = self._second_norm(
            _summed_over_ranks(self._output_layer, self._output.in_layer(attended)), x
        )
        return self._mlp.over_ranks(normed), x
