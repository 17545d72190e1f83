"""FastDeploy loads these tiny random checkpoints. Each token is one character, so any reply has a text."""

import functools
import json
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

from unittests.support import tiny_models as tiny

UNKNOWN, BEGIN, END, VOCAB = 255, tiny.BEGIN, tiny.END, tiny.VOCAB
_FIRST_CHARACTER = 0x4E00
PIECES = [*(chr(_FIRST_CHARACTER + token) for token in range(UNKNOWN)), "<unk>", "<s>", "</s>"]
COMMON = tiny.COMMON | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "hidden_act": "silu",
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BEGIN,
    "pad_token_id": END,
    "torch_dtype": "float32",
}
_QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
_QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [0],
}
_ERNIE_MOE = {
    "architectures": ["Ernie4_5_MoeForCausalLM"],
    "model_type": "ernie4_5_moe",
    "moe_num_experts": 8,
    "moe_k": 2,
    "moe_intermediate_size": 8,
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": 1,
    "moe_use_aux_free": True,
    "use_bias": False,
}


def text_of(tokens):
    return "".join(PIECES[token] for token in tokens if token < UNKNOWN)


@dataclass(frozen=True, eq=False)
class Model:
    """With a small `context_gain`, a token mostly follows from the one before, so drafts can be right."""

    name: str
    config: dict
    context_gain: float
    # Float32 sums in another order move these logits by about 1e-5.
    near_tie: float = 1e-3
    pieces = tuple(PIECES)

    @property
    def is_ernie(self):
        return "ernie" in self.config["model_type"]

    @functools.cached_property
    def weights(self):
        experts = self.config.get("num_experts") or self.config.get("moe_num_experts")
        weights = tiny.weights_of(self.config, ((1,), experts) if experts else ((), 0))
        # Sharp attention makes a reply depend on single tokens of its context. The gains are powers of two.
        gains = {"embed_tokens": 4, "q_norm": 2, "o_proj": self.context_gain, "down_proj": self.context_gain}
        gains["e_score"] = 1 / 8
        weights = {
            name: weight.astype(np.float32) * next((gains[part] for part in gains if part in name), 1)
            for name, weight in weights.items()
        }
        # No reply should have a special token early, nor token 0, which 2.3 loses under speculation.
        weights["lm_head.weight"][[0, UNKNOWN, BEGIN, END]] = 0
        return weights

    def as_input(self, rows):
        """Return the numbers by which a layer's weight is multiplied."""
        return rows

    def write(self, folder):
        _write(folder, self.config, self.weights)
        (_write_sentencepiece if self.is_ernie else _write_tokenizer)(folder, self.pieces)
        return folder

    def write_without_weights(self, folder, sizes):
        """As in published models, the head has some more outputs than the tokenizer has tokens."""
        _write(folder, self.config | sizes, {})
        pieces = [*PIECES, *(f"<{token}>" for token in range(len(PIECES), sizes["vocab_size"] - 256))]
        (_write_sentencepiece if self.is_ernie else _write_tokenizer)(folder, pieces)

    def write_draft_model(self, folder, release):
        """Write ERNIE's MTP layer. It passes a token's embedding on, with a little of the target's state."""
        width, first = self.config["hidden_size"], "model.layers.0."
        weights = {
            name.replace(first, "ernie.mtp_block.0."): weight
            for name, weight in self.weights.items()
            if name.startswith(first)
        }
        # FastDeploy 2.3 loads these only as one.
        for module, fused, parts in (("self_attn", "qkv", "qkv"), ("mlp", "up_gate", ("gate", "up"))):
            name = f"ernie.mtp_block.0.{module}.{{}}_proj.weight".format
            weights[name(fused)] = np.concatenate([weights.pop(name(part)) for part in parts])
        weights |= {
            f"ernie.mtp_{part}_norm.0.weight": np.ones(width, np.float32) for part in ("emb", "hidden")
        }
        mixing = np.hstack([np.eye(width), np.eye(width)[::-1] / 16])
        # FastDeploy 2.3 does not transpose this one.
        mixing = mixing.T if release == "2.3" else mixing
        weights["ernie.mtp_linear_proj.0.weight"] = np.ascontiguousarray(mixing, np.float32)
        _write(folder, self.config | {"num_hidden_layers": 1}, weights)
        return folder


def _write(folder, config, weights):
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    ids = {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    (folder / "generation_config.json").write_text(json.dumps(ids))


_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}

_CHAT_TEMPLATE = "{% for message in messages %}<s>{{ message.content }}{% endfor %}"


def _write_tokenizer(folder, pieces):
    special = tiny.byte_tokenizer()["added_tokens"]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [special[0] | {"id": UNKNOWN, "content": "<unk>"}, *special],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": {piece: token for token, piece in enumerate(pieces)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = _SPECIAL | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_sentencepiece(folder, pieces):
    from sentencepiece import sentencepiece_model_pb2  # It comes with the `fastdeploy` extra.

    model = sentencepiece_model_pb2.ModelProto()
    kinds = {UNKNOWN: model.SentencePiece.UNKNOWN} | dict.fromkeys((BEGIN, END), model.SentencePiece.CONTROL)
    for token, piece in enumerate(pieces):
        model.pieces.add(piece=piece, type=kinds.get(token, model.SentencePiece.NORMAL))
    model.trainer_spec.model_type = model.trainer_spec.CHAR
    model.normalizer_spec.add_dummy_prefix = False
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    (folder / "tokenizer_config.json").write_text(json.dumps(_SPECIAL))


DENSE = Model("dense", COMMON | _QWEN3, 1)
QWEN2 = Model("qwen2", COMMON | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}, 1)
MOE = Model("moe", COMMON | _QWEN3_MOE, 1)
PREDICTABLE_DENSE = Model("predictable", COMMON | _QWEN3, 1 / 8)
PREDICTABLE_ERNIE = Model("ernie", COMMON | _ERNIE_MOE, 1 / 16)
DENSE_ERNIE = Model(
    "dense_ernie", COMMON | {"architectures": ["Ernie4_5_ForCausalLM"], "model_type": "ernie4_5"}, 1
)
