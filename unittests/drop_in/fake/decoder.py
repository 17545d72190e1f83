"""This fake model has the attributes and method names of FastDeploy's, and computes in NumPy."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle

from fastdeploy_ops._drop_in.model.trials import numbers_of
from unittests.support.gemm_weights import Kind, product, random_weight

WIDTH, INNER = 256, 384


def rounded(numbers):
    return paddle.to_tensor(np.asarray(numbers).astype(ml_dtypes.bfloat16).view(np.uint16))


def parameter(array):
    tensor = paddle.to_tensor(array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)
    return paddle.base.framework.EagerParamBase.from_tensor(tensor, trainable=False)


class UnquantizedLinearMethod:
    def apply(self, layer, x):
        return rounded(layer.multiply(x))


class WeightOnlyLinearMethod:
    def __init__(self, weight_format):
        self.quant_config = SimpleNamespace(algo=f"weight_only_{weight_format}", weight_only_linear_arch=None)

    def apply(self, layer, x):
        return rounded(layer.multiply(x))


class LinearBase(paddle.nn.Layer):
    skip_quant, reduce_results, tp_size = False, False, 1

    def __init__(self, rng, weight_format, inputs, outputs, with_bias=False):
        super().__init__()
        self.kind, self.sizes, self.with_bias = Kind(weight_format, "outputs"), (inputs, outputs), with_bias
        self.quant_method = UnquantizedLinearMethod()
        if weight_format != "columns":
            self.quant_method = WeightOnlyLinearMethod(weight_format)
        self.forward = self.forward_cuda
        self.load(rng)

    def load(self, rng):
        self.stored = weight, scales, _ = random_weight(rng, self.kind, *self.sizes, ml_dtypes.bfloat16)
        self.weight = parameter(weight)
        if scales is not None:
            self.weight_scale = parameter(scales)
        if self.with_bias:
            self.bias = parameter(rng.standard_normal(self.sizes[1]).astype(ml_dtypes.bfloat16))

    def multiply(self, x):
        out = product(numbers_of(x), self.kind.format, *self.stored, False)
        return out + numbers_of(self.bias) if self.with_bias else out

    def forward_cuda(self, x):
        return self.quant_method.apply(self, x)


class RMSNorm(paddle.nn.Layer):
    eps, bias, offset = 1e-6, None, 0

    def __init__(self, rng):
        super().__init__()
        self.weight = parameter(rng.uniform(0.5, 1.5, WIDTH).astype(ml_dtypes.bfloat16))

    def forward(self, x, residual):
        total = numbers_of(x) + (0 if residual is None else numbers_of(residual))
        normed = total / np.sqrt((total**2).mean(1, keepdims=True) + self.eps)
        return rounded(normed * (numbers_of(self.weight) + self.offset)), rounded(total)


class SiluAndMul(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.forward = self.forward_cuda

    def forward_cuda(self, x):
        gate, up = np.split(numbers_of(x), 2, 1)
        return rounded(gate / (1 + np.exp(-gate)) * up)


class Attention(paddle.nn.Layer):
    """Each call stands for a write to the cache."""

    def forward(self, qkv, forward_meta):
        forward_meta.writes += 1
        return rounded(sum(np.split(numbers_of(qkv), 3, 1)) / 2)


class Qwen2Attention(paddle.nn.Layer):
    def __init__(self, rng, weight_format):
        super().__init__()
        self.qkv_proj = LinearBase(rng, weight_format, WIDTH, 3 * WIDTH, with_bias=True)
        self.attn, self.o_proj = Attention(), LinearBase(rng, weight_format, WIDTH, WIDTH)

    def forward(self, forward_meta, x):
        return self.o_proj(self.attn(qkv=self.qkv_proj(x), forward_meta=forward_meta))


class Qwen2MLP(paddle.nn.Layer):
    def __init__(self, rng, weight_format):
        super().__init__()
        self.up_gate_proj, self.act_fn = LinearBase(rng, weight_format, WIDTH, 2 * INNER), SiluAndMul()
        self.down_proj = LinearBase(rng, weight_format, INNER, WIDTH)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_gate_proj(x)))


class Qwen2DecoderLayer(paddle.nn.Layer):
    def __init__(self, rng, weight_format):
        super().__init__()
        self.self_attn, self.mlp = Qwen2Attention(rng, weight_format), Qwen2MLP(rng, weight_format)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(rng), RMSNorm(rng)

    def forward(self, forward_meta, hidden_states, residual=None):
        normed, residual = self.input_layernorm(hidden_states, residual)
        normed, residual = self.post_attention_layernorm(self.self_attn(forward_meta, normed), residual)
        return self.mlp(normed), residual


class Qwen2Model(paddle.nn.Layer):
    def __init__(self, rng, weight_format):
        super().__init__()
        self.layers = paddle.nn.LayerList([Qwen2DecoderLayer(rng, weight_format) for _ in range(2)])
        self.norm = RMSNorm(rng)

    def forward(self, x, forward_meta):
        residual = None
        for layer in self.layers:
            x, residual = layer(forward_meta, x, residual)
        return self.norm(x, residual)[0]
