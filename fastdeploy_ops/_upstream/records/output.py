"""These records cover the output queues, which carry tokens from the worker to the engine."""

from collections.abc import Mapping

from fastdeploy_ops._upstream.record import OpRecord


def _queue_op(name: str, forms: Mapping[str, str]) -> OpRecord:
    """Keys and messages changed under the same signatures, and no probe can show that without sending."""
    return OpRecord(name, {"2.3": "", **forms}, needs_release=True, not_shadowed="queue")


_RECEIVER = {"2.5": "wide_key"}
_SENDER = {"2.5": "preempted"}
_FIRST_RANK = {"2.6": "first_rank"}
_STATED_COLUMNS = {"2.6": "stated_columns"}

RECORDS = [
    _queue_op("get_output", _RECEIVER),
    _queue_op("get_output_dynamic", _RECEIVER),
    _queue_op("get_output_ep", _RECEIVER),
    _queue_op("get_output_ep_dynamic", _RECEIVER),
    _queue_op("get_output_topk", _RECEIVER | _STATED_COLUMNS),
    _queue_op("save_output", _SENDER),
    _queue_op("save_output_dynamic", _SENDER),
    _queue_op("save_output_topk", _SENDER | _STATED_COLUMNS),
    _queue_op("speculate_get_output", _RECEIVER),
    _queue_op("speculate_get_output_dynamic", _RECEIVER),
    _queue_op("speculate_get_output_topk", _RECEIVER | _STATED_COLUMNS),
    _queue_op("speculate_save_output", _SENDER | _FIRST_RANK),
    _queue_op("speculate_save_output_dynamic", _SENDER | _FIRST_RANK),
    _queue_op("speculate_save_output_topk", {"2.4": "token_rows"} | _SENDER | _STATED_COLUMNS),
]
