"""This rival is a Llama's greedy decode step in PyTorch, with compiled layers and an unpaged cache."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers import Call, random_weight
from benchmarks.support.shapes import CONTEXT, SHAPES, Shape

_LARGEST_BATCH = 128
# Each model and batch size is a separate compilation.
torch._dynamo.config.recompile_limit = 32


def normalized(x: Tensor, gains: Tensor) -> Tensor:
    return functional.rms_norm(x, [len(gains)], gains)


def rotated(heads: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), half = angles, heads.shape[-1] // 2
    return heads * cos + torch.cat([-heads[..., half:], heads[..., :half]], -1) * sin


def layer(
    x: Tensor, matrices: list[Tensor], gains: Tensor, angles: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    qkv, output, gate_up, down = matrices
    batch, kv_heads, _, head_size = keys.shape
    heads = (normalized(x, gains) @ qkv.T).reshape(batch, -1, 1, head_size)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    keys[:, :, -1:] = rotated(k, angles)
    values[:, :, -1:] = v
    attended = functional.scaled_dot_product_attention(rotated(q, angles), keys, values, enable_gqa=True)
    x = x + attended.flatten(1) @ output.T
    both, inner = normalized(x, gains) @ gate_up.T, down.shape[1]
    return x + (functional.silu(both[:, :inner]) * both[:, inner:]) @ down.T


def decode_step(shape: Shape, batch: int) -> Call:
    cache_shape = batch, shape.kv_heads, CONTEXT, shape.head_size
    layers = [
        (
            [random_weight(*size) for size in shape.matrices],
            random_weight(*cache_shape),
            random_weight(*cache_shape),
        )
        for _ in range(shape.layers)
    ]
    head, tokens = random_weight(shape.vocab, shape.width), torch.arange(batch, device="cuda")
    gains, angles = 1 + random_weight(shape.width), 0.7 + random_weight(2, shape.head_size)

    compiled = torch.compile(layer, dynamic=False)

    def step() -> Tensor:
        x = head[tokens]
        for matrices, keys, values in layers:
            x = compiled(x, matrices, gains, angles, keys, values)
        return (normalized(x, gains) @ head.T).argmax(1)

    return step


def cases(batch: int) -> Iterator[tuple[str, str, Call]]:
    for name in ("1B", "8B") if batch <= _LARGEST_BATCH else ():
        yield f"LLM.step, {name}", "PyTorch", decode_step(SHAPES[name], batch)
