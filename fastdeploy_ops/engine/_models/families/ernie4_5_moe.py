"""The ERNIE 4.5 models with experts, from their PyTorch checkpoints."""

import dataclasses

from fastdeploy_ops.engine._loading.settings import Settings
from fastdeploy_ops.engine._models.families import ernie4_5
from fastdeploy_ops.engine._models.families.family import Biases, Mixture, read_top_k

# Transformers divides a token's weights by their sum or by `moe_norm_min`, whichever is more.
_NEGLIGIBLE_FLOOR = 1e-12


def _biases(config: Settings) -> Biases:
    dense = ernie4_5.FAMILY.biases(config)
    return dense._replace(head=dense.mlp)


def _mixture(config: Settings) -> Mixture:
    experts, width = config.count("moe_num_experts"), config.count("moe_intermediate_size")
    first, last = config.integer("moe_layer_start_index", 0), config.integer("moe_layer_end_index", -1)
    if config.get("moe_norm_min", 0) > _NEGLIGIBLE_FLOOR:
        config.refuse("moe_norm_min", f"at most {_NEGLIGIBLE_FLOOR}")
    step = config.count("moe_layer_interval")
    layers = range(step - 1, config.count("num_hidden_layers"), step)
    return Mixture(
        layers=frozenset(layer for layer in layers if first <= layer <= last),
        experts=experts,
        top_k=read_top_k(config, "moe_k", experts),
        width=width,
        normalizes=True,
        shared_width=width * config.integer("moe_num_shared_experts", 0),
    )


FAMILY = dataclasses.replace(
    ernie4_5.FAMILY,
    architecture="Ernie4_5_MoeForCausalLM",
    biases=_biases,
    mixture=_mixture,
)
