"""The output queues, which carry tokens from the worker to the engine."""

from collections.abc import Mapping

from fastdeploy_ops._upstream.record import OpRecord


def _queue_op(name: str, forms: Mapping[str, str] | None = None) -> OpRecord:
    """Keys and messages changed under the same signatures, and no probe can show that without sending."""
    return OpRecord(name, forms or {"2.3": ""}, needs_release=True, not_shadowed="queue")


RECORDS = [
    _queue_op("get_output"),
    _queue_op("get_output_dynamic"),
    _queue_op("save_output"),
    _queue_op("save_output_dynamic"),
    _queue_op("speculate_get_output"),
    _queue_op("speculate_get_output_dynamic"),
    _queue_op("speculate_save_output", {"2.3": "", "2.5": "preempted"}),
    _queue_op("speculate_save_output_dynamic", {"2.3": "", "2.5": "preempted"}),
]
