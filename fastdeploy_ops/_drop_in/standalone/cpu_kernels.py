"""Our kernels serve what FastDeploy asks of Paddle, whose CPU build lacks it or has it only in float32."""

import operator
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from fastdeploy_ops import _ops
from fastdeploy_ops._checks import refuse
from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.hooks import after_method
from fastdeploy_ops._drop_in.model.rows import output_rows
from fastdeploy_ops._drop_in.standalone.overlay import Overlay

_SHORT_DTYPES = paddle.bfloat16, paddle.float16
_LAYERS = "fastdeploy.model_executor.layers"


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = output_rows(weight)
    if x.ndim == 2:
        return entry_points().fused_linear(x, rows, bias, None, 0.0, False, None, "", None, None)  # type: ignore[no-any-return]
    *leading, width = x.shape
    return product(x.reshape([-1, width]), weight, bias).reshape([*leading, rows.shape[0]])


def stored_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _ops.fused_linear(x, weight, bias=bias, weight_format="columns")


def _matmul(x: Tensor, y: Tensor, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(y, EagerParamBase) and y.ndim == 2 and not arguments and not keywords:
        return product(x, y)
    return paddle.matmul(x, y, *arguments, **keywords)


def _adapt_linear(module: ModuleType) -> None:
    def apply(self: Any, layer: Any, x: Tensor) -> Tensor:
        bias = layer.bias if layer.with_bias else None
        # A fused layer reads its router as FastDeploy stores it.
        if layer.skip_quant and x.ndim == 2:
            return stored_product(x, layer.weight, bias)
        return product(x, layer.weight, bias)

    module.UnquantizedLinearMethod.apply = apply
    # In 2.3 a row-parallel layer multiplies and adds by itself.
    vars(module).update(paddle=Overlay(paddle, matmul=_matmul, add=operator.add))


def _adapt_projection(layer_class: Any) -> None:
    """The output head and the draft model's projection each hold one of Paddle's parallel layers."""

    def use_our_product(self: Any, *arguments: Any, **keywords: Any) -> None:
        self.linear.linear = lambda x, weight, bias=None, name=None: product(x, weight, bias)

    after_method(layer_class, "__init__", use_our_product)


def _activate(layer: Any, x: Tensor) -> Tensor:
    if layer.act_method != "swiglu" or layer.quant_scale > 0 or layer.dequant_scales is not None:
        refuse("SiluAndMul", "act_method", "'swiglu' without quantisation, on the CPU", layer.act_method)
    if layer.bias is not None:
        x = x + layer.bias
    return entry_points().gated_silu(x)  # type: ignore[no-any-return]


def _adapt_activation(module: ModuleType) -> None:
    module.SiluAndMul.forward_cuda = _activate


def top_p_sampling(
    x: Tensor, ps: Tensor, *, topp_seed: Tensor | None = None, **unused: Any
) -> tuple[Any, Tensor]:
    """FastDeploy's own samplers draw with this, in the calls that ours delegate."""
    rows = x.shape[0]
    if (missing := rows - ps.shape[0]) > 0:
        # The draft model of 2.3 can have more rows than slots. Paddle reads past `ps`, and ours are greedy.
        ps = paddle.concat([ps.flatten(), paddle.zeros([missing], ps.dtype)])
    seeds = paddle.randint(0, 2**31 - 1, [rows]) if topp_seed is None else topp_seed
    tokens = _ops.sample_tokens(x.log(), seeds, paddle.zeros([rows], "int64"), top_p=ps).tokens.unsqueeze(1)
    return x.take_along_axis(tokens, 1), tokens


def _adapt_addition() -> None:
    """Paddle's CPU build adds no 16-bit numbers."""
    paddles = Tensor.__add__

    def add(x: Tensor, y: Any) -> Tensor:
        if x.dtype in _SHORT_DTYPES and isinstance(y, Tensor) and y.dtype == x.dtype:
            return paddles(x.astype("float32"), y.astype("float32")).astype(x.dtype)
        return paddles(x, y)

    Tensor.__add__ = add  # type: ignore[assignment, method-assign]


def _adapt_assignment() -> None:
    """Paddle's CPU build fails to assign an empty view, as the draft model does for a prompt of one token."""
    paddles = Tensor.__setitem__

    def assign(x: Tensor, index: Any, value: Any) -> None:
        paddles(x, index, value.clone() if isinstance(value, Tensor) and 0 in value.shape else value)

    Tensor.__setitem__ = assign  # type: ignore[assignment, method-assign]


def _keep_our_kernels(module: ModuleType) -> None:
    """Deterministic mode would put Triton kernels in their place. Ours do not depend on the batch either."""
    vars(module).update(init_deterministic_mode=lambda: None)


def adapt() -> None:
    _adapt_addition()
    _adapt_assignment()
    vars(paddle.tensor).update(top_p_sampling=top_p_sampling)
    after_import(f"{_LAYERS}.linear", _adapt_linear)
    after_import(f"{_LAYERS}.lm_head", lambda module: _adapt_projection(module.ParallelLMHead))
    after_import(f"{_LAYERS}.mtp_linear", lambda module: _adapt_projection(module.ParallelEHProjection))
    after_import(f"{_LAYERS}.batch_invariant_ops", _keep_our_kernels)
    after_import(f"{_LAYERS}.activation", _adapt_activation)
