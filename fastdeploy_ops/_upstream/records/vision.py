"""These records cover the ops of the vision models."""

from fastdeploy_ops._upstream.record import OpRecord

RECORDS = [
    OpRecord("fused_neox_rope_embedding"),
    OpRecord("text_image_index_out"),
    OpRecord("text_image_gather_scatter"),
    OpRecord("get_img_boundaries", {"2.3": "", "2.5": "token_counts"}, needs_every_process=True),
    OpRecord("update_attn_mask_offsets", {"2.4": "", "2.5": "all_states", "2.6": "no_rollback"}),
]
