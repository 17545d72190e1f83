"""Each family's module has a record for each op that we serve in FastDeploy's place."""

from fastdeploy_ops._upstream.record import OpRecord
from fastdeploy_ops._upstream.records import (
    attention,
    memory,
    model,
    norm,
    output,
    sampling,
    speculative,
    step,
    vision,
)

_FAMILIES = attention, memory, model, norm, output, sampling, speculative, step, vision
RECORDS: dict[str, OpRecord] = dict(
    sorted((record.name, record) for family in _FAMILIES for record in family.RECORDS)
)
