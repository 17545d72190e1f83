"""This fake mixture of experts has the attributes and method names of ERNIE's, and computes in NumPy."""

import ml_dtypes
import numpy as np
import paddle

from fastdeploy_ops._drop_in.model.trials import numbers_of
from unittests.drop_in.fake.decoder import WIDTH, LinearBase, Qwen2MLP, parameter, rounded
from unittests.support import moe
from unittests.support.gemm_weights import Kind

EXPERTS, TOP_K, INNER = 8, 2, 128


class MoEMethodBase:
    def apply(self, layer, x, gate):
        return self.apply_tp(layer, x, gate)


class CutlassMoEMethod(MoEMethodBase):
    moe_quant_type = "weight_only_int4"
    added_weight_attrs = "up_gate_proj_weight", "down_proj_weight"
    added_scale_attrs = "up_gate_proj_scale", "down_proj_scale"

    def compute_ffn(self, layer, rows, expert):
        return moe.expert_mlp(rows, moe.multiplier(layer.stored, expert, "int4", False))

    def apply_tp(self, layer, x, gate):
        rows, bias = numbers_of(x).astype(ml_dtypes.bfloat16), layer.gate_correction_bias.numpy()
        ids, weights = moe.chosen(moe.probabilities(numbers_of(gate(x))), bias, layer.top_k)
        out = np.zeros(rows.shape)
        for expert in np.unique(ids):
            tokens, j = np.nonzero(ids == expert)
            results = self.compute_ffn(layer, rows[tokens], expert).astype(np.float64)
            out[tokens] += moe.over_sums(weights)[tokens, j, None] * results
        return rounded(out)


class FusedMoE(paddle.nn.Layer):
    top_k, topk_method, reduce_results = TOP_K, "", False

    def __init__(self, rng):
        super().__init__()
        self.quant_method = CutlassMoEMethod()
        self.stored = moe.expert_weights(rng, EXPERTS, WIDTH, INNER, ml_dtypes.bfloat16, Kind("int4"))
        for name, array in self.stored.items():
            if array is not None:
                setattr(self, name, parameter(array))
        # It outweighs any probability, so that no choice depends on a rounding.
        self.gate_correction_bias = parameter(np.float32([rng.permutation(EXPERTS)]))

    def forward_normal(self, x, gate):
        return self.quant_method.apply(self, x, gate)

    def forward(self, x, gate):
        return self.forward_normal(x, gate)


class Ernie4_5_MoE(paddle.nn.Layer):
    num_shared_experts = 1

    def __init__(self, rng):
        super().__init__()
        self.gate, self.experts = LinearBase(rng, "columns", WIDTH, EXPERTS), FusedMoE(rng)
        self.gate.skip_quant, self.shared_experts = True, Qwen2MLP(rng, "int8")

    def forward(self, x):
        return rounded(numbers_of(self.experts(x, self.gate)) + numbers_of(self.shared_experts(x)))
