"""For tensor parallelism on the CPU, Paddle's launcher starts the workers, and gloo joins them."""

from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._upstream.form import Function


def _adapt_launcher(module: ModuleType) -> None:
    """FastDeploy passes `--devices`. With none selected, the launcher starts as many workers, over gloo."""
    module.Device.get_selected_devices = lambda self, devices="": []


def _all_reduce(group: Any, tensor: Tensor, op: Any) -> None:
    """Gloo has no streams."""
    group.all_reduce(tensor, op, True).wait()


def _widened(all_reduce: Function) -> Function:
    """Gloo's sums of float16 are wrong."""

    def call(group: Any, tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if tensor.dtype != paddle.float16:
            return all_reduce(group, tensor, *arguments, **keywords)
        wide = tensor.astype("float32")
        task = all_reduce(group, wide, *arguments, **keywords)
        task.wait()
        paddle.assign(wide.astype("float16"), tensor)
        return task

    return call


def _concatenated(x: Tensor, rank: int, ranks: int, group_id: int, *unused: Any) -> Tensor:
    parts: list[Tensor] = []
    paddle.distributed.all_gather(parts, x, paddle.distributed.get_group(group_id))
    return paddle.concat(parts, -1)


def embedded(table: Tensor, ids: Tensor, first_id: int, vocabulary: int) -> Tensor:
    """A rank has some of the table's rows, and gives zeros for the other tokens."""
    return _ops.embedding_lookup(ids.flatten() - first_id, table).reshape([*ids.shape, table.shape[1]])


def adapt() -> None:
    after_import("paddle.distributed.launch.context.device", _adapt_launcher)
    groups: Any = paddle.base.core.ProcessGroup
    groups.all_reduce, groups.all_reduce_on_calc_stream = _widened(groups.all_reduce), _all_reduce
    vars(paddle._C_ops).update(
        c_concat=_concatenated, c_embedding=embedded, c_identity=lambda x, *unused: x.clone()
    )
