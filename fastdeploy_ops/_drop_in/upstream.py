"""FastDeploy's ops that we can replace, and where they are."""

from fastdeploy_ops._releases import RELEASES

OPS_MODULE = "fastdeploy.model_executor.ops.gpu"
SAMPLERS_MODULE = "fastdeploy.model_executor.layers.sample.sampler"
NORM_MODULE = "fastdeploy.model_executor.layers.normalization"
OUTPUTS_MODULE = "fastdeploy.worker.output"

# `speculate_update_v3` is from before 2.3.
OPS = sorted({"speculate_update_v3", *(op for forms in RELEASES.values() for op in forms)})
SAMPLERS = ("Sampler", "SpeculativeSampler")
# What replaces these is no declared op.
NORM, BLOCK_SWAP = "fused_rms_norm", "swap_cache_all_layers"

# Like attention, they serve only after a trial.
MODEL_OPS = frozenset(
    op
    for op in OPS
    if any(word in op for word in ("quant", "swiglu", "moe", "noaux", "expert", "rotary", "gelu"))
)
ATTENTION_OPS = frozenset({"append_attention", "append_attention_with_output"})
PLAN_OP = "get_block_shape_and_split_kv_block"

# Their keys and messages changed under the same signatures, and no probe can show that without sending.
QUEUE_OPS = frozenset(
    f"{prefix}{verb}_output{suffix}"
    for prefix in ("", "speculate_")
    for verb in ("get", "save")
    for suffix in ("", "_dynamic")
)
OLD_SCHEDULER_OPS = frozenset({"mtp_step_paddle", "step_paddle", "update_inputs"})

# Why shadow mode cannot compare an op.
UNCOMPARED = dict.fromkeys(QUEUE_OPS, "queue") | dict.fromkeys(
    ("speculate_verify", "verify_draft_tokens"), "random"
)
