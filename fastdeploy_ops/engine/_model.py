"""The transformer. Matrix products and norms are Paddle's, and the rest is this package's ops."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.engine._checkpoint import Weights
from fastdeploy_ops.engine._config import Config

Rows = Callable[[Tensor], Tensor]


def _tensor(array: NDArray[np.float32], dtype: str) -> Tensor:
    if dtype == "bfloat16":
        return paddle.to_tensor(array.astype(ml_dtypes.bfloat16).view(np.uint16))
    return paddle.to_tensor(array.astype(dtype, copy=False))


class Linear:
    """Several projections of one input, as one product."""

    def __init__(
        self, weights: Weights, dtype: str, inputs: int, outputs: dict[str, int], bias: bool
    ) -> None:
        matrices = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        self.weight = _tensor(np.ascontiguousarray(np.concatenate(matrices).T), dtype)
        self.bias = _tensor(np.concatenate(biases), dtype) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y = paddle.matmul(x, self.weight)
        return y if self.bias is None else y.add_(self.bias)


class RmsNorm:
    """Normalises each run of `size` columns, in float32."""

    def __init__(self, weights: Weights, name: str, size: int, epsilon: float) -> None:
        self.gain, self.epsilon = paddle.to_tensor(weights.take(f"{name}.weight", size)), epsilon

    def __call__(self, x: Tensor) -> Tensor:
        size = self.gain.shape[0]
        if x.shape[1] != size or x.dtype != paddle.float32:
            return self(x.astype("float32").reshape([-1, size])).astype(x.dtype).reshape(x.shape)
        inverse = paddle.dot(x, x).scale_(1 / size, self.epsilon).rsqrt_()
        return (x * inverse[:, None]).multiply_(self.gain)


class Layer:
    def __init__(self, config: Config, weights: Weights, dtype: str, index: int) -> None:
        def linear(block: str, inputs: int, bias: bool, **outputs: int) -> Linear:
            names = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            return Linear(weights, dtype, inputs, names, bias)

        def norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(weights, f"{prefix}.{name}", size, config.epsilon)

        prefix, width, inner = f"model.layers.{index}", config.width, config.mlp_width
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        self.q_end, self.k_end = q, q + kv
        self.attention_norm = norm("input_layernorm", width)
        self.qkv = linear("self_attn", width, config.qkv_bias, q=q, k=kv, v=kv)
        self.head_norms = [norm(f"self_attn.{x}_norm", config.head_size) for x in "qk" if config.norms_heads]
        self.output = linear("self_attn", q, config.output_bias, o=width)
        self.mlp_norm = norm("post_attention_layernorm", width)
        self.gate_up = linear("mlp", width, config.mlp_bias, gate=inner, up=inner)
        self.down = linear("mlp", inner, config.mlp_bias, down=width)

    def before_attention(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv(self.attention_norm(hidden))
        q, k, v = qkv[:, : self.q_end], qkv[:, self.q_end : self.k_end], qkv[:, self.k_end :]
        return (self.head_norms[0](q), self.head_norms[1](k), v) if self.head_norms else (q, k, v)

    def after_attention(self, hidden: Tensor, attended: Tensor) -> None:
        hidden.add_(self.output(attended))
        hidden.add_(self.down(ops.gated_silu(self.gate_up(self.mlp_norm(hidden)))))


class Model:
    def __init__(self, config: Config, weights: Weights, dtype: str) -> None:
        self.config = config
        shape = config.vocab, config.width
        self.embeddings = _tensor(weights.take("model.embed_tokens.weight", *shape), dtype)
        self.layers = [Layer(config, weights, dtype, index) for index in range(config.layers)]
        self.norm = RmsNorm(weights, "model.norm", config.width, config.epsilon)
        is_tied = config.ties_embeddings and "lm_head.weight" not in weights
        self.head = self.embeddings if is_tied else _tensor(weights.take("lm_head.weight", *shape), dtype)
        weights.check_all_taken()

    def logits(
        self, tokens: Tensor, positions: Tensor, angles: list[Tensor], cache: PagedCache, wanted: Rows
    ) -> Tensor:
        """Run a packed batch inside a step of the cache. `wanted` picks the rows that need logits."""
        hidden = paddle.nn.functional.embedding(tokens, self.embeddings)
        for index, layer in enumerate(self.layers):
            attended = cache.attend(index, *layer.before_attention(hidden), positions, *angles)
            if layer is self.layers[-1]:
                hidden, attended = wanted(hidden), wanted(attended)
            layer.after_attention(hidden, attended)
        return paddle.matmul(self.norm(hidden), self.head, transpose_y=True)
