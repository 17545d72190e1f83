"""These imitate the faults of FastDeploy 2.6's attention, each only in the configurations that have it."""

import numpy as np

from fastdeploy_ops._upstream.records import RECORDS
from unittests.drop_in.fake.tensors import assign, tensor
from unittests.support.places import to_numpy


def with_faults(op, *arguments, name="append_attention"):
    """This is a `wrap` for `FakeCase.change`."""
    call = dict(zip(RECORDS[name].form(RECORDS[name].labels["2.5"]).parameters, arguments, strict=True))
    kind, is_neox, scales = (
        call["cache_quant_type"],
        call["use_neox_rotary_style"],
        call["cache_k_quant_scales"],
    )
    prefills = to_numpy(call["seq_lens_encoder"]) > 0
    has_drafts = call["speculate_decoder"] and not prefills.all()
    is_flat = scales is not None and scales.shape[0] == call["key_cache"].shape[1] * 128
    factor = 1
    if kind == "cache_int4_zp" and is_neox and has_drafts:
        raise SystemExit("A null pointer was read.")
    if kind == "cache_int4_zp" and is_flat and prefills.any():
        _change_scales(call, "kv", np.square)
    elif kind == "cache_fp8" and is_neox:
        factor = np.nan
    elif kind == "block_wise_fp8" and is_neox and has_drafts:
        call["use_neox_rotary_style"] = False
    elif kind == "cache_int8" and is_flat and has_drafts:
        factor = 1.044  # With the cache's own 2.1%, that makes 4.9%.
    elif kind == "cache_int8" and is_neox and has_drafts:
        _change_scales(call, "v", lambda scales: scales / 2)
    result = op(*call.values())
    numbers = to_numpy(result).astype(np.float32)
    numbers[~prefills[to_numpy(call["batch_id_per_token"])]] *= factor
    assign(result, numbers.astype(to_numpy(result).dtype))
    return result


def _change_scales(call, sides, change):
    for name in (f"cache_{side}_quant_scales" for side in sides):
        scales = to_numpy(call[name])
        call[name] = tensor(change(scales), scales.dtype)
