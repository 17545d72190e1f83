"""Here is every press with small settings, and random stand-in data for those that need some."""

import numpy as np

from fastdeploy_ops import presses as p


def stand_in_data(layers, heads, kv_heads, size, width):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal((layers, *shape), np.float32) / shape[0] ** 0.5

    roots = normal(heads, size, size) / size**0.5
    lora = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}_proj.lora_{half}.weight": rng.normal(
            0, 0.1, shape
        )
        for layer in range(layers)
        for name in "kv"
        for half, shape in (("A", (2, width)), ("B", (kv_heads * size, 2)))
    }
    return {
        "QFilter": {"filters": normal(kv_heads, size)},
        "ExpectedAttentionStats": {"mean": normal(heads, size), "covariance": roots @ roots.swapaxes(2, 3)},
        "DuoAttention": {"scores": rng.random((layers, kv_heads)), "sink": 2, "recent": 2},
        "LUKV": {
            "evicted": np.arange(1, 100)[:, None, None] / 100 * rng.uniform(0.5, 1.5, (layers, kv_heads))
        },
        "KVzap": {
            "weight": normal(width, kv_heads),
            "bias": normal(kv_heads),
            "hidden_weight": normal(width, 6),
            "hidden_bias": normal(6),
            "output_weight": normal(6, kv_heads),
            "output_bias": normal(kv_heads),
        },
        "FastKVzip": {
            "query_weight": normal(width, heads * 16),
            "query_bias": normal(heads * 16),
            "query_gain": 1 + normal(16),
            "query_offset": normal(heads),
            "key_weight": normal(width, kv_heads * 16),
            "key_gain": 1 + normal(16),
            "anchors": normal(kv_heads, 16, 16),
        },
        "RestoreKV": {"embeddings": rng.normal(0, 0.1, (8, width)), "lora_scale": 2, **lora},
    }


def default_presses(data):
    """Return the presses with the settings of kvpress's test."""
    return [
        p.KnormPress(),
        p.KeyDiffPress(),
        p.StreamingLLMPress(),
        p.RandomPress(),
        p.LagKVPress(n_sink=16),
        p.CURPress(),
        p.SnapKVPress(window_size=2),
        p.PyramidKVPress(window_size=2),
        p.TOVAPress(),
        p.ThinKPress(key_channel_compression_ratio=0.2, window_size=2),
        p.SimLayerKVPress(lazy_threshold=0.8, n_last=1, n_recent=1, n_initial=1),
        p.ExpectedAttentionPress(),
        p.CapPress(),
        p.NonCausalAttnPress(),
        p.LeverageScorePress(),
        p.CompactorPress(sink_size_start=1, sink_size_end=1),
        p.ObservedAttentionPress(),
        p.KVzipPress(),
        p.KVComposePress(),
        p.QFilterPress(data=data["QFilter"]),
        p.ExpectedAttentionStatsPress(data=data["ExpectedAttentionStats"]),
        p.DuoAttentionPress(head_compression_ratio=0.2, data=data["DuoAttention"]),
        p.LUKVPress(),
        p.KVzapPress(data=data["KVzap"]),
        p.KVzapPress(model_type="linear", data=data["KVzap"], shared_budget=True),
        p.FastKVzipPress(data=data["FastKVzip"]),
        p.RestoreKVPress(data=data["RestoreKV"]),
    ]


def wrapped_presses():
    return [
        p.AdaKVPress(p.SnapKVPress(window_size=4)),
        p.ChunkPress(p.ExpectedAttentionPress(), chunk_length=41),
        p.KeyRerotationPress(p.KeyDiffPress()),
        p.CriticalKVPress(p.ExpectedAttentionPress(use_vnorm=False)),
        p.CriticalAdaKVPress(p.KeyDiffPress()),
        p.BlockPress(p.SnapKVPress(window_size=4), block_size=20),
        p.BlockPress(p.CompactorPress(), block_size=20),
        p.ChunkKVPress(p.KnormPress(), chunk_length=1),
        p.MergingPress(p.TOVAPress()),
    ]


def set_ratio(press, ratio):
    """Return whether the press has one to set."""
    try:
        press.compression_ratio = ratio
    except AttributeError:
        return False
    return True


def top(scores, count):
    return np.argsort(np.argsort(-scores, -1, "stable"), -1) < np.asarray(count)[..., None]


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
