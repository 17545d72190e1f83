"""FastDeploy's workers and its cache-transfer process share caches through these ops.

A named file starts with a page that describes the tensor. On the CPU its contents follow. On a GPU they stay
where they are, and the page has CUDA's handle.
"""

import ctypes
import json
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any, cast

from paddle import Tensor

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._host_ops import named_files
from fastdeploy_ops._host_ops.tensors import check_dense, checked_flag, element_count
from fastdeploy_ops._library import library

_HEADER_BYTES = mmap.PAGESIZE
_LONGEST_NAME, _MOST_AXES = 160, 9
# The tensors that this process has shared, by name, and those that it has attached, by identity.
_shared: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
_attached: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def set_data_ipc(tmp_input: Tensor, shm_name: str) -> Tensor:
    """Let the server's other processes attach a tensor by name, for as long as this one holds it.

    It returns the tensor. On the CPU that moves to shared memory, and views made earlier do not follow.
    """
    op = "set_data_ipc"
    check_dense(op, "tmp_input", tmp_input)
    _check_name(op, shm_name)
    on_gpu, count = _is_on_gpu(op, "tmp_input", tmp_input), element_count(tmp_input)
    if count == 0:
        refuse(op, "tmp_input", "a tensor with entries", f"shape {tmp_input.shape}")
    # A second move would part it from the processes that have attached it.
    if not on_gpu and any(tensor is tmp_input for tensor in (*_shared.values(), *_attached.values())):
        refuse(op, "tmp_input", "a tensor that is not shared yet", "one that is")

    header = {"process": os.getpid(), "shape": tmp_input.shape, "element_size": tmp_input.element_size()}
    descriptor = named_files.create(shm_name)
    weakref.finalize(tmp_input, os.close, descriptor)
    if on_gpu:
        header["gpu_handle"] = library().export_gpu_memory(tmp_input).hex()
    else:
        _move_to_file(tmp_input, descriptor)
    os.pwrite(descriptor, json.dumps(header).encode().ljust(_HEADER_BYTES), 0)
    named_files.publish(descriptor)
    _shared[shm_name] = tmp_input
    return tmp_input


def share_external_data(input: Tensor, shm_name: str, shape: Sequence[int]) -> Tensor:
    """Return a tensor on the memory that `set_data_ipc` was last given under this name.

    Args:
        input: It gives only the place and the dtype. That may differ in size from the shared one, if a
            block, which is an entry of the first axis, has the same bytes.
        shape: It may cover less than the shared tensor, from the start.
    """
    op = "share_external_data"
    if not isinstance(input, Tensor):
        refuse(op, "input", "a paddle.Tensor", input, TypeError)
    _check_name(op, shm_name)
    if not isinstance(shape, list | tuple) or len(shape) > _MOST_AXES:
        refuse(op, "shape", f"a list of up to {_MOST_AXES} sizes", shape, TypeError)
    sizes = [checked_integer(op, "shape", size, 1, 2**63 - 1) for size in shape]
    try:
        descriptor = named_files.open_latest(shm_name)
    except FileNotFoundError:
        descriptor = None
    if descriptor is None:
        refuse(
            op, "shm_name", "a name that a running process of this server has given to set_data_ipc", shm_name
        )
    try:
        header = json.loads(os.pread(descriptor, _HEADER_BYTES, 0))
        _check_fit(op, header, input, sizes)
        if "gpu_handle" not in header:
            tensor = library().map_file(input, sizes, descriptor, _HEADER_BYTES)
        elif header["process"] == os.getpid():  # CUDA opens no handle in the process that made it.
            tensor = library().alias_memory(input, sizes, _shared[shm_name])
        else:
            tensor = library().import_gpu_memory(input, sizes, bytes.fromhex(header["gpu_handle"]))
    finally:
        os.close(descriptor)
    _attached[id(tensor)] = tensor
    return cast(Tensor, tensor)


def unset_data_ipc(tmp_input: Tensor, shm_name: str, close_ipc: bool, unlink_shm: bool) -> None:
    """Undo `share_external_data`, `set_data_ipc` or both.

    Args:
        close_ipc: If `share_external_data` returned the tensor, it is cleared. The memory is unmapped with
            its last view.
        unlink_shm: The name is forgotten. Tensors that have been attached stay valid.
    """
    op = "unset_data_ipc"
    if not isinstance(tmp_input, Tensor):
        refuse(op, "tmp_input", "a paddle.Tensor", tmp_input, TypeError)
    _check_name(op, shm_name)
    closes, unlinks = checked_flag(op, "close_ipc", close_ipc), checked_flag(op, "unlink_shm", unlink_shm)
    if closes and _attached.pop(id(tmp_input), None) is not None:
        tmp_input._clear_data()
    if unlinks:
        named_files.withdraw(shm_name)
        _shared.pop(shm_name, None)


def _check_name(op: str, name: str) -> None:
    if not isinstance(name, str):
        refuse(op, "shm_name", "a string", name, TypeError)
    if not (name.isascii() and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        refuse(op, "shm_name", f"1 to {_LONGEST_NAME} printable ASCII characters", name)


def _is_on_gpu(op: str, argument: str, tensor: Tensor) -> bool:
    if not tensor.place.is_gpu_place() and not tensor.place.is_cpu_place():
        refuse(op, argument, "a tensor on the CPU or a GPU", str(tensor.place))
    return bool(tensor.place.is_gpu_place())


def _check_fit(op: str, header: dict[str, Any], like: Tensor, sizes: list[int]) -> None:
    if _is_on_gpu(op, "input", like) != ("gpu_handle" in header):
        place = "a GPU" if "gpu_handle" in header else "the CPU"
        refuse(op, "input", f"a tensor on {place}, like the shared one", str(like.place))
    shape, element_size = header["shape"], header["element_size"]
    has_same_blocks = math.prod(sizes[1:]) * like.element_size() == math.prod(shape[1:]) * element_size
    if like.element_size() != element_size and not has_same_blocks:
        expected = f"a dtype of {element_size} bytes, or blocks as large as those of the shared {shape}"
        refuse(op, "input", expected, f"{like.dtype} {sizes}")
    if math.prod(sizes) > (room := math.prod(shape) * element_size // like.element_size()):
        refuse(op, "shape", f"at most {room} entries, which fill the shared tensor", sizes)


def _move_to_file(tensor: Tensor, descriptor: int) -> None:
    size = element_count(tensor) * tensor.element_size()
    os.ftruncate(descriptor, _HEADER_BYTES + size)
    mapped = library().map_file(tensor, tensor.shape, descriptor, _HEADER_BYTES)
    ctypes.memmove(mapped.data_ptr(), tensor.data_ptr(), size)
    tensor.get_tensor()._share_data_with(mapped.get_tensor())
