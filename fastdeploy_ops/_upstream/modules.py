"""These names say where FastDeploy keeps what we replace."""

OPS_MODULE = "fastdeploy.model_executor.ops.gpu"
EXTENSION_MODULE = f"{OPS_MODULE}.fastdeploy_ops"
MODELS_MODULE = "fastdeploy.model_executor.models"
NORM_MODULE = "fastdeploy.model_executor.layers.normalization"
SAMPLERS_MODULE = "fastdeploy.model_executor.layers.sample.sampler"
RUNNER_MODULE = "fastdeploy.worker.gpu_model_runner"
OUTPUTS_MODULE = "fastdeploy.worker.output"
SAMPLERS = ("Sampler", "SpeculativeSampler")
# The report and the settings have these names for the parts of a model.
MODEL_PARTS = PRODUCTS, EXPERTS, LAYERS, MACHETE = "Linear", "FusedMoE", "DecoderLayer", "machete_mm"
