"""These records cover FastDeploy's attention backends."""

from fastdeploy_ops._upstream.record import OpRecord
from fastdeploy_ops._upstream.records.attention import backends
from fastdeploy_ops._upstream.records.attention.calls import narrowed
from fastdeploy_ops._upstream.records.attention.comparison import attention_differences
from fastdeploy_ops._upstream.records.attention.plan import PLAN_RECORD
from fastdeploy_ops._upstream.records.attention.trial import ATTENTION_TRIAL


def _attention(name: str) -> OpRecord:
    forms = {"2.3": "", "2.5": "sink_size"}
    return OpRecord(name, forms, trial=ATTENTION_TRIAL, compare=attention_differences, narrow=narrowed)


RECORDS = [
    _attention("append_attention"),
    _attention("append_attention_with_output"),
    PLAN_RECORD,
    *backends.RECORDS,
]
