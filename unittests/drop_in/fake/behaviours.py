"""A fake op runs its reference, with the habits of FastDeploy's kernels that a caller can see."""

import ctypes

import numpy as np
import paddle

from fastdeploy_ops._upstream.records import attention, model
from unittests.drop_in.fake.tensors import assign, tensor
from unittests.support.places import to_numpy
from unittests.support.references import has_reference, run_reference

ATTENTION_OPS = {record.name for record in attention.RECORDS if record.trial}
MODEL_OPS = {record.name for record in model.RECORDS}


def behaviour_of(form):
    """Return a function that takes the form's arguments in order, and returns a list of results."""
    if form.op == "swap_cache_all_layers":
        return _swap_cache_all_layers
    if not has_reference(form.entry):
        # The queues and shared memory are no function of arrays, so ours are used.
        return lambda *arguments: _listed(form.run(*arguments))
    return lambda *arguments: _run(form, dict(zip(form.parameters, arguments, strict=True)))


def _listed(returned):
    return list(returned) if isinstance(returned, list | tuple) else [returned] * (returned is not None)


def _run(form, given):
    call = {name: to_numpy(value) if paddle.is_tensor(value) else value for name, value in given.items()}
    if form.op in ATTENTION_OPS:
        _prepare_attention(call)
    results = run_reference(form.entry, call)
    for param in form.declaration["params"]:
        if param["written"] and given[param["name"]] is not None:
            assign(given[param["name"]], call[param["name"]])
    if form.op in ATTENTION_OPS:
        assign(given["qkv"], 0)
        results = [result.astype(call["qkv"].dtype) for result in results]
    if form.op == "multi_head_latent_attention":
        results = [results[0].astype(call["query"].dtype)]
    if form.op == "rejection_top_p_sampling":
        results = [_drawn(call["probs"] * results[0])]
    if form.op.startswith("eagle_get") and form.label == "padded":
        results[0] = np.pad(results[0], [(0, len(call["input"]) - len(results[0])), (0, 0)])
    if form.op in MODEL_OPS:
        _fill_what_is_left_open(form.op, call, results)
    tensors = [None if result is None else tensor(result) for result in results]
    for index, declared in enumerate(form.declaration["results"]):
        is_packed = form.op == "ep_moe_expert_dispatch_fp8" and call["scale"].dtype == np.int32
        if declared["has_strides"] and ("mask" in form.op or "padding" in form.op or is_packed):
            tensors[index] = _with_contiguous_columns(results[index], call.get("use_ue8m0", is_packed))
    return tensors + [given[param["name"]] for param in form.declaration["params"] if param["returned"]]


def _drawn(weights):
    return (weights / np.random.default_rng(0).exponential(size=weights.shape)).argmax(1)[:, None]


def _prepare_attention(call):
    """FastDeploy's kernels trust the plan, and clear each quantised block that a step begins."""
    cached, added = call["seq_lens_decoder"].ravel(), call["seq_lens_this_time"].ravel()
    assert call["set_max_lengths"][0] == added.max(), "The plan is stale."
    if call["cache_quant_type"] != "none":
        for table, start, count in zip(call["block_tables"], cached, added, strict=False):
            blocks = table[-(-start // 64) : -(-(start + count) // 64)]
            call["key_cache"][blocks] = call["value_cache"][blocks] = 0


def _with_contiguous_columns(scales, is_padded):
    rows, axes = scales.shape[-2], [*range(scales.ndim - 2), scales.ndim - 1, scales.ndim - 2]
    padded = np.pad(scales, [(0, 0)] * (scales.ndim - 2) + [(0, -rows % 4 * is_padded), (0, 0)])
    return tensor(padded.transpose(axes)).transpose(axes)[..., :rows, :]


def _fill_what_is_left_open(op, call, results):
    """Wherever FastDeploy's kernel promises nothing, the fake differs from ours."""
    if op == "ep_moe_expert_dispatch_fp8":
        results[0][results[-1] < 0] = 3
        return
    counts = [call[name] for name in ("counts", "recv_expert_count", "token_nums_per_expert") if name in call]
    counts += [call["tokens_expert_prefix_sum"]] if call.get("used_in_ep_low_latency") else []
    for result in results if counts else ():
        result[np.arange(result.shape[1]) >= counts[0][:, None]] = 3
    if op == "per_token_quant_padding":
        results[1][len(call["input"]) :] = 3
    if op.startswith("tritonmoe"):
        blocks = results[0][: results[2].item()].reshape(-1, call["GEMM_BLOCK_SIZE_M"])
        blocks[:] = blocks[:, ::-1]
        results[1][len(blocks) :] = 3
    if "redundant" in op:
        ids = results[2 if "noaux" in op else 0]
        for replicas, count in zip(
            call["expert_id_to_ep_rank_array"], call["expert_in_rank_num_list"], strict=True
        ):
            ids[np.isin(ids, replicas[:count])] = replicas[count - 1]


def _swap_cache_all_layers(caches, addresses, host_blocks, device_ids, host_ids, rank, mode):
    for cache, address in zip(caches, addresses, strict=True):
        blocks = to_numpy(cache)
        memory = (ctypes.c_char * (host_blocks * blocks[0].nbytes)).from_address(address)
        on_host = np.frombuffer(memory, blocks.dtype).reshape(-1, *blocks.shape[1:])
        if mode == 0:
            on_host[host_ids] = blocks[device_ids]
        else:
            blocks[device_ids] = on_host[host_ids]
            assign(cache, blocks)
    return [list(caches)]
