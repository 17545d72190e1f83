"""These records cover the ops of MLA and of the flash backends.

They depend on each other through the cache and the plans, so none has a trial by itself.
"""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._host_ops.adapters import flash_mask_attention, pre_cache_len_concat
from fastdeploy_ops._upstream.calls import Call, Outcome
from fastdeploy_ops._upstream.differences import equal_after, first_rows, row_difference
from fastdeploy_ops._upstream.record import OpRecord
from fastdeploy_ops._upstream.records.attention.calls import head_size, narrowed
from fastdeploy_ops._upstream.records.attention.comparison import SERVING_TOLERANCE, cache_differences

LATENT_OP = "multi_head_latent_attention"
# What `append_attention` calls these arguments.
_USUAL_NAMES = {"kv_cache": "key_cache", "cache_quant_type_str": "cache_quant_type"}


def _as_appending(call: Call) -> Call:
    usual = {_USUAL_NAMES.get(name, name): value for name, value in call.items()}
    if "seq_lens" in call:
        # MLA's writers take one of the lengths under this name, and count the tokens by their offsets.
        starts = call["cu_seqlens_q"].numpy().ravel()[: call["seq_lens"].shape[0] + 1]
        usual.setdefault("seq_lens_decoder", call["seq_lens"])
        usual.setdefault("seq_lens_encoder", call["seq_lens"])
        usual["seq_lens_this_time"] = paddle.to_tensor(np.diff(starts), place="cpu")
    usual.setdefault("seq_lens_encoder", usual["seq_lens_decoder"])
    if "qkv" not in call:
        usual["value_cache"] = usual["key_cache"]
    usual.setdefault("rotary_embs", None)
    return usual


def _narrowed(call: Call) -> Call:
    usual = narrowed(_as_appending(call))
    return {name: usual[_USUAL_NAMES.get(name, name)] for name in call}


def _rows_of_slots(outcome: Outcome, prefill: bool) -> NDArray[np.bool_]:
    prefills = outcome["seq_lens_encoder"].ravel() > 0
    slots = np.flatnonzero(prefills if prefill else ~prefills & (outcome["seq_lens_decoder"].ravel() > 0))
    return np.isin(outcome["batch_id_per_token"].ravel(), slots)


def _row_differences(theirs: Outcome, ours: Outcome, size: int, rows: Outcome) -> dict[str, str]:
    """`rows` has a mask for each result. FastDeploy leaves the other rows unset."""
    found = {}
    for name, chosen in rows.items():
        their_rows, our_rows = (outcome[name][chosen[: len(ours[name])]] for outcome in (theirs, ours))
        found[name] = row_difference(their_rows, our_rows, size, SERVING_TOLERANCE, "heads")
    return _said(found)


def _said(found: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in found.items() if text}


def _split_differences(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    slots = len(ours["seq_lens_this_time"])
    of_keys = np.repeat(
        ours["seq_lens_encoder"].ravel()[:slots] > 0, np.diff(ours["cu_seqlens_k"][: slots + 1])
    )
    rows = {"q": _rows_of_slots(ours, True), "k": of_keys, "v": of_keys}
    return _said(cache_differences(call, theirs, ours)) | _row_differences(
        theirs, ours, head_size(call), rows
    )


def _written_differences(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    usual = _as_appending(call)
    size = head_size(usual)
    width = ours["qkv"].shape[1] - 2 * size * ours["key_cache"].shape[1]
    their_queries, our_queries = ({"qkv": outcome["qkv"][:, :width]} for outcome in (theirs, ours))
    found = _row_differences(their_queries, our_queries, size, {"qkv": _rows_of_slots(ours, False)})
    return _said(cache_differences(usual, theirs, ours)) | found


def _decoded_differences(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    return _row_differences(theirs, ours, head_size(call), {"fmha_out": _rows_of_slots(ours, False)})


def _latent_differences(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    """FastDeploy computes only the slots of its plan."""
    planned = ours["decoder_batch_ids"][: ours["decoder_num_blocks_device"].item()]
    rows = np.isin(ours["batch_id_per_token"].ravel(), planned)
    return _row_differences(theirs, ours, call["nope_size"], {"fmha_out": rows})


def _on_cache(name: str, **more: Any) -> OpRecord:
    return OpRecord(name, narrow=_narrowed, needs_release=True, **more)


RECORDS = [
    _on_cache("prefill_mla_write_cache", forms={"2.3": "", "2.4": "signal"}),
    _on_cache("decode_mla_write_cache"),
    _on_cache(LATENT_OP, compare=_latent_differences),
    _on_cache("gqa_rope_write_cache", forms={"2.4": ""}, compare=_split_differences),
    _on_cache("decoder_write_cache_with_rope", compare=_written_differences),
    _on_cache("decode_unified_attention", compare=_decoded_differences),
    OpRecord("merge_prefill_decode_output"),
    OpRecord("get_position_ids"),
    OpRecord("get_position_ids_and_slot_mapping"),
    OpRecord("config_for_attention", not_swapped="only FastDeploy's own kernel reads the plan"),
    OpRecord(
        "pre_cache_len_concat",
        {"2.4": ""},
        function=pre_cache_len_concat,
        results=["cu_seqlens_k", "batch_ids", "tile_ids", "num_blocks", "kv_token_num"],
        compare=equal_after(
            lambda found: first_rows(found, found["num_blocks"].item(), "batch_ids", "tile_ids")
        ),
    ),
    OpRecord(
        "flash_mask_attention",
        {"2.5": ""},
        function=flash_mask_attention,
        not_swapped="ours would copy its result",
    ),
]
