"""The ops of custom_ops/quantization. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from typing import Any, NamedTuple, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as


@op
def dynamic_per_token_scaled_fp8_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: float,
) -> None:
    """Quantise each row to fp8 by its own scale: its largest magnitude over 448.

    Args:
        out: float8_e4m3fn [X?, Y?, N?, H], written in place. The codes. It may have spare rows.
        input: float32, float16 or bfloat16 [A?, B?, T?, H].
        scales: float32 [U?, V?, S], written in place. One for each row, in any shape.
        scale_ub: float. If it is positive, it caps the largest magnitude.
    """
    return entry_points().dynamic_per_token_scaled_fp8_quant(
        out, input, scales, scale_ub,
    )


@op
def dynamic_scaled_fp8_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
) -> None:
    """Raise the scale to the largest finite magnitude over 448, and apply `static_scaled_fp8_quant`.

    Args:
        out: float8_e4m3fn [X?, Y?, N?, H], written in place. The codes. It may have spare rows.
        input: float32, float16 or bfloat16 [A?, B?, T?, H].
        scale: float32 [1], written in place. Pass 0 for a scale of this input alone.
    """
    return entry_points().dynamic_scaled_fp8_quant(
        out, input, scale,
    )


@overload
def fused_mask_swiglu_fp8_quant(
    input: Tensor,
    token_nums_per_expert: Tensor,
    block_size: int,
) -> list[Tensor]:
    ...
@overload
def fused_mask_swiglu_fp8_quant(
    input: Tensor,
    token_nums_per_expert: Tensor,
    block_size: int,
    use_ue8m0: bool,
) -> list[Tensor]:
    ...
@op
@shown_as("""
    input token_nums_per_expert block_size
""")
def fused_mask_swiglu_fp8_quant(*arguments: Any, **keywords: Any) -> Any:
    """Apply `group_swiglu_with_masked` and then `masked_per_token_quant`, in one pass and with the same bits.

    Args:
        input: float32, float16 or bfloat16 [E, C, G].
        token_nums_per_expert: int32 or int64 [E]. Each expert's rows. Its later ones are neither read nor
            written.
        block_size: int. The channels of a run. The last may have fewer.

    Returns:
        codes: float8_e4m3fn [E, C, I]. I is G / 2.
        scales: int32 or float32 [E, C, R]. The strides are (R C, 1, C).

    The form `ue8m0`, of FastDeploy 2.5, 2.6, takes `(input, token_nums_per_expert, block_size, use_ue8m0)`.
    It has one more option. With that, C is rounded up to 4 in the scales' strides.
        use_ue8m0: bool. As in `per_token_quant`, but without adding 5e-7.
    """
    return call_form("fused_mask_swiglu_fp8_quant", arguments, keywords)


@op
def group_swiglu_with_masked(
    x: Tensor,
    counts: Tensor,
) -> Tensor:
    """Apply `gated_silu` to the rows that each expert has.

    Args:
        x: float32, float16 or bfloat16 [E, C, G].
        counts: int32 or int64 [E]. Each expert's rows. Its later ones are neither read nor written.

    Returns:
        out: float32, float16 or bfloat16 [E, C, I]. I is G / 2.
    """
    return entry_points().group_swiglu_with_masked(
        x, counts,
    )


@op
def masked_per_token_quant(
    input: Tensor,
    recv_expert_count: Tensor,
    block_size: int,
) -> list[Tensor]:
    """Apply `per_token_quant` to the rows that each expert has.

    Args:
        input: float32, float16 or bfloat16 [E, C, H].
        recv_expert_count: int32 or int64 [E]. Each expert's rows. Its later ones are neither read nor
            written.
        block_size: int. The channels of a run. The last may have fewer.

    Returns:
        codes: float8_e4m3fn [E, C, H].
        scales: int32 or float32 [E, C, R]. The strides are (R C, 1, C).
    """
    return entry_points().masked_per_token_quant(
        input, recv_expert_count, block_size,
    )


@overload
def per_token_quant(
    input: Tensor,
    block_size: int,
) -> list[Tensor]:
    ...
@overload
def per_token_quant(
    input: Tensor,
    block_size: int,
    use_ue8m0: bool,
) -> list[Tensor]:
    ...
@op
@shown_as("""
    input block_size
""")
def per_token_quant(*arguments: Any, **keywords: Any) -> Any:
    """Quantise to fp8, with a scale for each token and run of channels.

    With a the run's largest magnitude, and at least 1e-10, a code is `fp8(x * 448 / a)` and the scale `a /
    448`. If `PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE` is not 0, a is first multiplied by 7. NaN stays NaN,
    and does not affect a.

    Args:
        input: float32, float16 or bfloat16 [T, H].
        block_size: int. The channels of a run. The last may have fewer.

    Returns:
        codes: float8_e4m3fn [T, H].
        scales: int32 or float32 [T, R]. R is the number of runs.

    The form `ue8m0`, of FastDeploy 2.6, takes `(input, block_size, use_ue8m0)`. It has one more option.
        use_ue8m0: bool. Raise each scale to 1e-10, add 5e-7, and round it up to a power of two. The scales
            are then int32, each with the exponent bytes of four runs.
    """
    return call_form("per_token_quant", arguments, keywords)


@overload
def per_token_quant_padding(
    input: Tensor,
    block_size: int,
) -> list[Tensor]:
    ...
@overload
def per_token_quant_padding(
    input: Tensor,
    block_size: int,
    use_ue8m0: bool,
) -> list[Tensor]:
    ...
@op
@shown_as("""
    input block_size
""")
def per_token_quant_padding(*arguments: Any, **keywords: Any) -> Any:
    """Like `per_token_quant`, with the scales laid out for DeepGEMM.

    Args:
        input: float32, float16 or bfloat16 [T, H].
        block_size: int. The channels of a run. The last may have fewer.

    Returns:
        codes: float8_e4m3fn [T, H].
        scales: int32 or float32 [P, R]. P is T rounded up to 4, and the strides are (1, P). The added rows
            are zeros.

    The form `ue8m0`, of FastDeploy 2.6, takes `(input, block_size, use_ue8m0)`. It has one more option.
        use_ue8m0: bool. Raise each scale to 1e-10, add 5e-7, and round it up to a power of two. The scales
            are then int32, each with the exponent bytes of four runs.
    """
    return call_form("per_token_quant_padding", arguments, keywords)


class QuantizedNormResult(NamedTuple):
    """What `rms_norm_quant` returns."""

    codes: Tensor
    scales: Tensor
    residual_out: Tensor | None


@op
def rms_norm_quant(
    x: Tensor,
    norm_weight: Tensor,
    epsilon: float,
    *,
    residual: Tensor | None = None,
    padded: bool = False,
    use_ue8m0: bool = False,
) -> QuantizedNormResult:
    """Apply `rms_norm` and then `per_token_quant`, with runs of 128 channels.

    On a GPU it is one pass, for 16-bit rows of up to 16,384 channels in whole runs.

    Args:
        x: float32, float16 or bfloat16 [T, H].
        norm_weight: float32, float16 or bfloat16 [H].
        epsilon: float.
        residual: float32, float16 or bfloat16 [T, H], or None, by keyword.
        padded: bool, by keyword. Lay out the scales as `per_token_quant_padding` does.
        use_ue8m0: bool, by keyword. Raise each scale to 1e-10, add 5e-7, and round it up to a power of two.
            The scales are then int32, each with the exponent bytes of four runs.

    Returns:
        codes: float8_e4m3fn [T, H].
        scales: int32 or float32 [P, R]. P is T, unless it is padded.
        residual_out: float32, float16 or bfloat16 [T, H], None without `residual`. `x + residual`, the next
            layer's residual.
    """
    return QuantizedNormResult._make(entry_points().rms_norm_quant(
        x, norm_weight, epsilon, residual, padded, use_ue8m0,
    ))


@op
def static_scaled_fp8_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
) -> None:
    """Quantise to `fp8(x * (1 / scale))`. A scale of 0 gives codes of 0.

    Args:
        out: float8_e4m3fn [X?, Y?, N?, H], written in place. The codes. It may have spare rows.
        input: float32, float16 or bfloat16 [A?, B?, T?, H].
        scale: float32 [1].
    """
    return entry_points().static_scaled_fp8_quant(
        out, input, scale,
    )
