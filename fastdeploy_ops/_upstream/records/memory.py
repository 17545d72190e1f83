"""These records cover the ops that share, allocate and move memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from fastdeploy_ops._host_ops.block_swap import swap_cache_all_layers
from fastdeploy_ops._host_ops.copies import custom_numpy_to_tensor, get_stop, set_stop
from fastdeploy_ops._host_ops.host_memory import cuda_host_alloc, cuda_host_free
from fastdeploy_ops._host_ops.shared_tensors import set_data_ipc, share_external_data, unset_data_ipc
from fastdeploy_ops._upstream.calls import Address, Call, tensor_like
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.record import OpRecord, Trial

_BLOCKS = 5
_BOTH_ENDS = "both ends of shared memory must come from one library"
_NO_GAIN = "ours would be no faster"


def _swap_configuration(values: Sequence[Any]) -> Hashable:
    cache, mode = values[0][0], values[-1]
    return cache.dtype, *cache.shape[1:], mode == 0


def _swap_samples(call: Call, find_op: Callable[[str], Function]) -> Iterator[tuple[str, Call]]:
    real, rng = call["cache_gpu_tensors"][0], np.random.default_rng(0)
    host = paddle.CUDAPinnedPlace() if real.place.is_gpu_place() else real.place
    on_device, on_host = (
        [tensor_like(real, rng.integers(0, 100, [_BLOCKS, *real.shape[1:]]), place) for _ in range(2)]
        for place in (real.place, host)
    )
    private = {
        "cache_gpu_tensors": on_device,
        "cache_cpu_ptrs": [Address(tensor) for tensor in on_host],
        "max_block_num_cpu": _BLOCKS,
        "swap_block_ids_gpu": [1, 2, 4],
        "swap_block_ids_cpu": [3, 4, 0],
    }
    yield "five private blocks", call | private


def _standalone(function: Function, reason: str, **more: Any) -> OpRecord:
    return OpRecord(function.__name__, function=function, not_swapped=reason, **more)


RECORDS = [
    _standalone(cuda_host_alloc, _NO_GAIN, results=["ptr"], defaults={"flags": 0}),
    _standalone(cuda_host_free, _NO_GAIN),
    _standalone(custom_numpy_to_tensor, _NO_GAIN, results=["tensor"]),
    _standalone(get_stop, _NO_GAIN, results=["flag"]),
    _standalone(set_stop, _NO_GAIN),
    _standalone(set_data_ipc, _BOTH_ENDS, results=["tmp_input_out"]),
    _standalone(share_external_data, _BOTH_ENDS, results=["output"]),
    _standalone(unset_data_ipc, _BOTH_ENDS),
    OpRecord(
        "swap_cache_all_layers",
        function=swap_cache_all_layers,
        results=["cache_dst_outs"],
        trial=Trial(lambda names: _swap_configuration, _swap_samples),
        needs_every_process=True,
        not_shadowed="host memory",
    ),
]
