"""The model's ops, with FastDeploy's strides, and with other contents wherever it leaves them open."""

import ctypes
import types

import numpy as np
import paddle

from fastdeploy_ops._library import declarations
from unittests.support.op_case import as_list
from unittests.support.places import FLOAT8, PlaceCase, to_numpy
from unittests.support.references import reference_of


def _tensor(array):
    place = types.SimpleNamespace(on_gpu=paddle.get_device() != "cpu")
    return PlaceCase.tensor(place, array)


def _with_contiguous_columns(scales, is_padded):
    rows, axes = scales.shape[-2], [*range(scales.ndim - 2), scales.ndim - 1, scales.ndim - 2]
    padded = np.pad(scales, [(0, 0)] * (scales.ndim - 2) + [(0, -rows % 4 * is_padded), (0, 0)])
    return _tensor(padded.transpose(axes)).transpose(axes)[..., :rows, :]


def _left_open(name, call, results):
    counts = [call[own] for own in ("counts", "recv_expert_count", "token_nums_per_expert") if own in call]
    counts += [call["tokens_expert_prefix_sum"]] if call.get("used_in_ep_low_latency") else []
    for result in results if counts else ():
        result[np.arange(result.shape[1]) >= counts[0][:, None]] = 3
    if name == "per_token_quant_padding":
        results[1][len(call["input"]) :] = 3
    if name.startswith("tritonmoe"):
        blocks = results[0][: results[2].item()].reshape(-1, call["GEMM_BLOCK_SIZE_M"])
        blocks[:] = blocks[:, ::-1]
        results[1][len(blocks) :] = 3
    if "redundant" in name:
        ids = results[-1 if "noaux" in name else 0]
        for replicas, count in zip(
            call["expert_id_to_ep_rank_array"], call["expert_in_rank_num_list"], strict=True
        ):
            ids[np.isin(ids, replicas[:count])] = replicas[count - 1]


def model_op(entry):
    form = declarations()[entry]
    name, names = form["name"], [param["name"] for param in form["params"]]

    def op(*arguments, **keywords):
        given = dict(zip(names, arguments, strict=False)) | keywords
        call = {key: to_numpy(own) if paddle.is_tensor(own) else own for key, own in given.items()}
        call |= {"out": call["out"].view(FLOAT8)} if "out" in call else {}
        with np.errstate(all="ignore"):
            results = [np.array(result) for result in as_list(reference_of(entry)(**call))]
        for param in form["params"]:
            if param["written"]:
                given[param["name"]].copy_(_tensor(call[param["name"]]), True)
        _left_open(name, call, results)
        tensors = [*map(_tensor, results)]
        if "quant" in name and ("mask" in name or "padding" in name):
            tensors[1] = _with_contiguous_columns(results[1], call.get("use_ue8m0", False))
        return tensors[0] if len(tensors) == 1 else tensors or None

    return op


def swap_cache_all_layers(
    cache_gpu_tensors, cache_cpu_ptrs, max_block_num_cpu, swap_block_ids_gpu, swap_block_ids_cpu, rank, mode
):
    for cache, address in zip(cache_gpu_tensors, cache_cpu_ptrs, strict=True):
        blocks = to_numpy(cache)
        memory = (ctypes.c_char * (max_block_num_cpu * blocks[0].nbytes)).from_address(address)
        on_host = np.frombuffer(memory, blocks.dtype).reshape(-1, *blocks.shape[1:])
        if mode == 0:
            on_host[swap_block_ids_cpu] = blocks[swap_block_ids_gpu]
        else:
            blocks[swap_block_ids_gpu] = on_host[swap_block_ids_cpu]
            cache.copy_(_tensor(blocks), True)
