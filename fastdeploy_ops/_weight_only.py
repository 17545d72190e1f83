"""The ops on int8 and int4 weights, with the arguments and defaults of `paddle.nn.quant`."""

from typing import Any

from paddle import Tensor

from fastdeploy_ops._checks import checked_integer
from fastdeploy_ops._dispatch import entry_points, op

# Paddle packs weights in one way from sm_75 on, and in another for sm_70.
FIRST_ARCH = 75


def _check_arch(caller: str, arch: int | None) -> None:
    if arch is not None:
        checked_integer(caller, "arch", arch, FIRST_ARCH, 999)


@op
def weight_quantize(
    x: Tensor, algo: str = "weight_only_int8", arch: int | None = None, group_size: int = -1
) -> tuple[Tensor, Tensor]:
    """Quantise a weight, and pack it in Paddle's layout.

    Args:
        x: float16 or bfloat16 [K, N]. K is a multiple of 64, and N of 16.
        algo: "weight_only_int8" or "weight_only_int4".
        arch: None, or 75 and later. All of these have the same layout.
        group_size: 64 or 128 for a scale for each such group along K, or -1 for one for each output.

    Returns:
        The codes, as int8 [N, K] or [N / 2, K], and the scales in `x`'s dtype, as [N] or [groups, N].
    """
    _check_arch("weight_quantize", arch)
    codes, scales = entry_points().weight_quantize(x, algo, group_size)
    if group_size == -1:
        return codes, scales.reshape([-1])
    return codes, scales


@op
def weight_dequantize(
    x: Tensor,
    scale: Tensor,
    algo: str = "weight_only_int8",
    out_dtype: Any = "float16",
    group_size: int = -1,
    *,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Unpack what `weight_quantize` returned, to a weight [K, N] in the dtype of `scale`.

    As in Paddle, `out_dtype` is not used. `zero_points` are as in `weight_only_linear`.
    """
    weight: Tensor = entry_points().weight_dequantize(x, scale, algo, group_size, zero_points)
    return weight


@op
def weight_only_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weight_dtype: str = "int8",
    arch: int | None = None,
    group_size: int = -1,
    *,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Multiply rows by a packed weight, and add the bias. Sums are in float32.

    Args:
        x: float16 or bfloat16 [..., K], with up to four axes.
        weight: The codes from `weight_quantize`, ours or Paddle's.
        bias: [N], in `x`'s dtype.
        weight_scale: The scales from `weight_quantize`, in `x`'s dtype. They must be given.
        weight_dtype: "int8" or "int4".
        arch: None, or 75 and later. All of these have the same layout.
        group_size: As it was given to `weight_quantize`.
        zero_points: uint8, in the shape of the scales. A weight is `(code - zero point) * scale`. The default
            is 8 for int4 and 128 for int8. For int4, a zero point above 16 counts as 16.

    Returns:
        [..., N], in `x`'s dtype.
    """
    _check_arch("weight_only_linear", arch)
    out: Tensor = entry_points().weight_only_linear(
        x, weight, weight_scale, bias, weight_dtype, group_size, zero_points
    )
    return out
