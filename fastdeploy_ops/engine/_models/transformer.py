"""The transformer that all the families share. Only its products of many rows on a GPU are Paddle's."""

import copy
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._models.dense_block import DenseBlock, DenseParts, dense_blocks
from fastdeploy_ops.engine._models.experts import Experts
from fastdeploy_ops.engine._models.layers import Linear, ResidualStream, RmsNorm, Rows
from fastdeploy_ops.engine._models.reader import Reader
from fastdeploy_ops.engine._models.uploads import load, matrix_dtype, to_tensor
from fastdeploy_ops.engine._models.weight import Weight
from fastdeploy_ops.presses import ModelInfo

# Takes the layer's index, a function for some rows of the attention block's input, and the layer's QKV.
Attend = Callable[[int, Callable[[Rows], Tensor], Tensor], Tensor]
_FINGERPRINT_ROWS = 1024


class Layer:
    def __init__(self, config: Config, reader: Reader, prefix: str, has_experts: bool) -> None:
        def linear(block: str, inputs: int, bias: bool, **outputs: int) -> Linear:
            names = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            return Linear.read(reader, inputs, names, bias)

        def norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(reader, f"{prefix}.{name}", size, config.epsilon)

        width, inner, biases = config.width, config.mlp_width, config.biases
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        self.q_end, self.k_end = q, q + kv
        self.attention_norm = norm("input_layernorm", width)
        self.qkv = linear("self_attn", width, biases.qkv, q=q, k=kv, v=kv)
        self.head_norms = [
            norm(f"self_attn.{x}_norm", config.head_size) for x in "qk" if config.family.norms_heads
        ]
        self.output = linear("self_attn", q, biases.output, o=width)
        self.mlp_norm = norm("post_attention_layernorm", width)
        self.experts: Experts | None = None
        block = "mlp"
        if config.mixture and has_experts:
            self.experts = Experts(reader, f"{prefix}.mlp", width, config.mixture)
            block, inner = "mlp.shared_experts", config.mixture.shared_width
        self.gate_up = linear(block, width, biases.mlp, gate=inner, up=inner) if inner else None
        self.down = linear(block, inner, biases.mlp, down=width) if inner else None
        self.block: DenseBlock | None = None

    def dense_parts(self) -> DenseParts | None:
        if self.experts or not (self.gate_up and self.down):
            return None
        return DenseParts(self.attention_norm, self.qkv, self.output, self.mlp_norm, self.gate_up, self.down)

    def add_mlp(self, stream: ResidualStream) -> None:
        if self.experts:
            normed = stream.normalized(self.mlp_norm)
            stream.add_with(functools.partial(self.experts.added_to, normed))
            if self.gate_up and self.down:
                stream.add(self.down, self.gate_up.gated(normed))
        elif self.gate_up and self.down:
            stream.add(self.down, stream.project(self.mlp_norm, self.gate_up, gated=True))

    def norm_keywords(self) -> dict[str, Any]:
        """With them, `rope_and_cache` takes the heads from `split(qkv, normalizes=False)`."""
        if not self.head_norms:
            return {}
        q, k = self.head_norms
        return {"q_norm_weight": q.weight, "k_norm_weight": k.weight, "epsilon": q.epsilon}

    def split(self, qkv: Tensor, normalizes: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, ready for RoPE."""
        q, k, v = qkv[:, : self.q_end], qkv[:, self.q_end : self.k_end], qkv[:, self.k_end :]
        if self.head_norms and normalizes:
            q = self.head_norms[0].per_head(q)
            k = self.head_norms[1].per_head(k)
        return q, k, v


def join_layers(layers: Sequence[Layer]) -> None:
    for layer, block in zip(layers, dense_blocks([layer.dense_parts() for layer in layers]), strict=True):
        layer.block = block


def run_layers(layers: Sequence[Layer], stream: ResidualStream, attend: Attend, wanted: Rows) -> None:
    qkv = None
    for index, layer in enumerate(layers):
        if qkv is None:
            qkv = stream.project(layer.attention_norm, layer.qkv)
        attended = attend(index, functools.partial(stream.normalized_rows, layer.attention_norm), qkv)
        if layer is layers[-1]:
            stream.keep(wanted)
            attended = wanted(attended)
        if layer.block and layer.block.suits(attended):
            qkv = layer.block(stream, attended)
        else:
            stream.add(layer.output, attended)
            layer.add_mlp(stream)
            qkv = None


def weights_for_a_token(layers: Sequence[Layer], config: Config) -> int:
    """Return how many numbers of these layers and of the head a token is multiplied by."""
    linears = (part for layer in layers for part in vars(layer).values() if isinstance(part, Linear))
    count = config.vocab * config.width + sum(math.prod(linear.weight.shape) for linear in linears)
    if mixture := config.mixture:
        with_experts = sum(layer.experts is not None for layer in layers)
        count += with_experts * mixture.top_k * 3 * mixture.width * config.width
    return count


class _OutputWeights(Sequence[Tensor]):
    """Transposed, in the compute dtype, when a press asks."""

    def __init__(self, layers: list[Layer], dtype: Any) -> None:
        self._weights, self._dtype = [layer.output.weight for layer in layers], dtype

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self._weights[index].transposed(self._dtype)


class Model:
    def __init__(self, config: Config, reader: Reader, name: str) -> None:
        dtype, shape = reader.dtype, (config.vocab, config.width)
        self.config, self._dtype = config, dtype
        has_only_head = (
            config.ties_embeddings
            and not reader.has_matrix("model.embed_tokens")
            and reader.has_matrix("lm_head")
        )
        embeddings = reader.matrix("lm_head" if has_only_head else "model.embed_tokens", *shape)
        self.embeddings = load([embeddings], dtype)
        with_experts = config.mixture.layers if config.mixture else ()
        self.layers = [
            Layer(config, reader, f"model.layers.{index}", index in with_experts)
            for index in range(config.layers)
        ]
        join_layers(self.layers)
        self.norm = RmsNorm(reader, "model.norm", config.width, config.epsilon)
        is_tied = config.ties_embeddings and not reader.has_matrix("lm_head")
        head = embeddings if is_tied else reader.matrix("lm_head", *shape)
        head_dtype = matrix_dtype([head], dtype)
        self.head = Linear(
            Weight(self.embeddings if is_tied and head_dtype == dtype else load([head], head_dtype)),
            reader.biases({"lm_head": config.vocab}) if config.biases.head else None,
        )
        reader.check_all_taken()
        first_rows = embeddings.rows(0, _FINGERPRINT_ROWS).astype(np.float32)
        self.info = ModelInfo(
            frequencies=config.rope.frequencies,
            rope_gain=config.rope.gain,
            interleaved=config.family.interleaves_rope,
            output_weights=_OutputWeights(self.layers, self.embeddings.dtype),
            name=name,
            fingerprint=f"{zlib.crc32(first_rows.tobytes()):08x}",
        )

    def tensors(self) -> Iterator[Tensor]:
        yield self.embeddings
        of_layers = (part for layer in self.layers for part in (*vars(layer).values(), *layer.head_norms))
        for part in (self.norm, self.head, *of_layers):
            if isinstance(part, Linear | RmsNorm | Experts):
                yield from part.tensors()

    def adapted(
        self, caller: str, embeddings: NDArray[np.float32], adapter: Mapping[str, NDArray[np.float32]]
    ) -> "Model":
        """The model with other embeddings, and a LoRA adapter under PEFT's names."""
        unused = {name.removeprefix("base_model.model."): array for name, array in adapter.items()}
        if (scale := unused.pop("lora_scale", np.ones(1))).size != 1:
            refuse(caller, "data", "one number in 'lora_scale'", scale.shape)
        model = copy.copy(self)
        model.embeddings = to_tensor(embeddings, self._dtype, self.embeddings.place)
        model.layers = list(map(copy.copy, self.layers))
        for parts in map(vars, model.layers):
            linears = {name: part for name, part in parts.items() if isinstance(part, Linear)}
            parts["block"] = None
            parts |= {
                name: linear.adapted(caller, unused, scale.item(), self._dtype)
                for name, linear in linears.items()
            }
        if unused:
            refuse(caller, "data", "LoRA weights of this model's projections", min(unused))
        return model

    def hidden_states(self, tokens: Tensor, attend: Attend, wanted: Rows) -> ResidualStream:
        """Run a packed batch. `wanted` picks the rows that need logits."""
        stream = ResidualStream(ops.embedding_lookup(tokens, self.embeddings))
        run_layers(self.layers, stream, attend, wanted)
        return stream

    def logits(self, tokens: Tensor, attend: Attend, wanted: Rows) -> Tensor:
        return self.hidden_states(tokens, attend, wanted).project(self.norm, self.head)
