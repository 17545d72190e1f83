"""FastDeploy's attention: the reference, with the habits of its kernels that a caller can see."""

import numpy as np

from fastdeploy import assign, flat, tensor
from fastdeploy_ops._library import declarations
from unittests.support.places import BFLOAT16, to_numpy
from unittests.support.references import reference_of


def _bits(array):
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def _clear_new_tiles(call):
    lengths = zip(call["block_tables"], call["seq_lens_decoder"], call["seq_lens_this_time"], strict=False)
    for table, cached, added in lengths:
        blocks = table[-(-cached // 64) : -(-(cached + added) // 64)]
        call["key_cache"][blocks] = call["value_cache"][blocks] = 0


def attention_op(entry):
    params = declarations()[entry]["params"]

    def op(*arguments):
        tensors = {param["name"]: value for param, value in zip(params, arguments, strict=True)}
        call = {name: to_numpy(own) if hasattr(own, "numpy") else own for name, own in tensors.items()}
        call |= {name: flat(tensors[name]) for name in call if name.startswith("seq_lens")}
        assert call["set_max_lengths"][0] == call["seq_lens_this_time"].max(), "The plan is stale."
        if call["cache_quant_type"] != "none":
            _clear_new_tiles(call)
        with np.errstate(all="ignore"):
            result = reference_of(entry)(**call)
        for name in (
            param["name"] for param in params if param["written"] and call[param["name"]] is not None
        ):
            assign(tensors[name], _bits(call[name]))
        assign(tensors["qkv"], 0)
        return tensors["fmha_out"] if result is None else tensor(_bits(result.astype(call["qkv"].dtype)))

    return op
