"""These NumPy models judge DeepSeek-V3, GLM-4.5 and the vision models."""

import copy
import math

import numpy as np

from unittests.real_fastdeploy.family_models import IMAGE, PATCH
from unittests.real_fastdeploy.judge import NumpyModel, attended, frequencies, softmax, turned

_erf = np.vectorize(math.erf)


def _gelu(x):
    return x * (1 + _erf(x / 2**0.5)) / 2


class Glm(NumpyModel):
    def _rotated(self, heads):
        size = int(heads.shape[-1] * self.config["partial_rotary_factor"])
        return np.concatenate([super()._rotated(heads[..., :size]), heads[..., size:]], -1)

    def _experts(self, x, name, rerouted):
        """A group's score is the sum of its two best."""
        config, scores = self.config, 1 / (1 + np.exp(-x @ self.weights[f"{name}.gate"].T))
        groups = (scores + self.weights[f"{name}.gate.e_score_correction_bias"]).reshape(
            len(x), config["n_group"], -1
        )
        of_groups = np.sort(groups)[..., -2:].sum(2)
        is_kept = of_groups >= np.sort(of_groups)[:, -config["topk_group"], None]
        biased = np.where(is_kept[..., None], groups, -np.inf).reshape(scores.shape)
        chosen = scores * (biased >= np.sort(biased)[:, -config["num_experts_per_tok"], None])
        chosen *= config["routed_scaling_factor"] / chosen.sum(1, keepdims=True)
        return self._mixed(x, name, chosen) + self._mlp(x, f"{name}.shared_experts")


class DeepSeek(Glm):
    def _yarn_angles(self, tokens):
        scaling, size, theta = (
            self.config[name] for name in ("rope_scaling", "qk_rope_head_dim", "rope_theta")
        )
        turns = scaling["original_max_position_embeddings"] / (2 * np.pi)
        fast, slow = (size / 2 * math.log(turns / scaling[f"beta_{end}"], theta) for end in ("fast", "slow"))
        ramp = np.interp(range(size // 2), [max(math.floor(fast), 0), min(math.ceil(slow), size - 1)], [0, 1])
        return np.outer(range(tokens), frequencies(size, theta) * (1 - ramp + ramp / scaling["factor"]))

    def _attention(self, x, name):
        config, angles = self.config, self._yarn_angles(len(x))
        heads, plain = config["num_attention_heads"], config["qk_nope_head_dim"]
        q = self._linear(
            self._norm(self._linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm"), f"{name}.q_b_proj"
        )
        latent, rotary = np.hsplit(self._linear(x, f"{name}.kv_a_proj_with_mqa"), [config["kv_lora_rank"]])
        kv = self._linear(self._norm(latent, f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj")
        (q, q_rotary), (k, v) = (np.split(rows.reshape(len(x), heads, -1), [plain], 2) for rows in (q, kv))
        q = np.concatenate([q, turned(q_rotary, angles, True)], 2)
        k = np.concatenate([k, turned(rotary[:, None].repeat(heads, 1), angles, True)], 2)
        gain = (1 + 0.1 * math.log(config["rope_scaling"]["factor"])) ** 2
        return self._linear(attended(gain * q, k, v), f"{name}.o_proj")


class VisionJudge(NumpyModel):
    """A token of an image stands for two by two patches, and has a position in time, height and width."""

    images = ()

    def for_request(self, request):
        judge = copy.copy(self)
        judge.images = [np.array(image) / 128 - 1 for image in request.get("images", ())]
        return judge

    def _embedded(self, tokens):
        x, self.is_image = super()._embedded(tokens), np.equal(tokens, IMAGE)
        self.positions, images = np.zeros((0, 3)), iter(self.images)
        while (at := len(self.positions)) < len(x):
            grid = [[0, 0, 0]]
            if self.is_image[at]:
                pixels = next(images)
                rows, columns = (side // PATCH for side in pixels.shape[:2])
                patches = pixels.reshape(rows, PATCH, columns, PATCH, 3).transpose(0, 2, 4, 1, 3)
                grid = list(np.ndindex(1, rows // 2, columns // 2))
                x[at : at + len(grid)] = self._encoded(patches.reshape(rows, columns, -1))
            self.positions = np.vstack([self.positions, np.add(grid, self.positions.max(initial=-1) + 1)])
        return x

    def _rotated(self, heads):
        angles = self.positions[:, self.axes] * frequencies(heads.shape[-1], self.config["rope_theta"])
        return turned(heads, angles, self.is_ernie)

    def _layer_norm(self, x, name, epsilon=1e-6):
        centred = x - x.mean(-1, keepdims=True)
        normed = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon)
        return normed * self.weights[name] + self.weights[f"{name}.bias"]

    @staticmethod
    def _among_patches(q, k, v, grid):
        """Both encoders have two heads. Half of the pairs turn with the row, and half with the column."""
        q, k, v = (rows.reshape(len(rows), 2, -1) for rows in (q, k, v))
        angles = (np.array(list(np.ndindex(grid)))[..., None] * frequencies(q.shape[2] // 2, 1e4)).reshape(
            len(q), -1
        )
        return attended(turned(q, angles, False), turned(k, angles, False), v, is_causal=False)

    @staticmethod
    def _merged(x, grid):
        return x.reshape(grid[0] // 2, 2, grid[1] // 2, 2, -1).swapaxes(1, 2).reshape(len(x) // 4, -1)


class PaddleOcr(VisionJudge):
    axes = np.repeat([0, 1, 2], [16, 24, 24])

    def _stretched_positions(self, name, grid):
        """The table is a square, which is stretched bilinearly."""
        table = self.weights[f"{name}.position_embedding"]
        side = math.isqrt(len(table))
        rows, columns = (
            np.array(
                [
                    np.interp((np.arange(count) + 0.5) * side / count - 0.5, range(side), unit)
                    for unit in np.eye(side)
                ]
            )
            for count in grid
        )
        return np.kron(rows, columns).T @ table

    def _encoded(self, patches):
        name, grid = "visual.vision_model", patches.shape[:2]
        kernel = self.weights[f"{name}.embeddings.patch_embedding"]
        x = (
            np.concatenate(patches) @ kernel.reshape(len(kernel), -1).T
            + self.weights[f"{name}.embeddings.patch_embedding.bias"]
        )
        x += self._stretched_positions(f"{name}.embeddings", grid)
        for layer in (f"{name}.encoder.layers.{index}" for index in range(2)):
            normed = self._layer_norm(x, f"{layer}.layer_norm1")
            heads = (self._linear(normed, f"{layer}.self_attn.{part}_proj") for part in "qkv")
            x = x + self._linear(self._among_patches(*heads, grid), f"{layer}.self_attn.out_proj")
            inner = self._linear(self._layer_norm(x, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1")
            gate = (1 + np.tanh((2 / np.pi) ** 0.5 * (inner + 0.044715 * inner**3))) / 2
            x = x + self._linear(inner * gate, f"{layer}.mlp.fc2")
        x = self._layer_norm(self._layer_norm(x, f"{name}.post_layernorm"), "mlp_AR.pre_norm", 1e-5)
        return self._linear(_gelu(self._linear(self._merged(x, grid), "mlp_AR.linear_1")), "mlp_AR.linear_2")


class ErnieVl(VisionJudge):
    axes = np.r_[[1, 2] * 22, [0] * 20]

    def _encoded(self, patches):
        grid, x = patches.shape[:2], self._linear(np.concatenate(patches), "vision_model.patch_embed.proj")
        for block in (f"vision_model.blocks.{index}" for index in range(2)):
            heads = np.hsplit(self._linear(self._layer_norm(x, f"{block}.norm1"), f"{block}.attn.qkv"), 3)
            x = x + self._linear(self._among_patches(*heads, grid), f"{block}.attn.proj")
            inner = self._linear(self._layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
            x = x + self._linear(inner / (1 + np.exp(-1.702 * inner)), f"{block}.mlp.fc2")
        x = self._merged(self._layer_norm(x, "vision_model.ln"), grid)
        # A still image counts as two equal frames.
        for name, frames in (("resampler_model.spatial_linear", 1), ("resampler_model.temporal_linear", 2)):
            inner = _gelu(self._linear(np.tile(x, frames), f"{name}.0"))
            x = self._layer_norm(self._linear(inner, f"{name}.2"), f"{name}.3")
        return self._norm(self._linear(x, "resampler_model.mlp"), "resampler_model.after_norm")

    def _experts(self, x, name, rerouted):
        shares = []
        for modality, gate in enumerate((f"{name}.gate", f"{name}.gate.weight_1")):
            probs = softmax(x @ self.weights[gate])
            biased = probs + self.weights[f"{name}.moe_statics.e_score_correction_bias"][modality]
            chosen = probs * (biased >= np.sort(biased)[:, -self.config["moe_k"], None])
            shares.append(chosen / chosen.sum(1, keepdims=True) * (self.is_image == modality)[:, None])
        return self._mixed(x, name, np.hstack(shares)) + self._mlp(x, f"{name}.shared_experts")


JUDGES = {"deepseek_v3": DeepSeek, "glm4_moe": Glm, "paddleocr_vl": PaddleOcr, "ernie4_5_moe_vl": ErnieVl}
