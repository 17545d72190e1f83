"""On the CPU, an unquantised weight moves to the layout that our product reads fastest."""

from typing import Any

from paddle import Tensor


def output_rows(weight: Any) -> Tensor:
    """Return a [K, N] weight as the contiguous [N, K] that `fused_linear` reads.

    The numbers move there, and `weight` keeps only its shape. So there is no second copy, and weights that
    are loaded again show by having memory.
    Paddle would write into a transposed view in the wrong order.
    """
    if weight._is_initialized():
        weight.output_rows = weight.detach().transpose([1, 0]).contiguous()
        weight._clear_data()
    rows: Tensor = weight.output_rows
    return rows
