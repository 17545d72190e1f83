"""The transformer. The matrix products are Paddle's, and everything else is this package's ops."""

import copy
import zlib
from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._checkpoint import Weights
from fastdeploy_ops.engine._config import Config
from fastdeploy_ops.presses import ModelInfo

Rows = Callable[[Tensor], Tensor]
# Takes the layer's index, the attention block's input, and q, k and v.
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor], Tensor]
Arrays = dict[str, NDArray[np.float32]]


def _tensor(array: NDArray[np.float32], dtype: str) -> Tensor:
    if dtype == "bfloat16":
        return paddle.to_tensor(array.astype(ml_dtypes.bfloat16).view(np.uint16))
    return paddle.to_tensor(array.astype(dtype, copy=False))


def to_float32(tensor: Tensor) -> NDArray[np.float32]:
    array = tensor.numpy()
    # Paddle gives bfloat16 as its bits.
    numbers = array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array
    return numbers.astype(np.float32, copy=False)


class Linear:
    """Several projections of one input, as one product."""

    def __init__(
        self, weights: Weights, dtype: str, inputs: int, outputs: dict[str, int], bias: bool
    ) -> None:
        matrices = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        self.weight = _tensor(np.ascontiguousarray(np.concatenate(matrices).T), dtype)
        self.bias = _tensor(np.concatenate(biases), dtype) if bias else None
        self._outputs, self._dtype = outputs, dtype

    def __call__(self, x: Tensor) -> Tensor:
        y = paddle.matmul(x, self.weight)
        return y if self.bias is None else ops.add_rows(y, self.bias)

    def adapted(self, caller: str, adapter: Arrays, scale: float) -> Callable[[Tensor], Tensor]:
        """Adds the LoRA pairs that have these projections' names, and takes them out of `adapter`."""
        downs, ups, start, (inputs, width) = [], [], 0, self.weight.shape
        for name, size in self._outputs.items():
            down, up = (adapter.pop(f"{name}.lora_{half}.weight", None) for half in "AB")
            if (
                down is not None
                and up is not None
                and down.shape[1:] == (inputs,)
                and up.shape == (size, len(down))
            ):
                downs.append(down)
                ups.append(np.pad(up * scale, [(start, width - start - size), (0, 0)]))
            elif down is not None or up is not None:
                expected = f"lora_A of shape [rank, {inputs}] and lora_B of shape [{size}, rank] for {name}"
                refuse(caller, "data", expected, [getattr(half, "shape", None) for half in (down, up)])
            start += size
        if not downs:
            return self
        first, second = (
            _tensor(np.ascontiguousarray(x.T), self._dtype) for x in (np.vstack(downs), np.hstack(ups))
        )
        return lambda x: ops.add_rows(self(x), paddle.matmul(paddle.matmul(x, first), second))


class RmsNorm:
    def __init__(self, weights: Weights, dtype: str, name: str, size: int, epsilon: float) -> None:
        self.weight = _tensor(weights.take(f"{name}.weight", size), dtype)
        self.epsilon = epsilon

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum."""
        out, total = ops.rms_norm(x, self.weight, self.epsilon, residual=residual)
        return out, x if total is None else total

    def per_head(self, heads: Tensor) -> Tensor:
        return ops.rms_norm_per_head(heads, self.weight, self.epsilon)


class Layer:
    def __init__(self, config: Config, weights: Weights, dtype: str, index: int) -> None:
        def linear(block: str, inputs: int, bias: bool, **outputs: int) -> Linear:
            names = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            return Linear(weights, dtype, inputs, names, bias)

        def norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(weights, dtype, f"{prefix}.{name}", size, config.epsilon)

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

    def project(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv(normed)
        q, k, v = qkv[:, : self.q_end], qkv[:, self.q_end : self.k_end], qkv[:, self.k_end :]
        if self.head_norms:
            q = self.head_norms[0].per_head(q)
            k = self.head_norms[1].per_head(k)
        return q, k, v

    def mlp(self, normed: Tensor) -> Tensor:
        return self.down(ops.gated_silu(self.gate_up(normed)))


class Model:
    def __init__(self, config: Config, weights: Weights, dtype: str, name: str) -> None:
        self.config, self._dtype = config, dtype
        shape = config.vocab, config.width
        embeddings = weights.take("model.embed_tokens.weight", *shape)
        self.embeddings = _tensor(embeddings, dtype)
        self.layers = [Layer(config, weights, dtype, index) for index in range(config.layers)]
        self.norm = RmsNorm(weights, dtype, "model.norm", config.width, config.epsilon)
        is_tied = config.ties_embeddings and "lm_head.weight" not in weights
        self.head = self.embeddings if is_tied else _tensor(weights.take("lm_head.weight", *shape), dtype)
        weights.check_all_taken()
        self.info = ModelInfo(
            frequencies=config.rope.frequencies,
            rope_gain=config.rope.gain,
            output_weights=[layer.output.weight for layer in self.layers],
            name=name,
            fingerprint=f"{zlib.crc32(embeddings[:1024].tobytes()):08x}",
        )

    def adapted(
        self, caller: str, embeddings: NDArray[np.float32], adapter: Mapping[str, NDArray[np.float32]]
    ) -> "Model":
        """The model with other embeddings, and a LoRA adapter under PEFT's names."""
        unused = {name.removeprefix("base_model.model."): array for name, array in adapter.items()}
        if (scale := unused.pop("lora_scale", np.ones(1))).size != 1:
            refuse(caller, "data", "one number in 'lora_scale'", scale.shape)
        model = copy.copy(self)
        model.embeddings, model.layers = _tensor(embeddings, self._dtype), list(map(copy.copy, self.layers))
        for parts in map(vars, model.layers):
            parts |= {
                n: x.adapted(caller, unused, scale.item()) for n, x in parts.items() if isinstance(x, Linear)
            }
        if unused:
            refuse(caller, "data", "LoRA weights of this model's projections", min(unused))
        return model

    def logits(self, tokens: Tensor, attend: Attend, wanted: Rows) -> Tensor:
        """Run a packed batch. `wanted` picks the rows that need logits."""
        # Each block's output joins the residual stream inside the next norm.
        hidden = ops.embedding_lookup(tokens, self.embeddings)
        residual = None
        for index, layer in enumerate(self.layers):
            normed, residual = layer.attention_norm(hidden, residual)
            attended = attend(index, normed, *layer.project(normed))
            if layer is self.layers[-1]:
                residual = wanted(residual)
                attended = wanted(attended)
            normed, residual = layer.mlp_norm(layer.output(attended), residual)
            hidden = layer.mlp(normed)
        normed, _ = self.norm(hidden, residual)
        return paddle.matmul(normed, self.head, transpose_y=True)
