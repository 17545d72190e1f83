"""Tiny checkpoints with seeded random weights and a tokenizer of bytes. Writing one needs no Paddle."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BEGIN, END, VOCAB = 256, 257, 258
TOKENS = np.random.RandomState(0).randint(256, size=150).tolist()
KEPT_ROWS = slice(None, None, 11)

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "eos_token_id": END,
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
CONFIGS = {
    "qwen2": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "use_sliding_window": False,
    },
    "qwen2_yarn": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", **SCALED}},
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
    },
    "qwen3_bias": {"model_type": "qwen3", "head_dim": 128, "attention_bias": True, "num_key_value_heads": 1},
    "llama3": {
        "model_type": "llama",
        "head_dim": 32,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
    },
    "ernie4_5": {"model_type": "ernie4_5"},
    "ernie4_5_bias": {
        "model_type": "ernie4_5",
        "head_dim": 64,
        "use_bias": True,
        "tie_word_embeddings": False,
        "rope_theta": 1e4,
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "head_dim": 64,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
    "qwen3_moe_sparse": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
    },
    "ernie4_5_moe": {
        "model_type": "ernie4_5_moe",
        "hidden_size": 128,
        "num_attention_heads": 2,
        "moe_num_experts": 8,
        "moe_k": 3,
        "moe_intermediate_size": 32,
    },
    "ernie4_5_moe_unshared": {
        "model_type": "ernie4_5_moe",
        "num_hidden_layers": 3,
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": 16,
        "moe_num_shared_experts": 0,
        "moe_layer_start_index": 0,
        "moe_layer_end_index": 1,
        "use_bias": True,
    },
    "llama_linear": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 4,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
}
# The layers that have experts, and how many.
EXPERTS = {
    "qwen3_moe": ((0, 1), 6),
    "qwen3_moe_sparse": ((3,), 5),
    "ernie4_5_moe": ((1,), 8),
    "ernie4_5_moe_unshared": ((0, 1), 4),
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ message.role }}: {{ message.content | trim }};{% endfor %}"
    "{% if add_generation_prompt %}{{ 'think:' if enable_thinking else 'say:' }}{% endif %}"
)


def head_size_of(config):
    is_ernie = config["model_type"] == "ernie4_5"
    return config.get("head_dim", 128 if is_ernie else config["hidden_size"] // config["num_attention_heads"])


def expert_shapes(config, layer, count):
    def mlp(name, inner):
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{layer}.mlp.{name}.{part}_proj.weight": shape for part, shape in shapes.items() if inner}

    width, inner = config["hidden_size"], config["moe_intermediate_size"]
    shapes = {f"{layer}.mlp.gate.weight": (count, width)}
    for expert in range(count):
        shapes |= mlp(f"experts.{expert}", inner)
    if config["model_type"] == "ernie4_5_moe":
        shapes |= mlp("shared_experts", inner * config.get("moe_num_shared_experts", 2))
        shapes[f"{layer}.mlp.moe_statics.e_score_correction_bias"] = 1, count
    return shapes


def weights_of(config, experts=((), 0)):
    width, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    size, vocab = head_size_of(config), config["vocab_size"]
    q, kv = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    matrices = {"self_attn.q": (q, width), "self_attn.k": (kv, width), "self_attn.v": (kv, width)}
    matrices |= {"self_attn.o": (width, q), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    matrices |= {"mlp.down": (width, inner)}
    shapes = {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
    shapes |= (
        {} if config.get("tie_word_embeddings", "ernie" in family) else {"lm_head.weight": (vocab, width)}
    )
    shapes |= {"lm_head.bias": (vocab,)} if family == "ernie4_5_moe" and config.get("use_bias") else {}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        shapes |= expert_shapes(config, layer, experts[1]) if index in experts[0] else {}
        shapes |= {f"{layer}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_norm.weight": (size,) for name in "qk" if "qwen3" in family}
        for name, shape in matrices.items():
            if "mlp" in name and index in experts[0]:
                continue
            shapes[f"{layer}.{name}_proj.weight"] = shape
            has_bias = config.get("mlp_bias" if "mlp" in name else "attention_bias", config.get("use_bias"))
            if has_bias or (family == "qwen2" and name[-2:] in (".q", ".k", ".v")):
                shapes[f"{layer}.{name}_proj.bias"] = shape[:1]
    if config.get("num_nextn_predict_layers"):
        first = {name: shape for name, shape in shapes.items() if ".layers.0." in name}
        shapes |= {name.replace(".layers.", ".mtp_block."): shape for name, shape in first.items()}
        shapes |= {f"model.mtp_{name}_norm.0.weight": (width,) for name in ("emb", "hidden")}
        shapes["model.mtp_linear_proj.0.weight"] = width, 2 * width
    # RandomState's numbers stay the same in every NumPy.
    rng = np.random.RandomState(1)
    return {
        name: (("norm" in name) + 1.5 * rng.randn(*shape) / shape[-1] ** 0.5).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def byte_tokenizer():
    # The byte-level alphabet shows printable bytes as themselves, and numbers the others from 256.
    hidden = [byte for byte in range(256) if byte < 33 or 126 < byte < 161 or byte == 173]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": BEGIN, "content": "<s>", **flags}, {"id": END, "content": "</s>", **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def with_added(tokenizer, first_id, contents, **flags):
    """Return the tokenizer with more added tokens, which are not special unless `flags` says so."""
    plain = tokenizer["added_tokens"][0] | {"special": False} | flags
    added = [plain | {"id": first_id + index, "content": content} for index, content in enumerate(contents)]
    return tokenizer | {"added_tokens": [*tokenizer["added_tokens"], *added]}


def sentencepiece_tokenizer():
    """Like Llama 2's, it puts a space before the text, and has bytes for what the pieces lack."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "</s>", "<eot>", "▁", ".", "▁.", "a", "b"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    special = byte_tokenizer()["added_tokens"]
    return {
        "version": "1.0",
        "added_tokens": [*special, special[0] | {"id": 258, "content": "<eot>"}],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {piece: number for number, piece in enumerate(pieces)},
            "merges": ["▁ ."],
        },
    }


def write_checkpoint(folder, name, changes=None):
    config = COMMON | CONFIGS[name] | (changes or {})
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights_of(config, EXPERTS.get(name, ((), 0))), folder / "model.safetensors", {"format": "pt"})
    for file, settings in (
        ("config", config),
        ("tokenizer", byte_tokenizer()),
        ("tokenizer_config", {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE}),
    ):
        (folder / f"{file}.json").write_text(json.dumps(settings))
    return folder
