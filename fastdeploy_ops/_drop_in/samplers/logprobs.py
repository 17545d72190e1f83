"""This module asks our samplers for a call's logprobs, and lays them out as FastDeploy's."""

import importlib
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._library import library_with
from fastdeploy_ops._upstream.modules import OUTPUTS_MODULE

# Each further 256 would take our sampler another pass, and a sort is faster.
_MOST_LISTED = 256
OPTIONS = (
    "num_logprobs",
    "return_logprob",
    "return_rank",
    "penalized_logprobs",
    "masked_logprobs",
    "tempered_logprobs",
    "top_p_logprobs",
)
NONE = 0, False, False, False, False, None, None


def are_ours(sampler: Any, metadata: Any) -> bool:
    """The other modes report logits, which need no sampler."""
    return bool(metadata.max_num_logprobs <= _MOST_LISTED and sampler.logprobs_mode.endswith("logprobs"))


def requests_with(metadata: Any, option: str) -> Tensor | None:
    """From 2.4 the host knows whether any request has the option."""
    return getattr(metadata, option, None) if getattr(metadata, f"{option}_flag", True) else None


def options(metadata: Any, is_penalized: bool) -> tuple[Any, ...]:
    """Return the values of `OPTIONS`."""
    per_request = (
        requests_with(metadata, f"{name}_logprobs") for name in ("temp_scaled", "top_p_normalized")
    )
    return metadata.max_num_logprobs, True, True, is_penalized, True, *per_request


def packed(
    results: Sequence[Tensor | None], rows: int, counts: Tensor | None = None, offsets: Tensor | None = None
) -> list[Tensor]:
    """`results` are the tokens, their logprob, the top ids, their logprobs and the ranks."""
    return list(library_with("pack_logprobs").pack_logprobs(*results, counts, offsets, rows))


def as_theirs(tensors: Sequence[Tensor], on_host: bool) -> Any:
    return importlib.import_module(OUTPUTS_MODULE).LogprobsTensors(
        *(map(snapshot, tensors) if on_host else tensors)
    )


def snapshot(tensor: Tensor) -> Tensor:
    """Later releases read their output on the host, after an event, while the next step runs."""
    place = paddle.CUDAPinnedPlace() if tensor.place.is_gpu_place() else tensor.place
    return tensor._copy_to(place, False)  # type: ignore[no-any-return]
