"""These are tiny random checkpoints of DeepSeek-V3, GLM-4.5, PaddleOCR-VL and ERNIE-VL."""

import functools
import json
from dataclasses import dataclass

import numpy as np

from unittests.real_fastdeploy import models
from unittests.real_fastdeploy.models import COMMON, PIECES, UNKNOWN, VOCAB

IMAGE, PATCH = VOCAB + 2, 14
_IMAGE_PIECES = ["<|IMAGE_START|>", "<|IMAGE_END|>", "<|IMAGE_PLACEHOLDER|>"]
_WIDTH, _EXPERT_WIDTH = COMMON["hidden_size"], 16
# Pixels then become numbers that bfloat16 holds, since FastDeploy casts them to that.
_PREPROCESSOR = {"rescale_factor": 1 / 256, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_PREPROCESSOR |= {"min_pixels": 4 * 28 * 28, "max_pixels": 64 * 28 * 28, "patch_size": PATCH, "merge_size": 2}
_GROUPED_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": _EXPERT_WIDTH,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def _linear(name, outputs, inputs, has_bias=True):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if has_bias else {})


def _layer_norms(width, *names):
    return {f"{name}.{part}": (width,) for name in names for part in ("weight", "bias")}


def _mlp(name, inner):
    shapes = {"gate": (inner, _WIDTH), "up": (inner, _WIDTH), "down": (_WIDTH, inner)}
    return {f"{name}.{part}_proj.weight": shape for part, shape in shapes.items()}


@dataclass(frozen=True, eq=False)
class FamilyModel(models.Model):
    """The first of its two layers is dense."""

    def attention_shapes(self, name):
        config, shapes = self.config, {}
        for part, heads in zip("qkv", ("attention", "key_value", "key_value"), strict=True):
            width = config[f"num_{heads}_heads"] * config["head_dim"]
            shapes |= _linear(f"{name}.{part}_proj", width, _WIDTH, config.get("attention_bias"))
        if config.get("use_qk_norm"):
            shapes |= {f"{name}.{part}_norm.weight": (config["head_dim"],) for part in "qk"}
        return shapes | {
            f"{name}.o_proj.weight": (_WIDTH, config["num_attention_heads"] * config["head_dim"])
        }

    def second_mlp_shapes(self, name):
        experts = self.config["n_routed_experts"]
        shapes = {
            f"{name}.gate.weight": (experts, _WIDTH),
            f"{name}.gate.e_score_correction_bias": (experts,),
        }
        for expert in ("shared_experts", *(f"experts.{index}" for index in range(experts))):
            shapes |= _mlp(f"{name}.{expert}", _EXPERT_WIDTH)
        return shapes

    def encoder_shapes(self):
        return {}

    @functools.cached_property
    def weights(self):
        table = self.config["vocab_size"], _WIDTH
        shapes = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": (_WIDTH,)}
        for layer in ("model.layers.0", "model.layers.1"):
            shapes |= {f"{layer}.{name}_layernorm.weight": (_WIDTH,) for name in ("input", "post_attention")}
            shapes |= self.attention_shapes(f"{layer}.self_attn")
        shapes |= _mlp("model.layers.0.mlp", self.config["intermediate_size"])
        shapes |= self.second_mlp_shapes("model.layers.1.mlp") | self.encoder_shapes()
        rng, weights = np.random.RandomState(2), {}
        for name, shape in shapes.items():
            is_gain = len(shape) == 1 and name.endswith("weight")
            size = 0.1 if len(shape) == 1 or "e_score" in name else 1.5 / np.prod(shape[1:]) ** 0.5
            weights[name] = np.float32(is_gain + size * rng.randn(*shape))
        weights["model.embed_tokens.weight"] *= 4
        weights["lm_head.weight"][np.r_[0, UNKNOWN : table[0]]] = 0
        return weights


class DeepSeek(FamilyModel):
    def attention_shapes(self, name):
        config, heads = self.config, self.config["num_attention_heads"]
        plain, rotary, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
        queries, latent = config["q_lora_rank"], config["kv_lora_rank"]
        shapes = {
            "q_a_proj": (queries, _WIDTH),
            "q_a_layernorm": (queries,),
            "q_b_proj": (heads * (plain + rotary), queries),
            "kv_a_proj_with_mqa": (latent + rotary, _WIDTH),
            "kv_a_layernorm": (latent,),
            "kv_b_proj": (heads * (plain + value), latent),
            "o_proj": (_WIDTH, heads * value),
        }
        return {f"{name}.{part}.weight": shape for part, shape in shapes.items()}


class VisionModel(FamilyModel):
    pieces = (*PIECES, *_IMAGE_PIECES)

    def write(self, folder):
        super().write(folder)
        frames = {} if self.is_ernie else {"temporal_patch_size": 1}
        (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR | frames))
        return folder


class PaddleOcr(VisionModel):
    def second_mlp_shapes(self, name):
        return _mlp(name, self.config["intermediate_size"])

    def encoder_shapes(self):
        config, name = self.config["vision_config"], "visual.vision_model"
        width, inner = config["hidden_size"], config["intermediate_size"]
        shapes = {
            f"{name}.embeddings.patch_embedding.weight": (width, 3, PATCH, PATCH),
            f"{name}.embeddings.patch_embedding.bias": (width,),
            f"{name}.embeddings.position_embedding.weight": ((config["image_size"] // PATCH) ** 2, width),
            f"{name}.embeddings.packing_position_embedding.weight": (32768, width),
        }
        for layer in (f"{name}.encoder.layers.{index}" for index in range(config["num_hidden_layers"])):
            shapes |= _layer_norms(width, f"{layer}.layer_norm1", f"{layer}.layer_norm2")
            for part in ("q", "k", "v", "out"):
                shapes |= _linear(f"{layer}.self_attn.{part}_proj", width, width)
            shapes |= _linear(f"{layer}.mlp.fc1", inner, width) | _linear(f"{layer}.mlp.fc2", width, inner)
        shapes |= _layer_norms(width, f"{name}.post_layernorm", "mlp_AR.pre_norm")
        return (
            shapes
            | _linear("mlp_AR.linear_1", 4 * width, 4 * width)
            | _linear("mlp_AR.linear_2", _WIDTH, 4 * width)
        )


class ErnieVl(VisionModel):
    def second_mlp_shapes(self, name):
        """Its gates are stored with a column for each expert."""
        experts = self.config["moe_num_experts"][0]
        shapes = {f"{name}.gate.{gate}": (_WIDTH, experts) for gate in ("weight", "weight_1")}
        shapes[f"{name}.moe_statics.e_score_correction_bias"] = 2, experts
        for index in range(2 * experts):
            shapes |= _mlp(f"{name}.experts.{index}", self.config["moe_intermediate_size"][index // experts])
        return shapes | _mlp(f"{name}.shared_experts", _EXPERT_WIDTH)

    def encoder_shapes(self):
        config, name = self.config["vision_config"], "model.resampler_model"
        width, merged = config["embed_dim"], 4 * config["embed_dim"]
        shapes = _linear("vision_model.patch_embed.proj", width, 3 * PATCH**2, False)
        for block in (f"vision_model.blocks.{index}" for index in range(config["depth"])):
            shapes |= _layer_norms(width, f"{block}.norm1", f"{block}.norm2")
            shapes |= _linear(f"{block}.attn.qkv", 3 * width, width) | _linear(
                f"{block}.attn.proj", width, width
            )
            shapes |= _linear(f"{block}.mlp.fc1", width, width) | _linear(f"{block}.mlp.fc2", width, width)
        for part, inputs in ((f"{name}.spatial_linear", merged), (f"{name}.temporal_linear", 2 * merged)):
            shapes |= _linear(f"{part}.0", merged, inputs) | _linear(f"{part}.2", merged, merged)
            shapes |= _layer_norms(merged, f"{part}.3")
        shapes |= _layer_norms(width, "vision_model.ln") | _linear(f"{name}.mlp", _WIDTH, merged)
        return shapes | {f"{name}.after_norm.weight": (_WIDTH,)}


_DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "topk_method": "noaux_tc",
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_GLM = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "attention_bias": True,
    "head_dim": 128,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
}
_WITH_IMAGES = {"vocab_size": IMAGE + 1, "head_dim": 128, "use_bias": False}
_PADDLE_OCR = {
    "architectures": ["PaddleOCRVLForConditionalGeneration"],
    "model_type": "paddleocr_vl",
    "image_token_id": IMAGE,
    "rope_scaling": {"type": "default", "mrope_section": [16, 24, 24]},
    "vision_config": {
        "hidden_size": 144,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 5 * PATCH,
        "patch_size": PATCH,
        "vision_use_head": False,
        "num_channels": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
        "tokens_per_second": 2,
    },
}
_ERNIE_VL = {
    "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
    "model_type": "ernie4_5_moe_vl",
    "im_patch_id": IMAGE,
    "moe_num_experts": [4, 4],
    "moe_intermediate_size": [_EXPERT_WIDTH, 8],
    "moe_k": 2,
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": [1, 1],
    "moe_layer_end_index": [1, 1],
    "moe_use_aux_free": True,
    "spatial_conv_size": 2,
    "temporal_conv_size": 2,
    "rope_3d": True,
    "freq_allocation": 20,
    "rope_scaling": {"type": "default"},
    "vision_config": {
        "depth": 2,
        "embed_dim": 160,
        "hidden_size": 160,
        "mlp_ratio": 1,
        "num_heads": 2,
        "patch_size": PATCH,
        "in_channels": 3,
        "spatial_merge_size": 2,
        "hidden_act": "quick_gelu",
    },
}
DEEPSEEK = DeepSeek("deepseek", COMMON | _GROUPED_EXPERTS | _DEEPSEEK, 1)
GLM = FamilyModel("glm", COMMON | _GROUPED_EXPERTS | _GLM, 1)
PADDLE_OCR = PaddleOcr("paddle_ocr", COMMON | _WITH_IMAGES | _PADDLE_OCR, 1)
ERNIE_VL = ErnieVl("ernie_vl", COMMON | _WITH_IMAGES | _ERNIE_VL, 1)
