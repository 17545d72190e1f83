"""What a press cannot work with stops the start, by its name."""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.pressing import scheduler
from fastdeploy_ops._drop_in.settings import PRESS, Mode
from fastdeploy_ops._upstream import methods
from fastdeploy_ops._upstream.modules import PREFIX_CACHE_MODULE, SCHEDULER_MODULE

# These ops turn a slot's length into a place in its blocks.
COUNTING_OPS = "append_attention", "update_inputs_v1", "recover_decode_task", "speculate_schedule_cache"


def _has_window(config: Any, envs: Any) -> object:
    model = config.model_config
    has_sliding_layers = "sliding_attention" in (getattr(model, "layer_types", None) or ())
    return has_sliding_layers or getattr(model, "window_size", 0) or getattr(model, "head_wise_swa_ratio", 0)


# Each test takes an `FDConfig`, and FastDeploy's environment variables.
_CONFIGURATIONS: dict[str, Callable[[Any, Any], object]] = {
    "an FD_ATTENTION_BACKEND other than APPEND_ATTN": lambda _, envs: (
        envs.FD_ATTENTION_BACKEND != "APPEND_ATTN"
    ),
    "ENABLE_V1_KVCACHE_SCHEDULER=0": lambda _, envs: not envs.ENABLE_V1_KVCACHE_SCHEDULER,
    "an FD_ENC_DEC_BLOCK_NUM below 2": lambda config, _: config.cache_config.enc_dec_block_num < 2,
    "a model with images or sound": lambda config, _: config.model_config.enable_mm,
    "a model with sliding windows": _has_window,
    "a pooling model": lambda config, _: config.model_config.runner_type == "pooling",
    "--splitwise-role prefill or decode": lambda config, _: config.scheduler_config.splitwise_role != "mixed",
    "--kvcache-storage-backend": lambda config, _: config.cache_config.kvcache_storage_backend,
    "routing replay": lambda config, _: getattr(config.routing_replay_config, "enable_routing_replay", False),
    "a graph_opt_level above 0": lambda config, _: config.graph_opt_config.graph_opt_level > 0,
    "full_cuda_graph turned off": lambda config, _: not config.graph_opt_config.full_cuda_graph,
    "cudagraph_only_prefill": lambda config, _: config.graph_opt_config.cudagraph_only_prefill,
}


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"{PRESS}: a press cannot work with {what}. Change that, or unset the variable.")


def check_plan(plan: Plan) -> None:
    if plan.mode is Mode.SHADOW:
        _refuse("shadow mode, in which FastDeploy's ops serve")
    if plan.installed.release not in methods.RELEASES:
        known = " and ".join(methods.RELEASES)
        _refuse(f"the scheduler of FastDeploy {plan.installed.describe()}. It knows those of {known}")
    for op in COUNTING_OPS:
        if reason := plan.why_left(op) if op in plan.meanings else "it is missing":
            _refuse(f"FastDeploy's own {op}, and ours is not in its place: {reason}")


def check_configuration(config: Any) -> None:
    envs = importlib.import_module("fastdeploy.envs")
    for name, applies in _CONFIGURATIONS.items():
        if applies(config, envs):
            _refuse(name)
    try:
        manager = importlib.import_module(SCHEDULER_MODULE).ResourceManagerV1
        prefix_cache = importlib.import_module(PREFIX_CACHE_MODULE).PrefixCacheManager
        for owner in (manager, prefix_cache):
            methods.all_known(owner)
        if lacking := set(scheduler.STEPS) - methods.names_in(manager.schedule.__code__):
            raise methods.UnknownError(f"schedule does not call {', '.join(sorted(lacking))}")
    except (AttributeError, ImportError, methods.UnknownError) as reason:
        _refuse(f"this FastDeploy's scheduler, which we do not recognise: {reason}")
