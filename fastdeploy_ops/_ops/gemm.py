"""The ops of custom_ops/gemm. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op


@op
def cutlass_scaled_mm(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
) -> None:
    """Multiply fp8 rows by a transposed fp8 weight, each with its scales, and add the bias.

    N and K are multiples of 16. Both operands have scales for each block of 128 along K, or neither has.

    Args:
        c: float16 or bfloat16 [M, N], written in place. The results.
        a: float8_e4m3fn [M, K].
        b: float8_e4m3fn [N, K].
        a_scales: float32 [R?, G?]. [1], [M, 1], or [M, K / 128] in blocks. It may have spare rows, and any
            strides.
        b_scales: float32 [S?, H?]. [1], [N, 1], or [N / 128, K / 128] in blocks. Quotients round up.
        bias: float16 or bfloat16 [N], or None.
    """
    return entry_points().cutlass_scaled_mm(
        c, a, b, a_scales, b_scales, bias,
    )


@op
def fused_linear(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    epsilon: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
    weight_format: str = "",
    weight_scale: Tensor | None = None,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Multiply rows by a weight, with the norm before it and the activation or residual after it.

    It computes `residual + gate(rms_norm(x) @ weight.T + bias)`, leaving out each part that is not given.
    Sums are in float32. Tensor cores need one 16-bit dtype for `x` and an unquantised `weight`, and rows that
    are multiples of 16 bytes. On the CPU, float32 rows with 16-bit weights give the results of float32
    weights from half the bytes. Only the CPU takes float32 rows with a quantised weight.

    Args:
        x: float32, float16 or bfloat16 [T, K].
        weight: int8, float32, float16, bfloat16 or float8_e4m3fn [P, Q]. By default it is [W, K], with a row
            for each of W outputs, as Hugging Face checkpoints store it.
        bias: float32, float16 or bfloat16 [W], or None, by keyword.
        norm_weight: float32, float16 or bfloat16 [K], or None, by keyword. With it, `x` goes through
            `rms_norm` first.
        epsilon: float, by keyword.
        gated: bool, by keyword. Apply `gated_silu`. The first half of the outputs are then the gates.
        residual: float32, float16 or bfloat16 [T, R], or None, by keyword. R is N.
        weight_format: str, one of `columns`, `int8`, `int4`, `fp8`, by keyword. `columns` is an unquantised
            [K, W], as Paddle stores it. The others are quantised. With `fp8`, the op quantises a 16-bit `x`.
        weight_scale: float32, float16 or bfloat16 [G?, S], or None, by keyword. A quantised weight's scales.
            Their shape gives the groups.
        zero_points: uint8 [G?, S], or None, by keyword. Those of an int8 or int4 weight.

    Returns:
        out: float32, float16 or bfloat16 [T, N]. N is W, or W / 2 if it is gated.
    """
    return entry_points().fused_linear(
        x, weight, bias, norm_weight, epsilon, gated, residual, weight_format, weight_scale, zero_points,
    )


@op
def weight_pack(
    x: Tensor,
    algo: str,
) -> Tensor:
    """Pack codes that are already quantised, such as AWQ's or GPTQ's, in Paddle's layout.

    K is a multiple of 64, and N of 16.

    Args:
        x: uint8 [K, N]. A code in each byte. For int4, one above 15 counts as 15.
        algo: str, one of `weight_only_int8`, `weight_only_int4`.

    Returns:
        out: int8 [P, K]. P is N for int8, and N / 2 for int4.
    """
    return entry_points().weight_pack(
        x, algo,
    )
