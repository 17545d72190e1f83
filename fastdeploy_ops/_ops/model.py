"""The ops of custom_ops/model. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import NamedTuple

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op


@op
def add_rows(
    x: Tensor,
    addend: Tensor,
) -> Tensor:
    """Add a bias to every row of a matrix, or another matrix to it, in float32.

    Args:
        x: float32, float16 or bfloat16 [T, C], written in place, returned.
        addend: float32, float16 or bfloat16 [N?, C]. One row for all, or a row for each.
    """
    return entry_points().add_rows(
        x, addend,
    )


@op
def embedding_lookup(
    ids: Tensor,
    table: Tensor,
) -> Tensor:
    """Copy each token's row of a table. An id outside the table gets zeros.

    Args:
        ids: int64 [T].
        table: float32, float16 or bfloat16 [V, H].

    Returns:
        out: float32, float16 or bfloat16 [T, H].
    """
    return entry_points().embedding_lookup(
        ids, table,
    )


@op
def fused_rotary_position_encoding(
    query: Tensor,
    key: Tensor,
    position_ids: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
) -> None:
    """Rotate the first R channels of each query and key head, in float32.

    A pair (x, y) becomes `(x cos - y sin, y cos + x sin)`. A token whose position is outside the table stays
    as it is.

    Args:
        query: float32, float16 or bfloat16 [A?, Q, C], written in place. [T, heads, head_size] or [T, heads *
            head_size].
        key: float32, float16 or bfloat16 [B?, K, D], written in place. The same, with its own number of
            heads.
        position_ids: int32 [T].
        cos_sin_cache: float32, float16 or bfloat16 [L, R]. For each position, R / 2 cosines and then the
            sines.
        head_size: int.
        is_neox: bool. A pair is channels j and j + R / 2, and not 2j and 2j + 1.
    """
    return entry_points().fused_rotary_position_encoding(
        query, key, position_ids, cos_sin_cache, head_size, is_neox,
    )


@op
def gated_silu(
    gate_up: Tensor,
) -> Tensor:
    """Multiply the SiLU of each row's first half by its second half, in float32.

    Args:
        gate_up: float32, float16 or bfloat16 [T, C].

    Returns:
        out: float32, float16 or bfloat16 [T, I]. I is C / 2.
    """
    return entry_points().gated_silu(
        gate_up,
    )


@op
def gelu_tanh(
    input: Tensor,
) -> Tensor:
    """Compute `0.5 x (1 + tanh(0.7978845608 (x + 0.044715 x^3)))` in float32.

    Args:
        input: float32, float16 or bfloat16 [A?, B?, T?, D].

    Returns:
        out: float32, float16 or bfloat16 [A?, B?, T?, D].
    """
    return entry_points().gelu_tanh(
        input,
    )


class NormResult(NamedTuple):
    """What `rms_norm` returns."""

    out: Tensor
    residual_out: Tensor | None


@op
def rms_norm(
    x: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    *,
    residual: Tensor | None = None,
) -> NormResult:
    """Normalise each row by its root mean square, after adding a residual if there is one.

    With r = `x + residual`, rounded to the dtype, the result is `r * rsqrt(mean(r^2) + epsilon) *
    norm_weight`. It is computed in float32 and rounded once, as in Paddle's `fused_rms_norm`.

    Args:
        x: float32, float16 or bfloat16 [T, H].
        norm_weight: float32, float16 or bfloat16 [H].
        epsilon: float.
        residual: float32, float16 or bfloat16 [T, H], or None, by keyword.

    Returns:
        out: float32, float16 or bfloat16 [T, H].
        residual_out: float32, float16 or bfloat16 [T, H], None without `residual`. r, the next layer's
            residual.
    """
    return NormResult._make(entry_points().rms_norm(
        x, norm_weight, epsilon, residual,
    ))


@op
def rms_norm_per_head(
    x: Tensor,
    norm_weight: Tensor,
    epsilon: float,
) -> Tensor:
    """Apply `rms_norm` to each head of each row, as Qwen3 does to its queries and keys before RoPE.

    Args:
        x: float32, float16 or bfloat16 [T, C]. The heads side by side.
        norm_weight: float32, float16 or bfloat16 [D]. D is the head size, a divisor of C.
        epsilon: float.

    Returns:
        out: float32, float16 or bfloat16 [T, C].
    """
    return entry_points().rms_norm_per_head(
        x, norm_weight, epsilon,
    )
