"""These hooks make a FastDeploy on the CPU call what it would on Hopper, for the recording of its steps."""

import numpy as np
import paddle

from benchmarks.steps.recording import FASTDEPLOY
from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.model import machete
from fastdeploy_ops._drop_in.model.takeover import Takeover
from fastdeploy_ops._drop_in.model.weights import Product
from fastdeploy_ops._drop_in.op_replacement import OpReplacement
from fastdeploy_ops._drop_in.samplers.replacements import SamplerReplacement
from fastdeploy_ops._drop_in.standalone import cpu_kernels
from fastdeploy_ops._upstream.calls import numpy_dtype
from fastdeploy_ops._upstream.modules import NORM_MODULE


def _matmul(x, weight):
    return _ops.fused_linear(x, weight, weight_format="columns")


def _head_norms(qkv, q_weight, k_weight, epsilon, q_size, kv_size, head_size):
    heads = qkv.numpy().astype(np.float32).reshape(qkv.shape[0], -1, head_size)
    normed = heads[:, : (q_size + kv_size) // head_size]
    normed /= np.sqrt((normed**2).mean(-1, keepdims=True) + epsilon)
    normed[:, : q_size // head_size] *= q_weight.numpy()
    normed[:, q_size // head_size :] *= k_weight.numpy()
    qkv.copy_(paddle.to_tensor(heads.reshape(qkv.shape).astype(numpy_dtype(qkv))), False)
    return qkv


def _fill(loader, model):
    rng = np.random.default_rng(0)
    numbers, codes = 0.02 * rng.standard_normal(1_000_003), rng.integers(-(2**31), 2**31, 1_000_003)
    for name, parameter in model.named_parameters():
        dtype = numpy_dtype(parameter)
        pool = codes if "int" in dtype else numbers
        if "norm" in name:
            pool = [1]
        elif "scale" in name:
            pool = [2**-10]
        parameter.set_value(np.resize(np.asarray(pool).astype(dtype), parameter.shape))


def _keep_paddles_products(matmul):
    construct = Product.__init__

    def construct_as_stored(product, layer):
        construct(product, layer)
        product.format = product.format or "columns"

    Product.__init__ = construct_as_stored
    cpu_kernels.product = cpu_kernels.stored_product = lambda x, weight, bias: matmul(x, weight)


def adapt(side, traced):
    """`traced(name, function)` gives a function whose calls are recorded under that name."""
    _keep_paddles_products(traced("paddle.matmul", _matmul))
    machete.machete_mm = traced("machete_mm", machete.machete_mm)
    vars(paddle.tensor).update(top_p_sampling=traced("paddle.top_p_sampling", cpu_kernels.top_p_sampling))
    with_triton = {"_TRITON_AVAILABLE": True, "qk_rmsnorm_fused": traced("qk_rmsnorm_fused", _head_norms)}
    after_import(NORM_MODULE, lambda module: vars(module).update(with_triton))
    after_import(
        "fastdeploy.model_executor.model_loader.dummy_loader",
        lambda module: setattr(module.DummyModelLoader, "_initialize_dummy_weights", _fill),
    )
    if side == FASTDEPLOY:
        Takeover.after_loading = lambda takeover, model: None
        SamplerReplacement.why_left = lambda replacement: "excluded"
        return
    after_loading, adopt = Takeover.after_loading, OpReplacement._adopt

    def take_over(takeover, model):
        takeover._on_gpu = True
        after_loading(takeover, model)

    def adopt_with_verdicts(replacement, form):
        """Under the swap, an op that has a trial looks up its verdict in each call."""
        adopt(replacement, form)
        if trial := replacement._record.trial:
            replacement._entry_point = None
            replacement._configuration_of = trial.configuration(form.parameters)
        return form

    Takeover.after_loading, OpReplacement._adopt = take_over, adopt_with_verdicts
    OpReplacement._verdict = lambda replacement, form, call: None
