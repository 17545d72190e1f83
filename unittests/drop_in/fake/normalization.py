"""This module fakes the norm layer, and Paddle's `fused_rms_norm` as it imports it."""

import numpy as np

from unittests.drop_in.fake.tensors import tensor


def fused_rms_norm(
    x, norm_weight, norm_bias, epsilon, begin_norm_axis, bias=None, residual=None, *scales, **quantization
):
    total = x.numpy() if residual is None else x.numpy() + residual.numpy()
    rows = total.reshape(-1, norm_weight.shape[0]).astype(np.float64)
    out = rows / np.sqrt((rows**2).mean(1, keepdims=True) + epsilon) * norm_weight.numpy()
    out += 0 if norm_bias is None else norm_bias.numpy()
    return tensor(out.reshape(total.shape), total.dtype), tensor(total), None


class RMSNorm:
    def __init__(self, weight, begin_norm_axis=1, norm_bias=None):
        self.norm_func = fused_rms_norm
        self.settings = {"norm_weight": weight, "norm_bias": norm_bias, "begin_norm_axis": begin_norm_axis}

    def __call__(self, x, residual=None):
        unused = {"quant_scale": -1, "quant_round_type": 1, "quant_max_bound": 127, "quant_min_bound": -127}
        return self.norm_func(x, epsilon=1e-6, bias=None, residual=residual, **self.settings, **unused)
