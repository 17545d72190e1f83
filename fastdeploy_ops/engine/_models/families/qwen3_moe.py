"""The Qwen3 models with experts."""

import dataclasses

from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._models.families import qwen3
from fastdeploy_ops.engine._models.families.family import Mixture, read_top_k


def _mixture(config: Settings) -> Mixture | None:
    if not (
        experts := config.integer("num_local_experts" if "num_local_experts" in config else "num_experts", 0)
    ):
        return None
    dense, step = config.get("mlp_only_layers", []), config.count("decoder_sparse_step")
    return Mixture(
        layers=frozenset(range(step - 1, config.count("num_hidden_layers"), step)) - {*dense},
        experts=experts,
        top_k=read_top_k(config, "num_experts_per_tok", experts),
        width=config.count("moe_intermediate_size"),
        normalizes=config.choice("norm_topk_prob", False, True),
    )


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    architecture="Qwen3MoeForCausalLM",
    ignores_layer_types=True,
    mixture=_mixture,
)
