"""For tensor parallelism on the CPU, Paddle's launcher starts the workers, and gloo joins them."""

from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.after_import import after_import


def _adapt_launcher(module: ModuleType) -> None:
    """FastDeploy passes `--devices`. With none selected, the launcher starts as many workers, over gloo."""
    module.Device.get_selected_devices = lambda self, devices="": []


def _all_reduce(group: Any, tensor: Tensor, op: Any) -> None:
    """Gloo has no streams."""
    group.all_reduce(tensor, op, True).wait()


def _concatenated(x: Tensor, rank: int, ranks: int, group_id: int, *unused: Any) -> Tensor:
    parts: list[Tensor] = []
    paddle.distributed.all_gather(parts, x, paddle.distributed.get_group(group_id))
    return paddle.concat(parts, -1)


def embedded(table: Tensor, ids: Tensor, first_id: int, vocabulary: int) -> Tensor:
    """A rank has some of the table's rows, and gives zeros for the other tokens."""
    return _ops.embedding_lookup(ids.flatten() - first_id, table).reshape([*ids.shape, table.shape[1]])


def adapt() -> None:
    after_import("paddle.distributed.launch.context.device", _adapt_launcher)
    paddle.base.core.ProcessGroup.all_reduce_on_calc_stream = _all_reduce  # type: ignore[assignment, method-assign]
    vars(paddle._C_ops).update(
        c_concat=_concatenated, c_embedding=embedded, c_identity=lambda x, *unused: x.clone()
    )
