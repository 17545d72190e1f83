"""These names say where FastDeploy keeps what we replace."""

OPS_MODULE = "fastdeploy.model_executor.ops.gpu"
EXTENSION_MODULE = f"{OPS_MODULE}.fastdeploy_ops"
MODELS_MODULE = "fastdeploy.model_executor.models"
NORM_MODULE = "fastdeploy.model_executor.layers.normalization"
SAMPLERS_MODULE = "fastdeploy.model_executor.layers.sample.sampler"
RUNNER_MODULE = "fastdeploy.worker.gpu_model_runner"
SCHEDULER_MODULE = "fastdeploy.engine.sched.resource_manager_v1"
PREFIX_CACHE_MODULE = "fastdeploy.cache_manager.prefix_cache_manager"
POST_PROCESS_MODULE = "fastdeploy.model_executor.pre_and_post_process"
OUTPUTS_MODULE = "fastdeploy.worker.output"
SAMPLERS = ("Sampler", "SpeculativeSampler", "MTPSampler")
# The report and the settings have these names for the parts of a model.
PRODUCTS, EXPERTS, LAYERS, MACHETE = "Linear", "FusedMoE", "DecoderLayer", "machete_mm"
LOGITS, POST_PROCESS = "compute_logits", "post_process_normal"
FLASH_ATTENTION = "flash_attn"
MODEL_PARTS = PRODUCTS, EXPERTS, LAYERS, MACHETE, LOGITS, POST_PROCESS, FLASH_ATTENTION
