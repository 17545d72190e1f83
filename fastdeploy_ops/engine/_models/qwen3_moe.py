"""The Qwen3 models with experts."""

import dataclasses

from fastdeploy_ops.engine._models import qwen3
from fastdeploy_ops.engine._models.family import Mixture, read_top_k
from fastdeploy_ops.engine._settings import Settings


def _mixture(config: Settings) -> Mixture | None:
    # Unlike the dense models' window, this one would apply to every layer.
    config.choice("use_sliding_window", False)
    if not (
        experts := config.integer("num_local_experts" if "num_local_experts" in config else "num_experts", 0)
    ):
        return None
    dense, step = config.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    if not isinstance(dense, list) or not all(type(layer) is int for layer in dense):
        config.refuse("mlp_only_layers", "a list of layers' numbers")
    return Mixture(
        layers=frozenset(range(step - 1, config.count("num_hidden_layers"), step)) - {*dense},
        experts=experts,
        top_k=read_top_k(config, "num_experts_per_tok", experts),
        width=config.count("moe_intermediate_size", 768),
        normalizes=config.choice("norm_topk_prob", False, True),
    )


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    architecture="Qwen3MoeForCausalLM",
    defaults={"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    mixture=_mixture,
)
