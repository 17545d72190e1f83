"""These classes are what the samplers return."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class LogprobsTensors(NamedTuple):
    logprob_token_ids: Any
    logprobs: Any
    selected_token_ranks: Any


@dataclass
class SamplerOutput:
    sampled_token_ids: Any
    logprobs_tensors: Any
    token_num_per_batch: Any = None
    cu_batch_token_offset: Any = None
    logits: Any = None
    sampling_mask: Any = None
    logz_per_batch: Any = None
